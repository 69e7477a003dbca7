#include "writer_core.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace framelane {
namespace {

// Without glibc's on_exit the status is not known, and counts as 0.
void call_at_exit(void (*function)(int status, void* argument), void* argument) {
#ifdef __GLIBC__
  on_exit(function, argument);
#else
  function(0, argument);
#endif
}

void retire(Slot slot) {
  if (slot) slot.block->retired = true;
}

}  // namespace

std::shared_ptr<WriterCore> WriterCore::create(int control_fd, uint64_t epoch, bool capped) {
  return {new WriterCore(control_fd, 0, epoch, capped), destroy};
}

std::shared_ptr<WriterCore> WriterCore::create_in_bar(int bar_fd, uint64_t epoch) {
  std::shared_ptr<WriterCore> core{new WriterCore(bar_fd, kBarControlOffset, epoch, false),
                                   destroy};
  core->bar_.emplace(bar_fd, sizeof(Bar), kBarOffset, true);
  core->waiter_.poll_with_back_off(&core->control_.as<Control>()->head);
  return core;
}

// A fork may have caught another thread halfway through a change, so the child frees nothing.
void WriterCore::destroy(WriterCore* core) {
  if (!core->inherited()) delete core;
}

WriterCore::WriterCore(int control_fd, uint64_t offset, uint64_t epoch, bool capped)
    : control_(control_fd, sizeof(Control), offset, true, true),
      epoch_(epoch),
      side_(control_.as<Control>(), epoch, capped) {}

WriterCore::Reader::Reader(uint32_t id, int page_fd, uint64_t page_offset, int socket_fd,
                           uint32_t depth, uint32_t max_held, uint64_t start)
    : id(id),
      socket_fd(socket_fd),
      page(page_fd, sizeof(ReaderPage), page_offset, false),
      watch(page.as<ReaderPage>(), std::min(depth, kMaxDepth), std::min(max_held, kMaxHeld),
            start) {}

// A writer that was paused may find that another has taken its BAR, and must then leave it alone.
bool WriterCore::owns_control() const {
  return !bar_ || load_acquire(bar_->as<Bar>()->header.owner) == epoch_;
}

bool WriterCore::is_open() {
  if (state_ == kOpen && !owns_control()) {
    was_replaced_ = true;
    state_ = kFailed;
  }
  return state_ == kOpen;
}

WriterCore::Claim WriterCore::claim(uint64_t size, Slot& slot) {
  if (inherited()) return Claim::kEnded;
  std::lock_guard lock(mutex_);
  if (!is_open()) return Claim::kEnded;
  if (drafts_ >= kMaxDrafts) return Claim::kTooManyDrafts;
  if (!has_room()) return Claim::kMustWait;
  slot = take_slot(size);
  if (!slot) return Claim::kNoSlot;
  ++drafts_;
  return Claim::kGranted;
}

WriterCore::Claim WriterCore::claim_for_copy(uint64_t size, Slot draft, Slot& slot) {
  if (inherited()) return Claim::kEnded;
  std::lock_guard lock(mutex_);
  if (!is_open()) return Claim::kEnded;
  draft.block->is_left[draft.index] = true;
  slot = take_slot(size);
  return slot ? Claim::kGranted : Claim::kNoSlot;
}

Slot WriterCore::take_slot(uint64_t size) {
  if (const Slot slot = slots_.take(size, false, totals_.frames)) return slot;
  reclaim();
  return slots_.take(size, false, totals_.frames);
}

Slot WriterCore::claim_notes(uint64_t size) {
  std::lock_guard lock(mutex_);
  if (!is_open()) return {};
  reclaim();
  return slots_.take(size, true, totals_.frames);
}

