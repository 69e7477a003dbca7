// The publishing end of a lane. Safe from any thread.
//
// A frame's way: loan() a slot, fill it, describe it in an Outgoing, and publish(). The slot is
// free again once the draft has released it and no reader's cursor or mark protects its frame.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "cuda/gpu.h"
#include "cuda/use.h"
#include "lane/pool.h"
#include "lane/shares.h"
#include "os/link_thread.h"
#include "os/waiter.h"
#include "protocol/messages.h"
#include "protocol/slots.h"

namespace framelane {

class Writer;

struct WriterOptions {
  const Gpu* gpu = nullptr;
  uint64_t max_bytes = 0;  // 0 is no cap.
  std::optional<gid_t> group;
  // For a writer that connects to a collector: what that calls it.
  std::optional<std::string> sender_name{};
  // For a private lane whose reader edits frames in place, and keeps some for long. A small one
  // that is kept must not take up a large one's slot.
  bool gives_frames_away = false;
};

// How readers find a writer and get its memory. This base has anonymous memory and no readers.
// Calls come with the link lock, unless they say otherwise.
class WriterTransport {
 public:
  explicit WriterTransport(Writer& writer) : writer_(writer) {}
  virtual ~WriterTransport() = default;

  // With no lock, one at a time. None when a region of fixed size is full.
  virtual std::optional<BlockMemory> allocate(uint64_t size, bool for_notes);
  // With no lock. Throws if such a frame can never fit.
  virtual void check_size(uint64_t /*size*/) const {}
  // With no lock: why allocate() found no room, where waiting cannot help.
  virtual Error explain_full(uint64_t size, bool for_notes, uint32_t slots_left) const;
  virtual bool has_fixed_size() const { return false; }

  virtual void blocks_changed() {}
  // With the writer's lock alone, and only while `watches_commits`.
  virtual void before_commit(const Record&, Slot /*slot*/, Slot /*notes*/, uint64_t /*size*/) {}
  // Why new readers cannot be let in at present.
  virtual std::optional<std::string> shortage() const { return std::nullopt; }

  // Gives up the address. The readers that are attached stay.
  virtual void stop_admitting() {}
  // With the writer's lock too.
  virtual void before_clean_end(uint64_t /*last_seq*/) {}
  // Follows stop_admitting(), once the readers can see the end. In a fork they see none.
  virtual void close() {}

  std::atomic<bool> watches_commits{false};

 protected:
  Writer& writer_;

 private:
  uint32_t last_block_id_ = 0;
};

// What a writer, or a bystander in its region, can say of a reader.
ReaderStatus describe_reader(const Join& join, const ReaderWatch& watch, const Control& control,
                             uint64_t head);

// A record on its way out, with room for its notes.
class Outgoing {
 public:
  Outgoing(Writer& writer, const Layout& layout, std::string_view meta, Caller& caller);
  Outgoing(const Outgoing&) = delete;
  ~Outgoing();

  std::optional<int64_t> timestamp_ns;  // By default, the time of publishing.
  bool is_monotonic = true;             // It is a time on our monotonic clock.
  uint64_t skipped = 0;                 // See Record.

  int64_t published_ns() const { return record_.published_ns; }

 private:
  friend class Writer;

  Writer& writer_;
  const uint64_t size_;
  Record record_;
  Slot notes_;
};

class Writer : public Resident, public std::enable_shared_from_this<Writer> {
 public:
  // Bounds the pool when frames are queued faster than the GPU finishes them.
  static constexpr size_t kMaxUnfinished = 32;

  // How a frame's bytes got into its slot.
  enum class Filled { kInPlace, kByWrite, kFromDraft };
  // The cause, or none for a clean end.
  using Failure = std::optional<std::string>;

  // Slots. A loan ends in publish() or abandon_draft(), and then in release().

