// The receiving end of a lane. Safe from any thread.
//
// A frame's way: next() waits for it and marks it, accept() moves the cursor past it, and the end
// of its Hold clears the mark. Whatever fails between the first two, nothing is consumed.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <unordered_map>

#include "cuda/gpu.h"
#include "cuda/use.h"
#include "lane/copies.h"
#include "os/link_thread.h"
#include "os/memory.h"
#include "os/waiter.h"
#include "protocol/arrays.h"
#include "protocol/messages.h"
#include "protocol/seats.h"
#include "protocol/shares.h"
#include "protocol/slots.h"

namespace framelane {

class Connection;
class Reader;

struct ReaderOptions {
  std::string name;
  Mode mode = Mode::kFifo;
  int64_t depth = 5, max_held = 8, latency_us = 0;
  int64_t spin_ns = -1;  // Negative adapts.
  bool reconnect = false;
  bool copy = true;  // Of the frames of an ivshmem lane.
  // For views that the binding cannot keep read-only.
  Edits edits = Edits::kNone;
  std::optional<std::string> share{};
  // For a collector: after how many writers it ends, or 0 for never.
  std::optional<int64_t> collect{};
  bool writable = false;   // Frames are copies, unless they are edited in place.
  bool feeds_gpu = false;  // The binding moves frames there, and the GPU then sets the pace.
  bool is_private = false;

  bool edits_in_place() const { return writable && (collect || is_private); }
};

// Keeps a frame's bytes mapped, and its slot from being reused.
class Hold {
 public:
  Hold() = default;
  Hold(const Hold&) = delete;
  ~Hold() { release(); }

  // The slot, or the buffer of a copy, returns once what is now queued on `work` is over.
  void release(const GpuWork& work = {}) {
    if (mark_ != ReaderSide::kNoMark) return give_back(work);
    if (!work.empty()) keep_region_for(work);
  }
  // Whether a fork may have views of these bytes. GPU memory does not survive one.
  bool is_forked() const { return forks_begun_ != forks_begun && !(region && region->gpu); }
  bool has_slot() const { return mark_ != ReaderSide::kNoMark; }

  std::shared_ptr<Connection> connection;
  std::shared_ptr<Region> region;
  uint8_t* data = nullptr;

 private:
  friend class Reader;

  void give_back(const GpuWork& work);
  void keep_region_for(const GpuWork& work);

  uint32_t mark_ = ReaderSide::kNoMark;
  uint32_t forks_begun_ = 0;
};

// What a member of a share owes for a frame. If it ends unsettled, the frame is given back.
class Duty {
 public:
  Duty(std::shared_ptr<Connection> connection, uint64_t seq)
      : connection_(std::move(connection)), seq_(seq) {}
  Duty(const Duty&) = delete;
  ~Duty() { settle(false); }

  // Only the first call counts.
  void settle(bool is_done) noexcept;

 private:
  const std::shared_ptr<Connection> connection_;
  std::atomic<uint64_t> seq_;
};

// All that a reader learns of a frame.
struct Frame {
  static constexpr uint64_t kUnknownSize = UINT64_MAX;

  explicit Frame(Hold& hold, uint64_t known_layout_id = 0)
      : hold(hold), known_layout_id(known_layout_id) {}

  // The encoded layout, and then meta. Valid if there is meta, or the connection has checksums.
  const char* notes() const {
    return record.notes_block ? large_notes.data() : reinterpret_cast<const char*>(record.notes);
  }
  std::string_view meta() const {
    return {record.meta_size ? notes() + record.layout_size : nullptr, record.meta_size};
  }

  Hold& hold;
  const uint64_t known_layout_id;
  std::shared_ptr<const Layout> layout;  // Null where it is the known one.
  uint64_t size;
  uint64_t seq, dropped;
  int64_t timestamp_ns, published_ns;  // On our clock, unless a user chose the timestamp.
  Record record;
  std::string large_notes;
  uint64_t cursor;  // When it was marked.
  uint32_t attempt;
  std::unique_ptr<Duty> duty;  // For a member of a share, once it is accepted.
};

// One writer, as a reader sees it. Each transport has a kind.
class Connection {
 public:
  struct Shared {
    int control_fd;
    uint64_t control_offset;
    int page_fd;
    uint64_t page_offset;
    Descriptor writer_bell;
    uint64_t start;            // The seq before the first frame.
    uint64_t grant;            // Not 0 where the page begins a Seat.
    int lane_control_fd = -1;  // For a member of a share.
  };

  Connection(Reader& reader, Shared shared);
  Connection(const Connection&) = delete;
  virtual ~Connection() = default;

  // If not, all that was read before this call is valid.
  bool is_revoked() const { return grant_ != 0 && !page_.as<Seat>()->is_granted(grant_); }
  // Whether a frame may be overwritten while it is held, which is_revoked() then shows.
  bool is_revocable() const { return grant_ != 0; }
  bool has_frame() const { return side_.has_frame() && !is_revoked(); }
  bool has_ended() const { return has_hung_up_ || side_.state() != kOpen || is_revoked(); }
  bool has_hung_up() const { return has_hung_up_; }