uint64_t WriterCore::publish(Record& record, Slot slot, Slot notes, uint64_t size, Filled filled,
                             bool unfinished) {
  std::lock_guard lock(mutex_);
  if (!is_open()) return 0;
  --drafts_;
  record.seq = ++totals_.frames;
  record.block = slot.block->id;
  record.offset = static_cast<uint32_t>(slot.offset());
  record.notes_block = notes ? notes.block->id : 0;
  record.notes_offset = notes ? static_cast<uint32_t>(notes.offset()) : 0;
  totals_.bytes += size;
  if (filled != Filled::kInPlace) totals_.bytes_copied += size;
  if (filled == Filled::kFromDraft) ++totals_.drafts_copied;
  slots_.retain(slot);
  const Frame frame{record.seq, slot, notes};
  if (unfinished || !unfinished_.empty()) {
    unfinished_.push_back({record, frame, !unfinished});
  } else {
    commit(record, frame);
    // Here it overlaps the readers' work. In the next claim it would delay the next frame.
    if (slot.block->free.empty()) reclaim();
  }
  return record.seq;
}

void WriterCore::finish(uint64_t seq, bool succeeded) {
  {
    std::lock_guard lock(mutex_);
    if (!is_open()) return;
    if (succeeded) {
      unfinished_[seq - unfinished_.front().frame.seq].finished = true;
      for (; !unfinished_.empty() && unfinished_.front().finished; unfinished_.pop_front()) {
        commit(unfinished_.front().record, unfinished_.front().frame);
      }
    } else {
      end(kFailed, "the GPU work behind a frame faulted");
    }
  }
  waiter_.nudge();
}

void WriterCore::abandon_draft() {
  if (inherited()) return;
  std::lock_guard lock(mutex_);
  --drafts_;
}

void WriterCore::release(Slot slot, bool never_again) {
  if (inherited()) return;
  bool freed;
  {
    std::lock_guard lock(mutex_);
    const uint64_t before = slots_.times_freed();
    if (never_again) retire(slot);
    slots_.release(slot);
    freed = slots_.times_freed() != before;
  }
  if (freed) waiter_.nudge();
}

bool WriterCore::may_claim() {
  std::lock_guard lock(mutex_);
  return state_ != kOpen || has_room();
}

uint64_t WriterCore::times_freed() {
  std::lock_guard lock(mutex_);
  reclaim();
  return slots_.times_freed();
}

bool WriterCore::has_room() {
  if (unfinished_.size() >= kMaxUnfinished) {
    blame(nullptr);
    return false;
  }
  for (const auto& reader : readers_) {
    // The known cursor is enough until it says "full", which spares a cache miss a frame.
    if (reader->watch.is_full(totals_.frames) && refresh(*reader) &&
        reader->watch.is_full(totals_.frames)) {
      blame(reader.get());
      return false;
    }
  }
  return true;
}

// False for a reader that no longer counts.
bool WriterCore::refresh(Reader& reader) {
  if (!reader.faulty && !reader.watch.refresh(side_.head())) {
    reader.faulty = true;
    retire_marked(reader);
    if (reader.socket_fd >= 0) shutdown(reader.socket_fd, SHUT_RD);
  }
  return !reader.faulty || reader.socket_fd < 0;
}

void WriterCore::commit(const Record& record, const Frame& frame) {
  side_.commit(record);
  for (const auto& reader : readers_) {
    if (reader->watch.needs_waking()) reader->bell.ring();
  }
  queued_.push_back(frame);
}

void WriterCore::reclaim() {
  if (!is_open()) return;
  uint64_t below = side_.raise_horizon();
  marks_.clear();
  for (const auto& reader : readers_) {
    if (!refresh(*reader)) continue;
    if (reader->watch.is_fifo()) below = std::min(below, reader->watch.cursor() + 1);
    reader->watch.for_each_mark([&](uint64_t seq) { marks_.push_back(seq); });
    retire_forked(*reader);
  }
  std::sort(marks_.begin(), marks_.end());
  const auto free_unless_marked = [&](const Frame& frame) {
    if (std::binary_search(marks_.begin(), marks_.end(), frame.seq)) return false;
    slots_.release(frame.slot);
    slots_.release(frame.notes);
    return true;
  };
  held_.erase(std::remove_if(held_.begin(), held_.end(), free_unless_marked), held_.end());
  for (; !queued_.empty() && queued_.front().seq < below; queued_.pop_front()) {
    if (!free_unless_marked(queued_.front())) held_.push_back(queued_.front());
  }
}