  // Empty when the time is up.
  Slot loan(const Layout& layout, Wait& wait) { return claim(layout, wait, {}); }
  // A second slot for the frame of an open draft, whose own is left to its views. It ends in
  // release(), after publish() or not.
  Slot loan_for_copy(const Layout& layout, Wait& wait, Slot draft) {
    return claim(layout, wait, draft);
  }
  // Readers see the frame once what is now queued on `work` is over. Returns its seq. If it does,
  // `then_release` stands for a call of release().
  uint64_t publish(Outgoing& frame, Slot slot, Filled filled, const GpuWork& work,
                   bool then_release = false);
  void abandon_draft();
  // A slot that a fork may still see is `never_again` written.
  void release(Slot slot, bool never_again = false);
  void release_after(const GpuWork& work, Slot slot, bool never_again = false);

  // Waiting.

  void wait_for_readers(uint32_t count, Wait& wait);
  // Until the GPU has finished every published frame, or the lane has ended.
  void wait_for_gpu(Wait& wait);
  // For an event loop: see Waiter. The time between them counts as waiting for readers.
  Waiter::Ticket arm();
  void disarm(Waiter::Ticket ticket);
  void wake() { waiter_.nudge(); }

  // State.

  bool is_open() const { return state_ == kOpen && !is_inherited(); }
  bool is_closed() const { return is_closed_; }
  bool is_inherited() const { return birth_.inherited(); }
  // Why it is not open, and why a loan timed out.
  Error ending() const;
  Error timed_out(int64_t timeout_ns);
  Status status();
  // For status(): why the writer has nothing to publish. Empty once it has again.
  void set_outage(std::string_view cause);
  // The seq of the last frame that readers can see.
  uint64_t committed();
  // Whether a draft or the GPU may still write into a slot.
  bool is_filling();

  // Ending.

  // At once. Frames that the GPU has yet to finish are lost.
  void close(const Failure& failure);
  // Takes no more frames, but tells the readers only as the process exits, by its status. If that
  // takes longer than `patience_ns` they get `if_late`.
  void close_until_exit(int64_t patience_ns, const Failure& if_late);
  // Tells them sooner. Does nothing unless the lane awaits the exit.
  void decide_ending(const Failure& failure);
  // After a clean close it goes on dealing retries, until its shares are done. Before the process
  // exits, this waits for that while they make progress.
  void outlast_shares();

  const std::string name;  // As the user gave it.
  const WriterOptions options;
  const uint64_t epoch;
  // For a lane of a server. It is called with the link lock, when a reader joins or the lane ends.
  std::function<void()> on_change;

  // The rest is for transports, and needs the link lock once the writer has started.

  // Its control block lies at `offset` in `fd`, and is zero.
  static std::shared_ptr<Writer> create(std::string name, const WriterOptions& options,
                                        uint64_t epoch, int fd, uint64_t offset);
  // With a control block of its own, which nobody else can write.
  static std::shared_ptr<Writer> create(std::string name, const WriterOptions& options,
                                        Descriptor& control);
  // In a region that another writer may take over. The lane fails once `*owner` is not our epoch.
  void depend_on(const uint64_t* owner);
  // From here on it lives until it is closed.
  void start(std::unique_ptr<WriterTransport> transport);

  struct NewReader {
    uint32_t id;
    Join join;
    int page_fd;
    uint64_t page_offset;
    Descriptor bell;  // None where the reader polls.
    // A faulty page shuts it for reading. With -1 the reader keeps its frames until it is removed.
    int socket_fd;
    // Where not null, the page counts only once this word has the value.
    const uint64_t* ready_word;
    uint64_t ready_value;
    bool is_listed;  // In statistics, and for wait_for_readers().
    // For a member of a share: see Member::Parts.
    int control_fd = -1;
    pid_t process = 0;
  };
  // Returns the seq before the reader's first frame.
  uint64_t add_reader(NewReader reader);
  void connect_reader(uint32_t id, int epoll_fd);
  void list_reader(uint32_t id);
  // While a FIFO reader lacks blocks, the writer waits.
  void note_missing_blocks(uint32_t id, bool are_missing);
  bool is_faulty(uint32_t id);
  void remove_reader(uint32_t id);
  // Acts on what the members of shares have stored.
  void attend_to_shares();
  // Every call throws `error` from now on.
  void fail(const Error& error);
  // Of a writer that connects: the frames that no collector has taken.
  uint64_t uncollected();
  // A descriptor that wakes this writer.
  Descriptor create_bell();
  // They stay as they are until the link lock is released.
  std::vector<const Block*> blocks();
  // Looks at the word that depend_on() named.
  bool is_replaced();

