// A writer's per-frame state: its slots, the frames in flight and the readers' pages.
// Safe from any thread, and free of Python, so that GPU completions can commit without the GIL.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "../protocol/bar.h"
#include "../protocol/writer_side.h"
#include "slots.h"
#include "system.h"
#include "waiter.h"

namespace framelane {

struct ReaderReport {
  uint32_t id;
  bool faulty;
  uint64_t received, dropped, unread, held, latency_ns;
  int64_t behind_ns, stalled_ns;
};

struct BlockReport {
  uint32_t id, busy, left;
  bool retired;
  uint64_t frames_since_use;
};

struct Totals {
  uint64_t frames = 0, bytes = 0, bytes_copied = 0, drafts_copied = 0, open_drafts = 0,
           unfinished = 0;
  int64_t waited_ns = 0;
};

class WriterCore : public std::enable_shared_from_this<WriterCore> {
 public:
  // Bounds the pool when frames are queued faster than the GPU finishes them.
  static constexpr size_t kMaxUnfinished = 32;

  enum class Claim { kGranted, kMustWait, kNoSlot, kTooManyDrafts, kEnded };
  // How a frame's bytes got into its slot.
  enum class Filled { kInPlace, kByWrite, kFromDraft };

  static std::shared_ptr<WriterCore> create(int control_fd, uint64_t epoch, bool capped);
  // In a BAR whose owner is `epoch`. The lane fails as soon as it has another.
  static std::shared_ptr<WriterCore> create_in_bar(int bar_fd, uint64_t epoch);

  Waiter& waiter() { return waiter_; }
  uint64_t epoch() const { return epoch_; }
  uint64_t* nap() { return side_.nap(); }
  bool was_replaced() const { return was_replaced_; }
  bool inherited() const { return birth_.inherited(); }
  LaneState state() const { return inherited() ? kClosed : state_.load(); }

  // A granted slot is a draft. It ends in publish() or abandon_draft(), and then in release().
  Claim claim(uint64_t size, Slot& slot);
  // A second slot for the frame of an open draft, whose own is left to its views. It ends in
  // release(), after publish() or not.
  Claim claim_for_copy(uint64_t size, Slot draft, Slot& slot);
  Slot claim_notes(uint64_t size);
  // Returns the seq, or 0 when the lane has ended. An `unfinished` frame, and all after it, stay
  // hidden until finish(). Takes over `notes`.
  uint64_t publish(Record& record, Slot slot, Slot notes, uint64_t size, Filled filled,
                   bool unfinished);
  void finish(uint64_t seq, bool succeeded);
  void abandon_draft();
  // A slot that a fork may still see is `never_again` written.
  void release(Slot slot, bool never_again = false);

  // What a waiting claim polls.
  bool may_claim();
  uint64_t times_freed();

  void add_block(const BlockShape& shape);
  void retire_block(uint32_t id);
  std::vector<uint32_t> sweep_blocks();
  std::vector<BlockReport> report_blocks();

  // Returns the seq before the reader's first frame. A faulty page shuts `socket_fd` for reading.
  uint64_t add_reader(uint32_t id, int page_fd, int epoll_fd, int socket_fd, uint32_t depth,
                      uint32_t max_held);
  // A faulty seat keeps its frames until it is removed, so that it can be revoked first.
  uint64_t add_seated_reader(uint32_t seat, int bar_fd, uint32_t depth, uint32_t max_held);
  void remove_reader(uint32_t id);
  std::vector<ReaderReport> report_readers();

  Totals totals();
  // The time between these is charged to the reader that refused the last claim.
  void begin_wait();
  void end_wait();
  // For a pool that cannot grow: the reader that keeps the most slots from being reused.
  void blame_greatest_holder();

  // Tells the readers, and lets go of their pages. In a fork it only lets go.
  void close(LaneState state, std::string_view cause = {});
  // Takes no more frames, but tells the readers only as the process exits, by its status.
  void close_until_exit();
  // Tells them sooner. Does nothing unless the lane awaits the exit.
  void decide_ending(LaneState state, std::string_view cause);

 private:
  struct Reader {
    Reader(uint32_t id, int page_fd, uint64_t page_offset, int socket_fd, uint32_t depth,
           uint32_t max_held, uint64_t start);
    uint32_t id;
    int socket_fd;  // -1 in a BAR.
    bool faulty = false;
    int64_t stalled_ns = 0;
    Mapping page;
    ReaderWatch watch;
    Bell bell;
  };
  struct Frame {
    uint64_t seq;
    Slot slot, notes;
  };
  struct Unfinished {
    Record record;
    Frame frame;
    bool finished;
  };

  WriterCore(int control_fd, uint64_t offset, uint64_t epoch, bool capped);
  static void destroy(WriterCore* core);

  bool owns_control() const;
  bool is_open();
  Slot take_slot(uint64_t size);
  uint64_t start_for(uint32_t depth) const;
  bool has_room();
  void blame(Reader* reader);
  void charge_wait();
  bool refresh(Reader& reader);
  void commit(const Record& record, const Frame& frame);
  void reclaim();
  void retire_marked(Reader& reader);
  void retire_forked(Reader& reader);
  void end(LaneState state, std::string_view cause);
  void leave_bar(LaneState state);
  void let_go();

  Birth birth_;
  std::mutex mutex_;
  Mapping control_;
  std::optional<Mapping> bar_;
  uint64_t epoch_;
  WriterSide side_;
  Waiter waiter_{-1};
  std::atomic<LaneState> state_{kOpen};
  std::atomic<bool> was_replaced_{false};  // By another writer, in a BAR.
  bool awaits_exit_ = false;
  Slots slots_;
  std::vector<std::unique_ptr<Reader>> readers_;
  std::deque<Unfinished> unfinished_;
  std::deque<Frame> queued_;  // Committed, in order, and not yet passed by every cursor.
  std::vector<Frame> held_;   // Passed, but marked.
  std::vector<uint64_t> marks_;
  uint32_t drafts_ = 0;
  Totals totals_;
  uint32_t waiters_ = 0;
  int64_t charged_until_ns_ = 0;
  Reader* blamed_ = nullptr;
};

}  // namespace framelane