// A reader that has left may still have views, or GPU work that reads them. Its slots are never
// written again: the pool replaces them, and the kernel frees them with their last mapping.
void WriterCore::retire_marked(Reader& reader) {
  reader.watch.for_each_mark([&](uint64_t seq) {
    const auto retire_if_marked = [&](const Frame& frame) {
      if (frame.seq != seq) return;
      retire(frame.slot);
      retire(frame.notes);
    };
    std::for_each(queued_.begin(), queued_.end(), retire_if_marked);
    std::for_each(held_.begin(), held_.end(), retire_if_marked);
  });
  retire_forked(reader);
}

// Nobody learns when the views of a reader's fork die, so their slots are replaced as well.
void WriterCore::retire_forked(Reader& reader) {
  const uint64_t newest = reader.watch.take_forked_seq();
  if (newest == 0) return;
  const auto retire_if_older = [&](const Frame& frame) {
    if (frame.seq <= newest) retire(frame.slot);
  };
  std::for_each(queued_.begin(), queued_.end(), retire_if_older);
  std::for_each(held_.begin(), held_.end(), retire_if_older);
}

void WriterCore::add_block(const BlockShape& shape) {
  std::lock_guard lock(mutex_);
  slots_.add(shape, totals_.frames);
}

void WriterCore::retire_block(uint32_t id) {
  std::lock_guard lock(mutex_);
  for (const auto& block : slots_.blocks()) {
    if (block->id == id) block->retired = true;
  }
}

std::vector<uint32_t> WriterCore::sweep_blocks() {
  std::lock_guard lock(mutex_);
  reclaim();
  return slots_.sweep();
}

std::vector<BlockReport> WriterCore::report_blocks() {
  std::lock_guard lock(mutex_);
  reclaim();
  std::vector<BlockReport> reports;
  for (const auto& block : slots_.blocks()) {
    reports.push_back({block->id, block->busy(), block->left(), block->retired,
                       totals_.frames - block->last_used});
  }
  return reports;
}

// A latest reader begins with the frame already published.
uint64_t WriterCore::start_for(uint32_t depth) const {
  return depth != 0 ? side_.head() : std::max<uint64_t>(side_.head(), 1) - 1;
}

uint64_t WriterCore::add_reader(uint32_t id, int page_fd, int epoll_fd, int socket_fd,
                                uint32_t depth, uint32_t max_held) {
  std::lock_guard lock(mutex_);
  const uint64_t start = start_for(depth);
  auto reader = std::make_unique<Reader>(id, page_fd, 0, socket_fd, depth, max_held, start);
  reader->bell.connect(epoll_fd);
  readers_.push_back(std::move(reader));
  return start;
}

uint64_t WriterCore::add_seated_reader(uint32_t seat, int bar_fd, uint32_t depth,
                                       uint32_t max_held) {
  std::lock_guard lock(mutex_);
  const uint64_t start = start_for(depth);
  readers_.push_back(
      std::make_unique<Reader>(seat, bar_fd, seat_offset(seat), -1, depth, max_held, start));
  readers_.back()->bell.close();
  return start;
}

void WriterCore::remove_reader(uint32_t id) {
  {
    std::lock_guard lock(mutex_);
    const auto found = std::find_if(readers_.begin(), readers_.end(),
                                    [&](const auto& reader) { return reader->id == id; });
    if (found == readers_.end()) return;
    if (blamed_ == found->get()) blame(nullptr);
    retire_marked(**found);
    readers_.erase(found);
  }
  waiter_.nudge();
}

std::vector<ReaderReport> WriterCore::report_readers() {
  std::lock_guard lock(mutex_);
  charge_wait();
  std::vector<ReaderReport> reports;
  for (const auto& reader : readers_) {
    const ReaderWatch& watch = reader->watch;
    ReaderReport report{};
    report.id = reader->id;
    refresh(*reader);
    report.faulty = reader->faulty;
    report.latency_ns = watch.latency_ns();
    report.stalled_ns = reader->stalled_ns;
    const uint64_t passed = watch.cursor() - watch.start();
    report.received = std::min(watch.received(), passed);
    report.dropped = watch.is_fifo() ? 0 : passed - report.received;
    report.unread = side_.head() - watch.cursor();
    watch.for_each_mark([&](uint64_t) { ++report.held; });
    if (report.unread > 0) {
      const Control& control = *control_.as<Control>();
      report.behind_ns = now_ns() - oldest_unread_ns(control, side_.head(), watch.cursor());
    }
    reports.push_back(report);
  }
  return reports;
}

