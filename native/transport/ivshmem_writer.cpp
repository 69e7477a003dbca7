// The writer of an ivshmem lane: it takes the region over, grants seats, and evicts the silent.
#include <algorithm>
#include <map>

#include "os/copy.h"
#include "transport/heartbeat.h"
#include "transport/open.h"
#include "transport/region_file.h"

namespace framelane {
namespace {

// Notes have one of so many parts, since a frame that is being published cannot wait for room.
constexpr uint64_t kRegionParts = 16;

// The owner, or 0 if it has left meanwhile. Throws if it is alive.
uint64_t outwait_owner(const RegionFile& file, double silence_s, Caller& caller) {
  const BarHeader& header = file.bar().header;
  const uint64_t first = load_acquire(header.owner), beat = load_relaxed(header.beat);
  for (SilenceTimer timer(silence_s);;) {
    const uint64_t owner = load_acquire(header.owner);
    if (owner != 0 && (owner != first || load_relaxed(header.beat) != beat)) throw file.taken();
    if (owner == 0 || timer.is_silent(beat)) return owner;
    run_slowly(caller, [] { sleep_ns(kBeatNs); });
    caller.check_interrupt();
  }
}

// `may_wake` says that the last owner may only be paused.
void take_over(const RegionFile& file, uint64_t owner, bool may_wake, uint64_t epoch) {
  Bar& bar = file.bar();
  BarHeader& header = bar.header;
  const bool was_lane = load_acquire(header.magic) == kBarMagic;
  if (may_wake) atomic_add(header.replaced_writers, 1);
  if (!compare_and_swap(header.owner, owner, epoch)) {
    if (may_wake) atomic_add(header.replaced_writers, -1);
    throw file.taken();
  }
  store_relaxed(header.owner_kernel, epoch ^ file.lock_identity());
  for (Seat& seat : bar.seats) seat.revoke();
  const uint64_t frames = load_relaxed(header.earlier_frames) + load_relaxed(bar.control.head);
  auto* const words = reinterpret_cast<uint64_t*>(&bar.control);
  for (size_t i = 0; i < sizeof(Control) / 8; ++i) store_relaxed(words[i], 0);
  store_relaxed(header.earlier_frames, was_lane ? frames : 0);
  if (!was_lane) store_relaxed(header.replaced_writers, 0);
  store_relaxed(header.newest_version, kProtocolVersion);
  store_relaxed(header.oldest_version, kOldestProtocolVersion);
  store_release(header.magic, kBarMagic);
}

class IvshmemWriter : public WriterTransport {
 public:
  IvshmemWriter(Writer& writer, std::unique_ptr<RegionFile> file, Descriptor lock, double silence_s)
      : WriterTransport(writer),
        file_(std::move(file)),
        bar_(file_->bar()),
        lock_(std::move(lock)),
        silence_s_(silence_s),
        end_(file_->size / kBarPage * kBarPage),
        border_(kBarBlocksOffset + round_up((end_ - kBarBlocksOffset) / kRegionParts, kBarPage)),
        earlier_frames_(load_relaxed(bar_.header.earlier_frames)),
        has_checksums_(load_acquire(bar_.header.replaced_writers) != 0) {
    watches_commits = has_checksums_;
  }

  // Readers that were waiting get their grants before any frame. Those that turn out to be dead
  // hold the writer up until their silence has lasted, and are not listed meanwhile.
  void start() {
    if (has_checksums_) {
      log_warning(
          concat("lane ", file_->address.quoted(),
                 " copies and checks every frame, since a writer that fell silent under "
                 "another kernel may still wake up. If it is gone for good, stop the lane's "
                 "users and fill the region with zeros."));
    }
    for (Seat& seat : bar_.seats) {
      const uint64_t token = load_acquire(seat.claim);
      if (load_acquire(seat.request) != token) store_relaxed(seat.void_token, token);
    }
    beat(true);
  }

  std::optional<BlockMemory> allocate(uint64_t size, bool for_notes) override {
    const LinkLock link;
    std::map<uint64_t, uint64_t> used;
    for (const Block* block : writer_.blocks()) used[block->id * kBarPage] = block->region->size;
    uint64_t offset = for_notes ? kBarBlocksOffset : border_;
    for (auto next = used.lower_bound(offset); next != used.end() && next->first < offset + size;) {
      offset = next->first + next->second;
      ++next;
    }
    if (offset + size > (for_notes ? border_ : end_)) return std::nullopt;
    if (!lock_) throw writer_.ending();
    // With checksums a frame is made where nobody else can write, and copied when it is whole.
    const auto region =
        has_checksums_ ? WriterTransport::allocate(size, for_notes)->region
                       : file_->map(offset, size, true, for_notes ? Edits::kNone : Edits::kPrivate);
    return BlockMemory{static_cast<uint32_t>(offset / kBarPage), region, {}};
  }

