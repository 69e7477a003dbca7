// What a writer does off the per-frame path: its start, its readers and its statistics.
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>

#include "cuda/memory.h"
#include "lane/writer.h"

namespace framelane {
namespace {

double in_seconds(int64_t ns) { return static_cast<double>(ns) / kSecond; }

// Says something of the first five readers for which `describe` has something to say.
template <class Describe>
std::string list_readers(const Status& status, Describe describe) {
  std::string text;
  int count = 0;
  for (const ReaderStatus& reader : status.readers) {
    if (const std::string about = describe(reader); !about.empty() && count++ < 5) {
      text += concat(text.empty() ? "" : "; ", "reader \"", reader.join.name.view(), "\" (pid ",
                     reader.join.pid, ") ", about);
    }
  }
  return text;
}

}  // namespace

std::shared_ptr<Writer> Writer::create(std::string name, const WriterOptions& options,
                                       uint64_t epoch, int fd, uint64_t offset) {
  // A fork may have caught another thread halfway through a change, so the child frees nothing.
  return {new Writer(std::move(name), options, epoch, fd, offset), [](Writer* writer) {
            if (!writer->is_inherited()) delete writer;
          }};
}

std::shared_ptr<Writer> Writer::create(std::string name, const WriterOptions& options,
                                       Descriptor& control) {
  control = create_memory_file(sizeof(Control), "control");
  auto writer = create(std::move(name), options, now_ns(CLOCK_REALTIME), control.get(), 0);
  forbid_new_writers(control.get());
  return writer;
}

Writer::Writer(std::string name, const WriterOptions& options, uint64_t epoch, int fd,
               uint64_t offset)
    : name(std::move(name)),
      options(options),
      epoch(epoch),
      control_(fd, sizeof(Control), offset, true, true),
      side_(control_.as<Control>(), epoch, options.max_bytes != 0),
      pool_(options.max_bytes, options.gpu ? granularity(*options.gpu) : kSharedHostBlockSize,
            options.gives_frames_away) {}

void Writer::depend_on(const uint64_t* owner) {
  owner_ = owner;
  waiter_.poll_with_back_off(&control_.as<Control>()->head);
}

void Writer::start(std::unique_ptr<WriterTransport> transport) {
  transport_ = std::move(transport);
  tidy();
  add_resident(shared_from_this());
}

Writer::Reader::Reader(NewReader& reader, uint64_t start)
    : page(reader.page_fd, reader.join.has_share() ? sizeof(MemberPage) : sizeof(ReaderPage),
           reader.page_offset, false),
      watch(page.as<ReaderPage>(), reader.join.is_fifo() ? reader.join.depth : 0,
            reader.join.max_held, start, reader.join.window()),
      bell(std::move(reader.bell)),
      id(reader.id),
      socket_fd(reader.socket_fd),
      is_listed(reader.is_listed),
      join(reader.join) {
  if (reader.ready_word) watch.ignore_page_until(reader.ready_word, reader.ready_value);
}

uint64_t Writer::add_reader(NewReader reader) {
  std::lock_guard lock(lock_);
  uint64_t start = side_.head();
  if (reader.join.mode == Mode::kLatest && start > 0) --start;  // It gets the one that is there.
  if (reader.join.has_share()) start = 0;
  if (options.sender_name) start = collected_;
  readers_.reserve(readers_.size() + 1);
  auto added = std::make_unique<Reader>(reader, start);
  added->serial = ++readers_added_;
  if (reader.join.has_share()) {
    added->member = &shares_.add({added->id, added->join, reader.process, reader.control_fd,
                                  added->page.as<MemberPage>(), added->watch, added->bell},
                                 epoch);
  }
  readers_.push_back(std::move(added));
  return start;
}

Writer::Reader* Writer::find_reader(uint32_t id) {
  const auto has_id = [&](const auto& reader) { return reader->id == id; };
  const auto found = std::find_if(readers_.begin(), readers_.end(), has_id);
  return found == readers_.end() ? nullptr : found->get();
}

void Writer::connect_reader(uint32_t id, int epoll_fd) {
  std::lock_guard lock(lock_);
  if (Reader* reader = find_reader(id)) reader->bell.connect(epoll_fd);
}

void Writer::list_reader(uint32_t id) {
  {
    std::lock_guard lock(lock_);
    if (Reader* reader = find_reader(id)) reader->is_listed = true;
    update_shares();
  }
  waiter_.nudge();
  if (on_change) on_change();
}

void Writer::note_missing_blocks(uint32_t id, bool are_missing) {
  std::unique_lock lock(lock_);
  Reader* const reader = find_reader(id);
  if (!reader || std::exchange(reader->lacks_blocks, are_missing) == are_missing) return;
  if (reader->member) {
    reader->member->lacks_blocks = are_missing;
    update_shares();
  }
  lock.unlock();
  waiter_.nudge();
}

bool Writer::is_faulty(uint32_t id) {
  std::lock_guard lock(lock_);
  Reader* const reader = find_reader(id);
  if (reader) refresh(*reader);
  return reader && reader->is_faulty;
}

void Writer::remove_reader(uint32_t id) {
  {
    std::lock_guard lock(lock_);
    Reader* const reader = find_reader(id);
    if (!reader) return;
    if (blamed_ == reader) blame(nullptr);
    refresh(*reader);
    retire_marked(*reader);
    if (reader->member && !reader->is_faulty) shares_.take_outcomes(*reader->member);
    if (reader->member) shares_.remove(*reader->member);
    readers_.erase(std::find_if(readers_.begin(), readers_.end(),
                                [&](const auto& entry) { return entry.get() == reader; }));
  }
  attend_to_shares();
}

void Writer::attend_to_shares() {
  bool is_done;
  {
    std::lock_guard lock(lock_);
    update_shares();
    is_done = awaits_shares_ && shares_.owed() == 0;
  }
  log_warnings();
  waiter_.nudge();
  // Later, since the transport that is calling goes with it.
  if (is_done) call_later(0, [self = shared_from_this()] { self->let_go(); });
}

void Writer::log_warnings() {
  std::unique_lock lock(lock_);
  const auto warnings = shares_.take_warnings();
  lock.unlock();
  for (const std::string& text : warnings) log_warning(concat("lane \"", name, "\": ", text));
}

void Writer::fail(const Error& error) {
  {
    std::lock_guard lock(lock_);
    if (!check_open()) return;
    failure_.emplace(error.kind, "lane \"", name, "\": ", error.what());
    state_ = kFailed;
  }
  waiter_.nudge();
}

uint64_t Writer::uncollected() {
  std::lock_guard lock(lock_);
  return side_.head() - collected_;
}

// Only the reader keeps it, and it goes with that.
Descriptor Writer::create_bell() {
  Descriptor bell = Bell::create();
  connect_bell(bell.get(), waiter_.fd());
  return bell;
}

std::vector<const Block*> Writer::blocks() {
  std::lock_guard lock(lock_);
  std::vector<const Block*> all;
  for (const auto& block : pool_.blocks()) all.push_back(block.get());
  return all;
}

bool Writer::is_replaced() {
  std::lock_guard lock(lock_);
  check_open();
  // One that awaits the exit is closed, and still owns its region.
  if (owes_ending_ && owner_ && load_acquire(*owner_) != epoch) was_replaced_ = true;
  return was_replaced_;
}

void Writer::wait_for_readers(uint32_t count, Wait& wait) {
  if (count > kMaxReaders) {
    throw Error(ErrorKind::kInvalid, "count must be 0 to ", kMaxReaders, ", not ", count);
  }
  wait.never_poll();
  for (;;) {
    const uint64_t nudges = waiter_.nudges();
    if (!is_open()) throw ending();
    size_t attached;
    {
      const LinkLock link;
      if ((attached = status().readers.size()) >= count) return;
      if (const auto shortage = transport_->shortage()) {
        throw Error(ErrorKind::kLimitExceeded, "lane \"", name,
                    "\" cannot let a reader in: ", *shortage);
      }
    }
    if (!wait.until(waiter_, side_.nap(), [&] { return waiter_.nudges() != nudges; })) {
      throw Error(ErrorKind::kTimeout, "lane \"", name, "\" has ", attached, " of ", count,
                  " readers after ", in_seconds(wait.timeout_ns),
                  " s. Check that they use the same name and FRAMELANE_DIR.");
    }
  }
}

void Writer::wait_for_gpu(Wait& wait) {
  for (uint64_t nudges; nudges = waiter_.nudges(), is_open();) {
    if (std::lock_guard lock(lock_); unfinished_.empty()) return;
    if (!wait.until(waiter_, side_.nap(), [&] { return waiter_.nudges() != nudges; })) return;
  }
}

Waiter::Ticket Writer::arm() {
  if (!is_inherited()) {
    std::lock_guard lock(lock_);
    if (stalls_++ == 0) charged_until_ns_ = now_ns();
  }
  return waiter_.arm(side_.nap());
}

void Writer::disarm(Waiter::Ticket ticket) {
  if (is_inherited()) return;
  Waiter::sleep(ticket, 0);
  waiter_.disarm(side_.nap(), ticket);
  std::lock_guard lock(lock_);
  charge_stall();
  --stalls_;
}

// The time that a writer waits is charged to the reader that refused its last claim.
void Writer::blame(Reader* reader) {
  if (reader == blamed_) return;
  charge_stall();
  blamed_ = reader;
}

// For a pool that cannot grow: the reader that keeps the most slots from being reused.
void Writer::blame_greatest_holder() {
  Reader* greatest = nullptr;
  uint64_t most = 0;
  for (const auto& reader : readers_) {
    const uint64_t head = reader->member ? reader->member->head() : side_.head();
    uint64_t kept = head + 1 - std::min(head + 1, reader->watch.oldest_wanted(head));
    if (reader->join.mode == Mode::kLatest) kept = 0;  // The newest frame stays anyway.
    reader->watch.for_each_mark([&](uint64_t) { ++kept; });
    if (kept > most) greatest = reader.get();
    most = std::max(most, kept);
  }
  blame(greatest);
}

void Writer::charge_stall() {
  if (stalls_ == 0) return;
  const int64_t now = now_ns(), waited = now - std::exchange(charged_until_ns_, now);
  stalled_ns_ += waited;
  if (blamed_) blamed_->stalled_ns += waited;
}

uint64_t Writer::committed() {
  std::lock_guard lock(lock_);
  return side_.head();
}

bool Writer::is_filling() {
  std::lock_guard lock(lock_);
  return drafts_ > 0 || !unfinished_.empty();
}

void Writer::set_outage(std::string_view cause) {
  if (is_inherited()) throw ending();
  if (!is_printable(cause)) cause = "unknown";  // Or the whole status would be refused.
  std::lock_guard lock(lock_);
  if (outage_.view().empty()) outage_began_ns_ = now_ns();
  outage_.assign(cause);
}

Status Writer::status() {
  if (is_inherited()) throw ending();
  Status status{};
  WriterStatus& own = status.writer;
  own.pid = getpid();
  own.epoch = epoch;
  own.gpu_ordinal = options.gpu ? options.gpu->ordinal : -1;
  own.name.assign(name);
  std::lock_guard lock(lock_);
  charge_stall();
  update_shares();
  status.shares = shares_.status();
  own.frames = frames_;
  own.bytes_published = bytes_;
  own.bytes_copied = bytes_copied_;
  own.drafts_copied = drafts_copied_;
  own.waited_ns = stalled_ns_;
  own.idle_ns = now_ns() - std::max(opened_ns_, side_.published_ns());
  own.outage = outage_;
  own.outage_ns = outage_.view().empty() ? 0 : now_ns() - outage_began_ns_;
  for (const auto& block : pool_.blocks()) {
    own.pool_bytes += is_closed_ ? 0 : block->region->size;
    own.slots += is_closed_ || block->for_notes ? 0 : block->count;
  }
  for (const auto& reader : readers_) {
    refresh(*reader);
    if (!reader->is_listed || reader->is_faulty) continue;
    const Member* const member = reader->member;
    status.readers.push_back(
        member
            ? describe_reader(reader->join, reader->watch, member->control(), member->head())
            : describe_reader(reader->join, reader->watch, *control_.as<Control>(), side_.head()));
    status.readers.back().owed = member ? member->owed() : 0;
    status.readers.back().stalled_ns = reader->stalled_ns;
    status.readers.back().id = reader->serial;
  }
  return status;
}

ReaderStatus describe_reader(const Join& join, const ReaderWatch& watch, const Control& control,
                             uint64_t head) {
  ReaderStatus status{};
  status.join = join;
  status.join.token = 0;
  status.is_attached = true;
  const uint64_t passed = watch.cursor() - watch.start();
  status.received = std::min(watch.received(), passed);
  status.dropped = watch.is_fifo() ? 0 : passed - status.received;
  status.unread = head - watch.cursor();
  watch.for_each_mark([&](uint64_t) { ++status.held; });
  status.latency_ns = std::min<uint64_t>(watch.latency_ns(), INT64_MAX);
  status.latencies.add(watch.latencies());
  if (status.unread > 0) {
    status.behind_ns = uint64_t(now_ns()) - oldest_unread_ns(control, head, watch.cursor());
  }
  return status;
}

Error Writer::ending() const {
  if (is_inherited()) {
    return Error(ErrorKind::kClosed, "the writer of lane \"", name,
                 "\" belongs to the process that this one forked from. Open a Writer after "
                 "forking.");
  }
  if (is_closed_) return Error(ErrorKind::kClosed, "the writer of lane \"", name, "\" is closed");
  if (failure_) return *failure_;
  if (was_replaced_) {
    return Error(ErrorKind::kNameInUse, "another writer took lane \"", name,
                 "\" while this one was silent. Stop one of them. If this machine is paused at "
                 "times, raise FRAMELANE_SILENCE_S.");
  }
  return Error(ErrorKind::kDevice, "the GPU work behind a frame of lane \"", name,
               "\" failed, so the lane has ended. ", kRestartAdvice);
}

Error Writer::timed_out(int64_t timeout_ns) {
  const Status now = status();
  const uint64_t unfinished = now.writer.frames - std::min(committed(), now.writer.frames);
  bool awaits_gpu = unfinished >= kMaxUnfinished;
  std::string cause = list_readers(now, [&](const ReaderStatus& reader) {
    if (reader.join.has_share() && reader.owed - reader.unread >= reader.join.max_held) {
      return concat("has read ", reader.owed - reader.unread, " frames of share \"",
                    reader.join.share.view(), "\" and called done() on none of them");
    }
    const bool is_full = reader.join.is_fifo() && reader.unread + unfinished >= reader.join.depth;
    awaits_gpu |= is_full;
    if (!is_full || reader.unread == 0) return std::string();
    return concat("has ", reader.unread, " unread frames and has been behind for ",
                  reader.behind_ns / (10 * kMillisecond) / 100.0, " s");
  });
  if (options.sender_name && now.readers.empty()) {
    cause = "no collector has answered. Open a Reader there with collect=True.";
  } else if (!cause.empty() && (options.sender_name || !now.shares.empty())) {
    cause += ". Speed it up, or raise its depth or max_held.";
  } else if (!cause.empty()) {
    cause += ". Speed it up, raise its depth, or give it mode=\"latest\" or \"recent\".";
  } else if (awaits_gpu) {
    cause = concat("the GPU has yet to finish ", unfinished, " earlier frames.");
  } else if (options.max_bytes != 0) {
    const std::string holders = list_readers(now, [](const ReaderStatus& reader) {
      if (reader.held + reader.unread == 0) return std::string();
      return concat("holds ", reader.held, " and has ", reader.unread, " unread");
    });
    cause = concat("every slot within max_bytes=", options.max_bytes, " is in use. ", holders,
                   holders.empty() ? "" : "; ",
                   "drafts and their views hold slots too. Release some, or raise max_bytes.");
  } else if (transport_->has_fixed_size()) {
    cause =
        "unread frames, held frames and drafts fill the region. Release some, or give the ivshmem "
        "device a larger size.";
  } else {
    cause = "a FIFO reader was behind until just now, or is paused and cannot be sent more memory.";
  }
  return Error(ErrorKind::kTimeout, "lane \"", name, "\" had no room within ",
               in_seconds(timeout_ns), " s: ", cause);
}

}  // namespace framelane
