// Feeds damaged bytes and shared words to the code that reads a peer's.
// Usage: fuzz TARGET ROUNDS SECONDS SEED. It runs for at least so many rounds, and so long.
#include <fcntl.h>

#include <random>

#include "examples.h"
#include "lane.h"
#include "transport/open.h"
#include "transport/region_file.h"

using namespace framelane;
using namespace framelane::test;

namespace {

std::mt19937_64 generator;

uint64_t below(uint64_t limit) { return generator() % limit; }

// Checks fail at the edges of limits, and near the right value.
uint64_t number_like(uint64_t original) {
  switch (below(6)) {
    case 0:
      return original + below(5) - 2;
    case 1:
      return original ^ uint64_t { 1 } << below(64);
    case 2:
      return (uint64_t{1} << below(64)) + below(3) - 1;
    case 3:
      return -below(3);
    case 4:
      return below(300);
    default:
      return generator();
  }
}

void damage_number(char* at, size_t size) {
  uint64_t number = 0;
  std::memcpy(&number, at, size);
  number = number_like(number);
  std::memcpy(at, &number, size);
}

std::string damaged(std::string bytes) {
  for (int changes = 1 + below(3); changes > 0; --changes) {
    // Most fields lie near the start.
    const size_t at = below(1 + (below(2) ? bytes.size() : std::min<size_t>(bytes.size(), 80)));
    const size_t size = size_t{1} << below(4), aligned = at / size * size;
    switch (below(8)) {
      case 0:
        bytes.resize(at);
        break;
      case 1:
        bytes.insert(at, bytes.substr(below(bytes.size() + 1), below(400)));
        break;
      case 2:
        bytes.replace(at, 600, std::min<size_t>(bytes.size() - at, 600), char(generator()));
        break;
      default:
        if (aligned + size <= bytes.size()) damage_number(&bytes[aligned], size);
    }
  }
  return bytes;
}

// With nothing behind it, so that AddressSanitizer sees a read past its end.
struct Exact {
  explicit Exact(const std::string& text) : bytes(text.begin(), text.end()) {}
  std::string_view view() const { return {bytes.data(), bytes.size()}; }
  const std::vector<char> bytes;
};

// Changes one shared word, or one half of it.
void scribble(void* start, size_t size) {
  uint64_t& word = static_cast<uint64_t*>(start)[below(size / 8)];
  uint64_t value = load_relaxed(word);
  const size_t part = below(3);
  damage_number(reinterpret_cast<char*>(&value) + (part == 2 ? 4 : 0), part == 0 ? 8 : 4);
  store_relaxed(word, value);
}

template <class Struct>
void scribble(Struct& shared) {
  scribble(&shared, sizeof shared);
}

// False if `action` threw one of these.
template <class Action>
bool succeeds(std::initializer_list<ErrorKind> expected, Action action) try {
  action();
  return true;
} catch (const Error& error) {
  require(std::count(expected.begin(), expected.end(), error.kind) > 0, error.what());
  require(is_printable(error.what()), "an error would put control characters on a terminal");
  return false;
}

// Each target does one round, and says whether the damage was accepted.

bool fuzz_messages() {
  static const auto examples = example_messages();
  const Exact packet(damaged(encode(std::next(examples.begin(), below(examples.size()))->second)));
  Message message;
  if (!succeeds({ErrorKind::kProtocol}, [&] { message = decode(packet.view()); })) return false;
  const std::string again = encode(message);
  require(encode(decode(again)) == again, "a message changed on its way round");
  if (const auto* join = std::get_if<Join>(&message)) {
    require(join->max_held <= kMaxHeld && join->depth <= kMaxDepth && is_name(join->name.view()),
            "a Join is over the limits");
    require(!join->has_share() || (join->is_fifo() && is_name(join->share.view())),
            "a Join names an impossible share");
  } else if (const auto* hello = std::get_if<Introduction>(&message)) {
    require(hello->state <= kFailed && is_name(hello->name.view()), "an impossible Introduction");
  } else if (const auto* status = std::get_if<Status>(&message)) {
    for (const auto& share : status->shares) require(is_name(share.name.view()), "a garbled share");
    for (const auto& sender : status->senders) {
      require(is_name(sender.name.view()), "a garbled sender");
    }
  } else if (const auto* drop = std::get_if<DropBlocks>(&message)) {
    require(drop->count <= std::size(drop->ids), "DropBlocks counts more ids than it has");
  } else if (const auto* refusal = std::get_if<Refusal>(&message)) {
    require(is_printable(error_of(*refusal).what()), "a refusal is not printable");
  }
  return true;
}

bool fuzz_layouts() {
  static const std::shared_ptr<const Layout> examples[] = {
      example_layout(), layout_of(100), Layout::create({}, true),
      Layout::create({{"", {5, 16}, {1 << 20, 0, 1 << 20, 2}}}, false)};
  const Exact encoded(damaged(examples[below(std::size(examples))]->encoded));
  std::shared_ptr<const Layout> layout;
  if (!succeeds({ErrorKind::kProtocol}, [&] { layout = Layout::parse(encoded.view()); })) {
    return false;
  }
  require(layout->encoded == encoded.view(), "a layout changed on its way round");
  uint64_t end = 0;
  for (const Array& array : layout->arrays) {
    long double size = array.type.size;
    for (const int64_t length : array.shape) size *= length;
    require(size == array.size, "an array's size is not that of its shape");
    require(array.offset >= end && array.offset % kSlotAlignment == 0, "an array is misplaced");
    end = array.offset + array.size;
  }
  require(end == layout->size && end <= INT64_MAX, "the arrays do not fill their layout");
  return true;
}

// The C library's decoder is the judge, though it also takes what is beyond Unicode.
std::optional<size_t> count_with_libc(std::string_view text) {
  size_t count = 0;
  for (std::mbstate_t state{}; !text.empty(); ++count) {
    wchar_t character;
    const size_t size = std::mbrtowc(&character, text.data(), text.size(), &state);
    if (size > 4 || character > 0x10ffff) return std::nullopt;
    text.remove_prefix(std::max<size_t>(size, 1));
  }
  return count;
}

bool fuzz_text() {
  static const bool has_utf8 = std::setlocale(LC_CTYPE, "C.UTF-8");
  require(has_utf8, "the locale C.UTF-8 is missing");
  const char* const examples[] = {"cam", "é\u0800\ud7ff\U00010000\U0010ffff", "\x1b[2J\n\u202e"};
  const Exact exact(damaged(examples[below(std::size(examples))]));
  const std::string_view text = exact.view();
  const auto count = count_characters(text);
  require(count == count_with_libc(text), "UTF-8 was misread");
  const std::string shown = printable(text);
  require(is_printable(shown) && shown.find("\u202e") == shown.npos, "it is not printable");
  require(count || !is_name(text), "a name is not UTF-8");
  const size_t limit = below(text.size() + 2);
  const std::string_view start = shortened(text, limit);
  require(start.size() <= limit && starts_with(text, start), "it was not shortened");
  require(!count || (count_characters(start) && start.size() + 3 >= std::min(limit, text.size())),
          "it was cut in the wrong place");
  return count.has_value();
}

// Touches every byte that a user could. False when there is no frame.
bool read_frame(Reader& reader) {
  reader.is_ready();
  reader.status();
  Hold hold;
  Frame frame(hold);
  Wait wait(caller, 0);
  if (!reader.next(frame, wait)) return false;
  require(frame.layout->size == frame.size, "a frame is not as large as its layout");
  const uint8_t* const start = hold.region->address;
  require(start <= hold.data && frame.size <= hold.region->size - (hold.data - start),
          "a frame lies outside its memory");
  checksum(hold.data, frame.size, checksum(frame.meta()));
  return reader.accept(frame);
}

// False if the reader ends, or stops short.
bool read_frames(Reader& reader, int count) {
  using Kind = ErrorKind;
  succeeds({Kind::kProtocol, Kind::kPeerDied, Kind::kEndOfStream, Kind::kLimitExceeded}, [&] {
    while (count > 0 && read_frame(reader)) --count;
  });
  return count == 0;
}

// Whatever readers have stored, the writer may have to wait, and nothing worse.
bool write_frame(Writer& writer, uint64_t seq) {
  const auto layout = below(2) ? layout_of(below(2) ? 8 : 2000) : example_layout();
  Wait wait(caller, 0);
  const Slot slot = writer.loan(*layout, wait);
  for (const ReaderStatus& reader : writer.status().readers) {
    require(is_valid(reader.join) && reader.held <= reader.join.max_held, "garbage was listed");
  }
  if (!slot) {
    require(writer.timed_out(0).kind == ErrorKind::kTimeout, "a timeout has another kind");
    return false;
  }
  std::memset(slot.data(), 1, layout->size);
  Outgoing frame(writer, *layout, meta_of(seq), caller);
  writer.publish(frame, slot, Writer::Filled::kInPlace, {}, true);
  return true;
}

void scribble_on(Control& control, uint64_t seq) {
  uint64_t* const record = control.ring[seq % kRingSize];
  switch (below(8)) {
    case 0:
      return scribble(&control, offsetof(Control, state) + 8);
    case 1:
      return scribble(&control.head, 16);
    case 2:
      scribble(control.cause, 16);
      return store_relaxed(control.state, kFailed);
    case 3:
      return scribble(record + kRecordHeadWords, 64);
    default:
      return scribble(record, 8 * kRecordHeadWords);
  }
}

void scribble_on(ReaderPage& page) {
  if (below(4) == 0) return scribble(&page.latency_ns, 16);
  below(4) == 0 ? scribble(page.nap) : scribble(&page.cursor, 40);
}

bool fuzz_records() {
  Lane lane;
  const Mapping control(lane.control.get(), sizeof(Control), 0, true);
  CheckingReader reader(lane, below(2) ? 8 : 0);
  for (uint64_t seq = 1; seq <= 8; ++seq) {
    require(write_frame(*lane.writer, generator()), "the writer is stuck");
    for (int i = below(3); i > 0; --i) scribble_on(*control.as<Control>(), seq);
    if (!read_frames(*reader.core, 1)) return seq > 2;
  }
  return true;
}

bool fuzz_pages() {
  Lane lane(below(2) ? 0 : 1 << 17);
  CheckingReader faulty(lane, below(2) ? 4 : 0), sound(lane, 8);
  const Mapping page(faulty.page.get(), sizeof(ReaderPage), 0, true);
  const auto layout = layout_of(1 + below(2000));
  for (int i = 0; i < 8; ++i) {
    scribble_on(*page.as<ReaderPage>());
    lane.writer->timed_out(0);
    if (const Slot slot = lane.try_loan(*layout)) {
      lane.publish(slot, *layout);
      require(sound.take(), "a sound reader lost a frame");
    }
    if (sound.held() == CheckingReader::kMaxViews) sound.release_oldest();
  }
  sound.check_views();
  return lane.writer->status().readers.size() == 2;
}

// A member that takes and logs whatever it likes. Each frame must still be counted once.
bool fuzz_outcomes() {
  constexpr uint32_t kId = 100;
  Lane lane;
  CheckingReader sound(lane, 8);
  const Descriptor control = shared_file(sizeof(Control)), file = shared_file(sizeof(MemberPage));
  const Mapping mapping(file.get(), sizeof(MemberPage), 0, true);
  MemberPage& page = *mapping.as<MemberPage>();
  const Join join = example_join();
  Writer::NewReader member{kId, join, file.get(), 0, Bell::create(), file.get(), nullptr, 0, true};
  member.control_fd = control.get();
  {
    const LinkLock link;
    lane.writer->add_reader(std::move(member));
  }
  const auto layout = layout_of(1 + below(2000));
  for (uint64_t seq = 1; seq <= 8; ++seq) {
    if (const Slot slot = lane.try_loan(*layout)) {
      lane.publish(slot, *layout);
      require(sound.take(), "a sound reader lost a frame");
      sound.release_oldest();
    }
    store_release(page.page.cursor, seq);
    constexpr Outcome kOutcomes[] = {Outcome::kDone, Outcome::kGivenBack, Outcome::kPassedOn};
    page.log(seq, kOutcomes[below(3)]);
    if (below(8) == 0) scribble(&page.outcomes[seq - 1], 8);
    if (below(16) == 0) scribble(page.outcome_count);
    if (below(16) == 0) scribble_on(page.page);
    lane.writer->timed_out(0);
  }
  const bool was_kept = lane.writer->status().readers.size() == 2;
  const LinkLock link;
  lane.writer->remove_reader(kId);
  const ShareStatus share = lane.writer->status().shares.at(0);
  require(share.done + share.given_up + share.waiting == lane.frames, "a share miscounted");
  return was_kept;
}

void scribble_on(Bar& bar) {
  Seat& seat = bar.seats[below(4) == 0 ? below(kSeats) : below(2)];
  switch (below(8)) {
    case 0:
      return scribble(&bar.header, offsetof(BarHeader, replaced_writers) + 8);
    case 1:
      return scribble(below(2) ? bar.header.beat : seat.echo);
    case 2:
      return scribble(&seat.claim, 32 + offsetof(Join, name) + 16);
    case 3:
      return scribble(&seat.grant, offsetof(Seat, last_seq) + 8 - offsetof(Seat, grant));
    case 4:
      return scribble_on(seat.page);
    default:
      return scribble_on(bar.control, load_relaxed(bar.control.head));
  }
}

// Two writers in turn, their readers and a bystander, with scribbles between all their steps.
bool fuzz_regions() {
  using Kind = ErrorKind;
  const Address address = parse_address("ivshmem:./region");
  unlink(address.path.c_str());
  checked(ftruncate(Descriptor::open(address.path, O_RDWR | O_CREAT, 0600).get(), 8 << 20), "size");
  const RegionFile file(address, true);
  std::shared_ptr<Reader> readers[2];
  for (auto& reader : readers) {
    ReaderOptions options{"fuzzed", static_cast<Mode>(below(3))};
    options.reconnect = below(4) != 0;
    options.copy = below(2);
    reader = open_reader(address, options, caller);
  }
  const auto scribble_and_inspect = [&] {
    scribble_on(file.bar());
    succeeds({Kind::kProtocol}, [&] {
      const auto found = inspect_lane(file);
      for (size_t i = 0; found && i < found->status.readers.size(); ++i) {
        require(is_valid(found->status.readers[i].join), "garbage was listed");
      }
    });
  };
  int frames = 0;
  for (int turn = 0; turn < 2; ++turn) {
    std::shared_ptr<Writer> writer;
    succeeds({Kind::kProtocol, Kind::kNameInUse}, [&] {
      writer = open_writer(address, {}, caller);
      // So that beats fall before the frames, and between them.
      for (int step = 0; step < 12; ++step) {
        if (step % 6 == 0) sleep_ns(30 * kMillisecond);
        write_frame(*writer, generator());
        scribble_and_inspect();
        for (const auto& reader : readers) frames += read_frames(*reader, 1);
      }
    });
    if (writer) writer->close(std::nullopt);
    scribble_and_inspect();
  }
  for (const auto& reader : readers) reader->close();
  return frames >= 12;
}

}  // namespace

int main(int, char** arguments) {
  const std::map<std::string, bool (*)()> targets{
      {"messages", fuzz_messages}, {"layouts", fuzz_layouts}, {"text", fuzz_text},
      {"records", fuzz_records},   {"pages", fuzz_pages},     {"regions", fuzz_regions},
      {"outcomes", fuzz_outcomes}};
  const auto target = targets.at(arguments[1]);
  const uint64_t rounds = std::stoull(arguments[2]);
  const int64_t deadline = now_ns() + std::stod(arguments[3]) * kSecond;
  generator.seed(std::stoll(arguments[4]));
  set_log_handler([](const std::string& line) { require(is_printable(line), "a garbled log"); });
  setenv("FRAMELANE_SILENCE_S", "0.1", true);
  uint64_t outcomes[2] = {};
  while (outcomes[0] + outcomes[1] < rounds || now_ns() < deadline) ++outcomes[target()];
  std::puts(concat(outcomes[true], " ", outcomes[false]).c_str());
}