  // Throws if this process cannot use it. Null on the host.
  virtual const Gpu* gpu() { return nullptr; }

  uint64_t epoch;
  SenderStatus sender{};  // For a collector.

 protected:
  friend class Duty;
  friend class Hold;
  friend class Reader;

  struct MappedBlock {
    std::shared_ptr<Region> region;
    uint8_t* data;
    uint64_t size;
  };

  // These need the link lock.

  // Whether map_block() would find it, after taking in what the writer has sent.
  virtual bool has_block(uint32_t id) = 0;
  // Whether the writer closed, and this reader got all that it was due.
  virtual bool lost_nothing() const = 0;
  // What the writer did, to follow its name in a sentence.
  virtual std::string explain_end() const = 0;
  virtual bool is_live() const { return !has_ended(); }
  // What must be added to a time of the writer's.
  virtual int64_t clock_offset_ns() const { return 0; }
  // Follows the detaching of the shared pages.
  virtual void let_go() = 0;
  // Has the writer look at a member's page now.
  virtual void report_progress() {}

  // With no lock. It ends in add_block(), unless the block has been dropped meanwhile.
  virtual void map_block(uint32_t id) = 0;
  // With no lock, where it is revocable: makes the frame safe to use. False if it is spoiled.
  virtual bool deliver(Frame&) { return true; }

  void add_block(uint32_t id, MappedBlock block);
  void drop_block(uint32_t id);
  // "failed: " and the writer's cause, if it left one.
  std::optional<std::string> explain_failure() const;
  // Whether the writer has closed cleanly. A member may still be dealt others' frames then.
  bool is_lane_closed() const {
    return load_acquire((lane_control_ ? *lane_control_ : control_).as<Control>()->state) ==
           kClosed;
  }
  void wake_writer() {
    if (side_.writer_needs_waking()) writer_bell_.ring();
  }

  const std::shared_ptr<Reader> reader_;
  Mapping control_, page_;
  std::optional<Mapping> lane_control_;
  ReaderSide side_;
  Bell writer_bell_;
  const uint64_t start_, grant_;
  bool is_on_gpu_ = false, has_checksums_ = false;

 private:
  uint64_t unread() const;
  void time_frame(uint64_t published_ns);
  int64_t newest_frame_ns() const;
  void tell_writer(bool must_report);

  std::atomic<bool> has_hung_up_{false};
  // The reader's lock guards the rest.
  bool is_detached_ = false;
  std::unordered_map<uint32_t, MappedBlock> blocks_;
  uint32_t layout_id_ = 0;  // The writer's.
  std::shared_ptr<const Layout> layout_;
  uint64_t missed_ = 0;         // Frames for the next one's `dropped`, beside the gap before it.
  uint64_t skipped_ = 0;        // As in the last record taken,
  uint64_t skipped_since_ = 0;  // and its rise since the first.
  uint64_t timed_ns_ = 0, timed_at_ns_ = 0;  // When the last timed frame was published, and taken.
  uint64_t untimed_ = 0, fast_frames_ = 0;
  uint64_t duties_ = 0;
  // For siblings.cpp.
  pid_t taken_by_ = 0;  // The thread that took the last frame.
  bool has_seen_end_ = false, has_checked_siblings_ = false;
  uint64_t unread_from_ = 0;     // The first unread frame, as siblings have found it
  int64_t unread_since_ns_ = 0;  // since this time.
};

// How a reader finds writers. This base finds none. All calls come with the link lock.
class ReaderTransport {
 public:
  virtual ~ReaderTransport() = default;

  // A connection of a reader that goes on has hung up, or has been read to its end.
  virtual void connection_ended() {}
  // Whether nobody is there, as against a writer that has yet to answer.
  virtual bool finds_nobody() const { return true; }
  virtual std::string explain_wait() const { return "it has no writer"; }
  virtual void close() {}
};

class Reader : public Resident, public std::enable_shared_from_this<Reader> {
 public:
  // False when the time is up. Throws the lane's ending, once every frame has been read.
  bool next(Frame& frame, Wait& wait);
  // False when another thread was quicker, or the frame is no longer valid. Call next() again.
  bool accept(Frame& frame);

  // What to wait for, until the reader is worth another look.
  struct Watched {
    Reader* reader = nullptr;
    std::shared_ptr<Connection> connection;
    uint64_t nudges = 0;
    bool is_stalled = false;  // It has a frame, but not the block or a mark for it.
    Waiter::Ticket ticket{};

