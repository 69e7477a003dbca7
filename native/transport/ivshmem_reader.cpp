// The reader of an ivshmem lane: it holds a seat, beats, and takes each grant that a writer gives.
// Only a live writer can give one, so what an earlier one left in the region is never read.
#include <algorithm>

#include "os/copy.h"
#include "transport/heartbeat.h"
#include "transport/open.h"
#include "transport/region_file.h"

namespace framelane {
namespace {

constexpr uint64_t kMaxSeq = uint64_t{1} << 62;

// A reader's hold on a seat.
struct Claim {
  std::shared_ptr<RegionFile> file;
  uint32_t index;
  uint64_t token;
  int64_t since_ns;

  Seat& seat() const { return file->bar().seats[index]; }
  bool is_held() const { return load_acquire(seat().claim) == token; }
};

// None when live readers have them all.
std::optional<uint32_t> claim_seat(Bar& bar, uint64_t token) {
  for (uint32_t index = 0; index < kSeats; ++index) {
    if (compare_and_swap(bar.seats[index].claim, 0, token)) return index;
  }
  // Last, and from a random one on, since an evicted reader may only be paused.
  for (uint32_t step = 0; step < kSeats; ++step) {
    const uint32_t index = (token / 2 + step) % kSeats;
    Seat& seat = bar.seats[index];
    if (compare_and_swap(seat.claim, load_acquire(seat.void_token), token)) return index;
  }
  return std::nullopt;
}

int64_t saturated_sum(int64_t a, int64_t b) {
  int64_t sum;
  return !__builtin_add_overflow(a, b, &sum) ? sum : b < 0 ? INT64_MIN : INT64_MAX;
}

class SeatConnection : public Connection {
 public:
  SeatConnection(Reader& reader, const Claim& claim, const Grant& grant, uint64_t start,
                 double silence_s)
      : Connection(reader, {claim.file->fd(),
                            kBarControlOffset,
                            claim.file->fd(),
                            seat_offset(claim.index),
                            {},
                            start,
                            grant.number}),
        claim_(claim),
        earlier_frames_(grant.earlier_frames),
        copies_(reader.options.copy || grant.has_checksums),
        blocks_(claim.file->map(kBarBlocksOffset, claim.file->size - kBarBlocksOffset, false,
                                copies_ ? Edits::kNone : reader.options.edits)),
        silence_(silence_s) {
    epoch = grant.epoch;
    has_checksums_ = grant.has_checksums;
  }

  void beat() {
    const int64_t echo = load_acquire(claim_.seat().echo);
    const int64_t theirs = load_acquire(claim_.file->bar().header.beat), now = now_ns();
    if (is_revoked()) return;
    const bool is_ours = claim_.since_ns <= echo && echo <= now;
    offset_ns_ = clock_.observe(is_ours ? echo : claim_.since_ns, theirs, now);
    is_silent = silence_.is_silent(theirs);
  }

  // Among the frames of all the region's writers, the last that was read.
  uint64_t position() const { return earlier_frames_ + side_.cursor(); }
  const RegionFile& file() const { return *claim_.file; }

  bool is_silent = false;

 private:
  bool has_block(uint32_t) override { return true; }

  void map_block(uint32_t id) override {
    const uint64_t offset = id * kBarPage - kBarBlocksOffset;
    if (offset >= blocks_->size)
      throw Error(ErrorKind::kProtocol, "a frame lies outside the region");
    add_block(id, {blocks_, blocks_->address + offset, blocks_->size - offset});
  }

  // accept() looks at the grant afterwards, and so verifies the copy.
  bool deliver(Frame& frame) override {
    const Record& record = frame.record;
    const uint64_t expected = load_relaxed(claim_.file->bar().checksums[record.seq % kRingSize]);
    // Never in the future, whatever the estimate's error.
    frame.published_ns =
        std::clamp(saturated_sum(record.published_ns, offset_ns_), -int64_t(kMaxSeq), now_ns());
    if (record.flags & kMonotonicTimestamp) {
      const int64_t change = uint64_t(frame.published_ns) - uint64_t(record.published_ns);
      frame.timestamp_ns = saturated_sum(record.timestamp_ns, change);
    }
    if (!copies_) return true;
    const auto copy = allocate_private(frame.size);
    copy_frame(copy->address, frame.hold.data, frame.size);
    frame.hold.release();
    frame.hold.region = copy;
    frame.hold.data = copy->address;
    return !has_checksums_ ||
           frame_checksum(epoch, record, frame.notes(), copy->address, frame.size) == expected;
  }

  bool lost_nothing() const override {
    const Seat& seat = claim_.seat();
    // `state` is not enough: a replaced writer that wakes up may store one.
    return load_acquire(seat.farewell) == grant_ &&
           (!side_.is_fifo() || side_.cursor() == load_relaxed(seat.last_seq));
  }

  std::string explain_end() const override {
    if (!is_revoked()) return explain_failure().value_or("died, failed or fell silent");
    if (load_relaxed(claim_.seat().evicted) == grant_ ||
        load_relaxed(claim_.file->bar().header.owner) == epoch) {
      return "evicted this reader for a silence longer than FRAMELANE_SILENCE_S, or a fault";
    }
    return "is gone, and so are the frames that this reader had yet to read";
  }

  bool is_live() const override { return !has_ended() && !is_silent; }
  int64_t clock_offset_ns() const override { return offset_ns_; }
  void let_go() override {}