  SpinLock* lock_for_forks() override { return &lock_; }
  void abandon() override;

 private:
  friend class Outgoing;

  struct Reader {
    Reader(NewReader& reader, uint64_t start);

    Mapping page;
    ReaderWatch watch;
    Bell bell;
    uint32_t id;
    int socket_fd;
    bool is_listed, is_faulty = false, lacks_blocks = false;
    int64_t stalled_ns = 0;
    uint64_t serial = 0;  // Unlike `id`, it is never given again.
    Join join;
    Member* member = nullptr;
  };
  struct Frame {
    uint64_t seq;
    Slot slot, notes;
  };
  struct Unfinished {
    Record record;
    Frame frame;
    uint64_t size;
    bool is_finished;
  };
  enum class Claim { kGranted, kMustWait, kNoSlot, kTooManyDrafts, kEnded };
  class Stall;

  Writer(std::string name, const WriterOptions& options, uint64_t epoch, int fd, uint64_t offset);

  Slot claim(const Layout& layout, Wait& wait, Slot draft);
  Claim try_claim(uint64_t size, Slot draft, Slot& slot, uint64_t& times_freed);
  Slot claim_notes(uint64_t size, Caller& caller);
  uint64_t enqueue(Outgoing& frame, Slot slot, Filled filled, bool is_finished, bool then_release);
  void finish(uint64_t seq, bool succeeded);
  bool grow(const Layout* layout, uint64_t size, bool for_copy);
  void add_block(const BlockPlan& plan, BlockMemory memory);
  void drop_spent_blocks();
  void tidy();
  void stop_writing();
  void tell_readers(const Failure& failure);
  void let_go();
  void log_warnings();

  // These need `lock_`.
  bool check_open();
  bool has_room();
  bool refresh(Reader& reader);
  void reject(Reader& reader);
  void update_shares();
  bool shares_have_room();
  void commit(const Record& record, const Frame& frame, uint64_t size);
  void reclaim();
  void retire_marked(Reader& reader);
  void retire_forked(Reader& reader);
  void end(LaneState state, std::string_view cause);
  Reader* find_reader(uint32_t id);
  void blame(Reader* reader);
  void blame_greatest_holder();
  void charge_stall();

  SpinLock lock_;
  Birth birth_;
  std::atomic<LaneState> state_{kOpen};
  const uint64_t* owner_ = nullptr;
  Mapping control_;
  WriterSide side_;
  Pool pool_;
  std::vector<std::unique_ptr<Reader>> readers_;
  Shares shares_{pool_};
  uint64_t collected_ = 0;  // The last frame that any collector has taken.
  std::optional<Error> failure_;
  std::deque<Unfinished> unfinished_;
  std::deque<Frame> queued_;  // Committed, in order, and not yet passed by every cursor.
  std::vector<Frame> held_;   // Passed, but marked.
  std::vector<uint64_t> marks_;
  uint32_t drafts_ = 0;
  uint64_t frames_ = 0, bytes_ = 0, bytes_copied_ = 0, drafts_copied_ = 0;
  uint32_t stalls_ = 0;
  const int64_t opened_ns_ = now_ns();
  uint64_t readers_added_ = 0;
  int64_t stalled_ns_ = 0, charged_until_ns_ = 0;
  Reader* blamed_ = nullptr;
  Waiter waiter_{-1};

  std::mutex growing_;
  std::unique_ptr<WriterTransport> transport_;
  Timer tidying_;
  std::atomic<bool> is_closed_{false}, was_replaced_{false};
  bool is_abandoned_ = false;
  bool owes_ending_ = false;    // It is closed, and its readers have yet to be told.
  bool awaits_shares_ = false;  // Its other readers have been told.
  bool has_let_go_ = false;     // Its transport is closed, and no longer looks at blocks.
  decltype(WriterStatus::outage) outage_{};
  int64_t outage_began_ns_ = 0;
};

}  // namespace framelane