    uint64_t* nap() const {
      return connection && !reader->reads_all_ ? connection->side_.nap() : nullptr;
    }
    bool has_news() const {
      if (reader->waiter_.nudges() != nudges) return true;
      if (is_stalled) return false;
      if (reader->reads_all_) return reader->has_work();
      return connection && (connection->side_.has_frame() || connection->side_.state() != kOpen);
    }
    // See Waiter.
    void arm() {
      reader->set_all_naps(true);
      ticket = reader->waiter_.arm(nap());
    }
    void disarm() {
      reader->waiter_.disarm(nap(), ticket);
      reader->set_all_naps(false);
    }
  };
  // Whether next() would return a frame or throw, without waiting. If not, it fills `watched`.
  bool is_ready(Watched* watched = nullptr);
  // For an event loop: any news from now on makes the ticket's descriptor readable.
  Watched arm();
  int fd() const { return waiter_.fd(); }
  void wake() { waiter_.nudge(); }
  // While this stays the same, only reading can end its being ready. It takes no lock.
  uint64_t nudges() const { return waiter_.nudges(); }

  // Returns once a writer has answered. Throws on a timeout, and where its GPU cannot be used.
  void wait_for_writer(Wait& wait);
  const Gpu* gpu();

  ReaderStatus status();
  // A collector's answer to an inquiry.
  Status lane_status();
  uint64_t held();
  // Whether a writer has max_bytes, and so may wait for a frame that is held.
  bool is_capped();
  std::optional<Error> ending();
  Error timed_out(int64_t timeout_ns);
  // Frames that are held stay valid, except for views of an ivshmem lane.
  void close();

  const std::string lane;  // As the user gave it.
  const ReaderOptions options;
  const Join join;
  // For a lane of a server. It is called with the link lock, when a writer answers or the lane
  // ends.
  std::function<void()> on_change;
  // For a member that is read from an event loop: tells apart the tasks that share a thread.
  std::atomic<uint64_t> task{0};

  // The rest is for transports, and needs the link lock once the reader has started.

  static std::shared_ptr<Reader> create(std::string lane, const ReaderOptions& options);
  // For writers that cannot ring.
  void poll_with_back_off() { waiter_.poll_with_back_off(nullptr); }
  // From here on it lives until it has ended.
  void start(std::unique_ptr<ReaderTransport> transport);

  // It is read after the earlier ones. `missed` frames came before its first, and are lost.
  void adopt(std::shared_ptr<Connection> connection, uint64_t missed);
  void count_missed(uint64_t frames);
  // Its writer has gone. What it has queued is still read.
  void lose(Connection& connection);
  // Its writer has broken the protocol. That ends the reader, unless it is a collector.
  void reject(Connection& connection, const Error& error);
  void log_dropped_writer(const SenderStatus& sender, const Error& error) const;
  size_t connection_count() const { return connections_.size(); }
  bool has_live_connection() const;
  bool has_ended_connection() const;
  // The first ending stays, until the reader is closed.
  void end(const Error& error);
  // The same, with the lane's name in front.
  void fail(const Error& error);

  SpinLock* lock_for_forks() override { return &lock_; }
  void abandon() override;
  void leave_at_exit() override { close(); }

 private:
  friend class Connection;
  friend class Duty;
  friend class Hold;

  enum class Step {
    kMarked,
    kRetry,
    kIdle,
    kStalled,
    kHoldsTooMany,
    kDrained,
    kOnlyOwes,
    kAwaitsShare,
    kOwesTooMany
  };

  struct Choice {
    Step step;
    size_t index;  // Of the connection.
  };

  Reader(std::string lane, const ReaderOptions& options);

  Choice choose() const;
  bool has_work();
  void set_all_naps(bool is_asleep);
  Step take(Frame& frame, Caller& caller);
  Step mark(Frame& frame, uint32_t& lacking);
  uint32_t locate(Frame& frame);
  bool deliver(Frame& frame);
  void skip_spoiled(Frame& frame);
  void finish(Connection& connection);
  void forget(Connection& connection);
  void check_siblings(const std::shared_ptr<Connection>& own, bool blocks);
  void leave_share(Connection& connection);
  void pass_on_if_unread(Connection& connection);
  // For a collector. `failure` follows the writer's name in a sentence.
  void count_ended_writer(std::string_view name, const std::optional<std::string>& failure);
  void count_abandoned();
  std::string title() const;
  Error end_of_stream() const;

  const bool reads_all_;  // Its connections side by side, as collectors and members do.
  SpinLock lock_;
  Birth birth_;
  // The one being read, and then its successors. Changes need both locks.
  std::deque<std::shared_ptr<Connection>> connections_;
  std::optional<Error> ending_;
  size_t next_turn_ = 0;
  uint64_t naps_ = 0, sleepers_ = 0;
  std::shared_ptr<const Layout> last_layout_;
  const std::shared_ptr<Copies> copies_ = std::make_shared<Copies>();
  uint64_t taken_ = 0;
  std::atomic<uint64_t> released_{0};
  Waiter waiter_;

  std::unique_ptr<ReaderTransport> transport_;
  bool has_had_writer_ = false;
  uint64_t received_before_ = 0, dropped_before_ = 0;
  Latencies latencies_before_{};
  int64_t newest_before_ns_ = now_ns();  // Of writers that have gone, or else when it opened.
  uint64_t missed_ = 0;                  // For the next connection.
  uint64_t writers_ended_ = 0, writers_failed_ = 0;
  std::string first_failure_;
};

}  // namespace framelane