  void before_commit(const Record& record, Slot slot, Slot notes, uint64_t size) override {
    const auto copy_out = [&](Slot from, uint64_t bytes) {
      copy_frame(file_->at(from.block->id * kBarPage + from.offset()), from.data(), bytes);
    };
    copy_out(slot, size);
    if (notes) copy_out(notes, uint64_t{record.layout_size} + record.meta_size);
    store_relaxed(bar_.checksums[record.seq % kRingSize],
                  frame_checksum(writer_.epoch, record, notes ? notes.data() : record.notes,
                                 slot.data(), size));
  }

  bool has_fixed_size() const override { return true; }

  void check_size(uint64_t size) const override {
    if (size > (end_ - border_) / 2 / kBarPage * kBarPage) {
      throw too_small(concat("two frames of ", size, " bytes"), 2 * size);
    }
  }

  Error explain_full(uint64_t size, bool for_notes, uint32_t slots_left) const override {
    if (for_notes) {
      return Error(ErrorKind::kLimitExceeded, "lane ", file_->address.quoted(), " has ",
                   border_ - kBarBlocksOffset,
                   " bytes for the meta of all frames in flight, and no room for ", size,
                   " more. Send large values as arrays, or give the ivshmem device a larger size.");
    }
    const char* kept =
        slots_left ? " and the drafts whose slices or tensors outlived publishing" : "";
    return too_small(concat(size, " bytes beside the last frame", kept),
                     std::max(2 + slots_left, 3u) * size);
  }

  void before_clean_end(uint64_t last_seq) override {
    for (const auto& [index, occupant] : occupants_) {
      store_relaxed(bar_.seats[index].last_seq, last_seq);
      store_release(bar_.seats[index].farewell, occupant.grant);
    }
  }

  void close() override {
    beats_.stop();
    if (!writer_.is_inherited()) leave();
    lock_.close();
    file_->close_descriptor();
  }

 private:
  struct Occupant {
    uint64_t token;
    SilenceTimer timer;
    uint64_t grant = 0;
    std::optional<uint64_t> unchanged_ping{};  // Until it has shown that it is alive.
    std::string name{};
  };

  void beat(bool is_first = false) {
    beats_.start(next_beat_ns(), [this] { beat(); });
    if (writer_.is_replaced() || !(writer_.is_open() || writer_.is_closed())) {
      if (leave()) beats_.stop();
      return;
    }
    uint64_t pings[kSeats];
    for (uint32_t index = 0; index < kSeats; ++index)
      pings[index] = load_acquire(bar_.seats[index].ping);
    store_release(bar_.header.beat, now_ns());
    for (uint32_t index = 0; index < kSeats; ++index) {
      store_release(bar_.seats[index].echo, pings[index]);
      attend(index, pings[index], is_first);
    }
  }

  void attend(uint32_t index, uint64_t ping, bool is_first) {
    Seat& seat = bar_.seats[index];
    const uint64_t token = load_acquire(seat.claim);
    if (occupants_.count(index) && occupants_.at(index).token != token) dismiss(index, "");
    if (!occupants_.count(index) && (token == 0 || token == load_relaxed(seat.void_token))) return;
    Occupant& occupant =
        occupants_.try_emplace(index, Occupant{token, SilenceTimer(silence_s_)}).first->second;
    if (occupant.timer.is_silent(ping))
      return dismiss(index, concat("it was silent for ", silence_s_, " s"));
    if (writer_.is_faulty(index))
      return dismiss(index, "its shared page holds an impossible cursor");
    if (occupant.grant != 0 && seat.read_grant(token).value_or(Grant{}).number != occupant.grant) {
      return dismiss(index, "its seat was written over");
    }
    if (occupant.grant == 0 && load_acquire(seat.request) == token && writer_.is_open()) {
      const Join join = seat.read_join();
      if (!is_valid(join) || join.has_share())
        return dismiss(index, "its request to join is malformed");
      grant(index, occupant, join);
      occupant.unchanged_ping = is_first ? ping : ~ping;
    }
    if (occupant.unchanged_ping.value_or(ping) != ping) {
      occupant.unchanged_ping.reset();
      writer_.list_reader(index);
    }
  }