Totals WriterCore::totals() {
  std::lock_guard lock(mutex_);
  charge_wait();
  totals_.open_drafts = drafts_;
  totals_.unfinished = unfinished_.size();
  return totals_;
}

void WriterCore::begin_wait() {
  if (inherited()) return;
  std::lock_guard lock(mutex_);
  if (waiters_++ == 0) charged_until_ns_ = now_ns();
}

void WriterCore::end_wait() {
  if (inherited()) return;
  std::lock_guard lock(mutex_);
  charge_wait();
  --waiters_;
}

void WriterCore::blame(Reader* reader) {
  if (reader == blamed_) return;
  charge_wait();
  blamed_ = reader;
}

void WriterCore::charge_wait() {
  if (waiters_ == 0) return;
  const int64_t now = now_ns(), waited = now - std::exchange(charged_until_ns_, now);
  totals_.waited_ns += waited;
  if (blamed_) blamed_->stalled_ns += waited;
}

void WriterCore::blame_greatest_holder() {
  std::lock_guard lock(mutex_);
  Reader* greatest = nullptr;
  uint64_t most = 0;
  for (const auto& reader : readers_) {
    uint64_t kept = reader->watch.is_fifo() ? side_.head() - reader->watch.cursor() : 0;
    reader->watch.for_each_mark([&](uint64_t) { ++kept; });
    if (kept > most) greatest = reader.get();
    most = std::max(most, kept);
  }
  blame(greatest);
}

void WriterCore::end(LaneState state, std::string_view cause) {
  state_ = state;
  unfinished_.clear();
  side_.end(state, cause);
  for (const auto& reader : readers_) reader->bell.ring();
  if (bar_) leave_bar(state);
}

void WriterCore::leave_bar(LaneState state) {
  Bar& bar = *bar_->as<Bar>();
  for (size_t i = 0; state == kClosed && i < readers_.size(); ++i) {
    Seat& seat = bar.seats[readers_[i]->id];
    store_relaxed(seat.last_seq, totals_.frames);
    store_release(seat.farewell, load_relaxed(seat.grant));
  }
  uint64_t owner = epoch_;
  __atomic_compare_exchange_n(&bar.header.owner, &owner, 0, false, __ATOMIC_SEQ_CST,
                              __ATOMIC_SEQ_CST);
}

void WriterCore::close(LaneState state, std::string_view cause) {
  std::unique_lock lock(mutex_, std::defer_lock);
  if (!inherited()) {
    lock.lock();
    if (is_open()) end(state, cause);
  }
  let_go();
  waiter_.close();
}

void WriterCore::close_until_exit() {
  {
    std::lock_guard lock(mutex_);
    awaits_exit_ = is_open();
    if (awaits_exit_) state_ = kClosed;
    // Left open for good, since a socket that hangs up first would tell of a death.
    for (const auto& reader : readers_) {
      if (awaits_exit_ && reader->socket_fd >= 0) fcntl(reader->socket_fd, F_DUPFD_CLOEXEC, 0);
      reader->socket_fd = -1;
    }
    waiter_.close();
  }
  const auto decide = [](int status, void* core) {
    const std::string cause =
        status == 0 ? "" : "its program exited with status " + std::to_string(status);
    (*static_cast<std::shared_ptr<WriterCore>*>(core))
        ->decide_ending(status == 0 ? kClosed : kFailed, cause);
  };
  call_at_exit(decide, new std::shared_ptr<WriterCore>(shared_from_this()));
}

void WriterCore::decide_ending(LaneState state, std::string_view cause) {
  if (inherited()) return;
  std::lock_guard lock(mutex_);
  if (!std::exchange(awaits_exit_, false)) return;
  if (owns_control()) end(state, cause);
  let_go();
}

void WriterCore::let_go() {
  blamed_ = nullptr;
  readers_.clear();
  control_.discard();
}

}  // namespace framelane