  const Claim claim_;
  const uint64_t earlier_frames_;
  const bool copies_;
  const std::shared_ptr<Region> blocks_;
  SilenceTimer silence_;
  PeerClock clock_;
  std::atomic<int64_t> offset_ns_{0};
};

class IvshmemReader : public ReaderTransport {
 public:
  IvshmemReader(Reader& reader, const Address& address)
      : reader_(reader), address_(address), silence_s_(allowed_silence_s()) {}

  void beat() try {
    beats_.start(next_beat_ns(), [this] { beat(); });
    if (connection_ && !connection_->has_hung_up()) {
      connection_->beat();
      // A reader that will reconnect stays, in case the writer was only paused.
      const bool gives_up = connection_->is_silent &&
                            (!reader_.options.reconnect || connection_->file().is_replaced());
      if (connection_->is_revoked() || gives_up) reader_.lose(*connection_);
    }
    if (!connection_ || (reader_.options.reconnect && connection_->has_hung_up())) look();
    if (claim_ && claim_->is_held()) store_release(claim_->seat().ping, now_ns());
  } catch (const Error& error) {
    reader_.fail(error);
  }

  bool finds_nobody() const override {
    return !claim_ || load_relaxed(claim_->file->bar().header.owner) == 0;
  }

  std::string explain_wait() const override {
    return RegionFile::explain_absence(address_).value_or(
        concat("no live writer uses ", address_.path,
               ". Start it, or resume its machine, and check that both sides have the same "
               "ivshmem device."));
  }

  void close() override {
    beats_.stop();
    if (birth_.inherited()) claim_.reset();
    leave_seat();
    connection_ = nullptr;
  }

 private:
  void look() {
    if (claim_ && claim_->file->is_replaced()) {
      leave_seat();
      connection_ = nullptr;
      position_ = late_for_ = 0;  // All frames of the new file are due.
    }
    if (claim_) claim_->file->is_in_use(ErrorKind::kProtocol);
    if (claim_ &&
        (!claim_->is_held() || load_acquire(claim_->seat().void_token) == claim_->token)) {
      leave_seat();
    }
    if (!claim_) return ask_for_seat();
    const auto grant = claim_->seat().read_grant(claim_->token);
    if (!grant || grant->number == last_grant_) return;
    // It may be from a writer that has been replaced.
    const Bar& bar = claim_->file->bar();
    const uint64_t owner = load_acquire(bar.header.owner);
    if (grant->epoch == (owner != 0 ? owner : load_relaxed(bar.control.epoch))) take(*grant);
  }

  void ask_for_seat() {
    if (RegionFile::explain_absence(address_)) {
      if (!position_) position_ = late_for_ = 0;  // All frames of a file that appears are due.
      return;
    }
    const auto file = std::make_shared<RegionFile>(address_, true);
    Bar& bar = file->bar();
    const bool is_lane = file->is_in_use(ErrorKind::kProtocol);
    const uint64_t owner = is_lane ? load_acquire(bar.header.owner) : 0, token = random_token();
    if (!position_) {
      position_ =
          is_lane ? load_relaxed(bar.header.earlier_frames) + load_relaxed(bar.control.head) : 0;
      late_for_ = owner;
    }
    file->reserve(kBarBlocksOffset);
    const int64_t now = now_ns();
    if (const auto index = claim_seat(bar, token)) {
      claim_ = Claim{file, *index, token, now};
      store_relaxed(claim_->seat().ping, now);
      claim_->seat().request_with(token, reader_.join);
    } else if (owner != 0) {
      throw Error(ErrorKind::kLimitExceeded, "an ivshmem lane has at most ", kSeats,
                  " readers. Close one, or relay the frames through a second lane.");
    }
  }

  void take(const Grant& grant) {
    if (grant.start > kMaxSeq || grant.earlier_frames > kMaxSeq) {
      throw Error(ErrorKind::kProtocol, "the writer granted a seat with an impossible start");
    }
    const bool is_same_writer = connection_ && connection_->epoch == grant.epoch;
    if (connection_) position_ = connection_->position();
    const uint64_t granted = grant.earlier_frames + grant.start;
    const uint64_t first = is_same_writer ? std::max(granted, *position_) : granted;
    const bool was_waiting = connection_ || grant.epoch != late_for_;
    const uint64_t missed = was_waiting ? first - std::min(first, *position_) : 0;
    last_grant_ = grant.number;
    if (!reader_.options.reconnect) store_relaxed(claim_->seat().request, 0);
    claim_->seat().get_ready(grant.number);
    connection_ = std::make_shared<SeatConnection>(reader_, *claim_, grant,
                                                   first - grant.earlier_frames, silence_s_);
    connection_->beat();  // So that the first frame finds an estimate of the clocks.
    reader_.adopt(connection_, missed);
  }

  void leave_seat() {
    if (claim_) compare_and_swap(claim_->seat().claim, claim_->token, 0);
    claim_.reset();
  }

  Birth birth_;
  Reader& reader_;
  const Address address_;
  const double silence_s_;
  Timer beats_;
  std::optional<Claim> claim_;
  std::shared_ptr<SeatConnection> connection_;  // The last in this region.
  uint64_t last_grant_ = 0;
  // Among the frames of all the region's writers, the last that was not due to this reader.
  std::optional<uint64_t> position_;
  uint64_t late_for_ = 0;  // The writer that was there before this reader.
};

}  // namespace

std::shared_ptr<Reader> open_ivshmem_reader(const Address& address, const ReaderOptions& options) {
  const LinkLock link;
  const auto reader = Reader::create(address.name, options);
  reader->poll_with_back_off();
  auto owned = std::make_unique<IvshmemReader>(*reader, address);
  IvshmemReader& transport = *owned;
  reader->start(std::move(owned));
  transport.beat();
  return reader;
}

}  // namespace framelane