  void grant(uint32_t index, Occupant& occupant, const Join& join) {
    Seat& seat = bar_.seats[index];
    const uint64_t number = random_token();
    const uint64_t start = writer_.add_reader(
        {index, join, file_->fd(), seat_offset(index), {}, -1, &seat.ready, number, false});
    seat.give(occupant.token, {number, writer_.epoch, start, earlier_frames_, has_checksums_});
    occupant.grant = number;
    occupant.name = join.name.view();
  }

  void dismiss(uint32_t index, const std::string& offence) {
    Seat& seat = bar_.seats[index];
    const Occupant occupant = occupants_.extract(index).mapped();
    if (!offence.empty()) {
      log_warning(concat("lane ", file_->address.quoted(), " evicted ",
                         occupant.grant ? "reader \"" + occupant.name + "\"" : "a reader", ": ",
                         offence));
      store_relaxed(seat.evicted, occupant.grant);
    }
    store_relaxed(seat.void_token, occupant.token);
    seat.revoke();  // Before its slots may be reused.
    writer_.remove_reader(index);
  }

  // Whether it is done. From here on a draft that is still being filled spoils no successor's
  // frame.
  bool leave() {
    if (!std::exchange(is_unmapped_, true) && !has_checksums_) {
      for (const Block* block : writer_.blocks()) {
        static_cast<HostRegion&>(*block->region)
            .mapping.make_private(file_->fd(), block->id * kBarPage);
      }
    }
    if (has_left_ || compare_and_swap(bar_.header.owner, writer_.epoch, 0)) return has_left_ = true;
    const auto is_pinned = [](const Block* block) {
      return static_cast<HostRegion&>(*block->region).has_tried_pinning.load();
    };
    const auto blocks = writer_.blocks();
    // A GPU writes through another mapping.
    if (writer_.is_filling() && std::any_of(blocks.begin(), blocks.end(), is_pinned)) return false;
    for (uint64_t count; (count = load_acquire(bar_.header.replaced_writers)) != 0;) {
      if (compare_and_swap(bar_.header.replaced_writers, count, count - 1)) break;
    }
    return has_left_ = true;
  }

  Error too_small(const std::string& wanted, uint64_t frame_bytes) const {
    const uint64_t needed =
        kBarBlocksOffset + (frame_bytes + 4 * kBarPage) / (kRegionParts - 1) * kRegionParts;
    const uint64_t enough =
        std::max(uint64_t{2} << (63 - __builtin_clzll(needed)), 2 * file_->size);
    return Error(ErrorKind::kLimitExceeded, "the ", file_->size, " bytes of lane ",
                 file_->address.quoted(), " have no room for ", wanted,
                 ". Give the ivshmem device a size of ", enough >> 20, " MiB or more.");
  }

  const std::unique_ptr<RegionFile> file_;
  Bar& bar_;
  Descriptor lock_;
  const double silence_s_;
  const uint64_t end_, border_;  // Notes lie before the border, and frames behind it.
  const uint64_t earlier_frames_;
  const bool has_checksums_;
  bool is_unmapped_ = false, has_left_ = false;
  std::map<uint32_t, Occupant> occupants_;
  Timer beats_;
};

}  // namespace

std::shared_ptr<Writer> open_ivshmem_writer(const Address& address, const WriterOptions& options,
                                            Caller& caller) {
  require_options_for_region(address, options.gpu != nullptr, options.group.has_value());
  const double silence_s = allowed_silence_s();
  auto file = std::make_unique<RegionFile>(address, true);
  const bool was_lane = file->is_in_use(ErrorKind::kNameInUse);
  Descriptor lock = file->lock();
  run_slowly(caller, [&] { file->reserve(file->size); });
  BarHeader& header = file->bar().header;
  uint64_t owner = load_acquire(header.owner);
  // We have the lock, so an owner that needed the same one is dead.
  const bool may_live =
      was_lane && load_relaxed(header.owner_kernel) != (owner ^ file->lock_identity());
  if (may_live) owner = outwait_owner(*file, silence_s, caller);

  const LinkLock link;
  require_link_thread();
  const uint64_t epoch = random_token();
  take_over(*file, owner, may_live && owner != 0, epoch);
  const auto writer = Writer::create(address.name, options, epoch, file->fd(), kBarControlOffset);
  writer->depend_on(&header.owner);
  auto owned =
      std::make_unique<IvshmemWriter>(*writer, std::move(file), std::move(lock), silence_s);
  IvshmemWriter& transport = *owned;
  writer->start(std::move(owned));
  try {
    transport.start();
  } catch (...) {
    writer->close("it could not open");
    throw;
  }
  return writer;
}

}  // namespace framelane
