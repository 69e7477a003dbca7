// A frame's way through a writer. writer_state.cpp and writer_ending.cpp have the rest.
#include "lane/writer.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "cuda/fence.h"
#include "cuda/memory.h"

namespace framelane {

// Counts the time from the first begin() on as waiting.
class Writer::Stall {
 public:
  explicit Stall(Writer& writer) : writer_(writer) {}
  Stall(const Stall&) = delete;
  ~Stall() {
    if (!has_begun_ || writer_.is_inherited()) return;
    std::lock_guard lock(writer_.lock_);
    writer_.charge_stall();
    --writer_.stalls_;
  }

  void begin(bool for_a_slot) {
    std::lock_guard lock(writer_.lock_);
    if (for_a_slot) writer_.blame_greatest_holder();
    if (!std::exchange(has_begun_, true) && writer_.stalls_++ == 0) {
      writer_.charged_until_ns_ = now_ns();
    }
  }

 private:
  Writer& writer_;
  bool has_begun_ = false;
};

Slot Writer::claim(const Layout& layout, Wait& wait, Slot draft) {
  Stall stall(*this);
  for (int collections = 0;;) {
    const uint64_t nudges = waiter_.nudges();
    Slot slot;
    uint64_t times_freed = 0;
    const Claim outcome = try_claim(layout.size, draft, slot, times_freed);
    if (outcome == Claim::kGranted) {
      wait.succeeded();
      return slot;
    }
    if (outcome == Claim::kEnded) throw ending();
    if (outcome == Claim::kTooManyDrafts) {
      if (wait.caller.collect_garbage(collections++)) continue;
      throw Error(ErrorKind::kLimitExceeded, "lane \"", name, "\" has ", kMaxDrafts,
                  " open drafts. Publish or discard some.");
    }
    const bool for_a_slot = outcome == Claim::kNoSlot;
    bool has_grown = false;
    if (for_a_slot) run_slowly(wait.caller, [&] { has_grown = grow(&layout, 0, bool(draft)); });
    if (has_grown) continue;
    stall.begin(for_a_slot);
    const auto has_news = [&] {
      if (waiter_.nudges() != nudges) return true;
      std::lock_guard lock(lock_);
      if (!check_open()) return true;
      return for_a_slot ? (reclaim(), pool_.times_freed() != times_freed) : has_room();
    };
    if (!wait.until(waiter_, side_.nap(), has_news)) return {};
  }
}

Writer::Claim Writer::try_claim(uint64_t size, Slot draft, Slot& slot, uint64_t& times_freed) {
  if (is_inherited()) return Claim::kEnded;
  std::lock_guard lock(lock_);
  if (!check_open()) return Claim::kEnded;
  if (draft) {
    draft.block->is_left[draft.index] = true;
  } else if (drafts_ >= kMaxDrafts) {
    return Claim::kTooManyDrafts;
  } else if (!has_room()) {
    return Claim::kMustWait;
  }
  if (!(slot = pool_.take(size, false, frames_))) {
    reclaim();
    times_freed = pool_.times_freed();
    if (!(slot = pool_.take(size, false, frames_))) return Claim::kNoSlot;
  }
  if (!draft) ++drafts_;
  return Claim::kGranted;
}

bool Writer::has_room() {
  if (!unfinished_.empty() && unfinished_.size() >= kMaxUnfinished) {
    blame(nullptr);
    return false;
  }
  for (const auto& reader : readers_) {
    // The known cursor is enough until it says "full", which spares a cache miss a frame.
    if (reader->member) continue;
    const auto is_full = [&] { return reader->watch.is_full(frames_); };
    if (reader->lacks_blocks || (is_full() && refresh(*reader) && is_full())) {
      blame(reader.get());
      return false;
    }
  }
  if (options.sender_name) return !readers_.empty() && !readers_.front()->is_faulty;
  return shares_.empty() || shares_have_room();
}

bool Writer::shares_have_room() {
  if (!shares_.find_full(unfinished_.size())) return true;
  update_shares();
  const Member* const busiest = shares_.find_full(unfinished_.size());
  for (const auto& reader : readers_) {
    if (busiest && reader->member == busiest) blame(reader.get());
  }
  return !busiest;
}

void Writer::update_shares() {
  do {
    for (const auto& reader : readers_) {
      if (reader->member && refresh(*reader) && !shares_.take_outcomes(*reader->member)) {
        reject(*reader);
      }
    }
  } while (shares_.deal());
}

// A writer that was paused may find that another has taken its region, and must then leave it
// alone.
bool Writer::check_open() {
  if (owner_ && state_ == kOpen && load_acquire(*owner_) != epoch) {
    was_replaced_ = true;
    state_ = kFailed;
  }
  return state_ == kOpen;
}

Outgoing::Outgoing(Writer& writer, const Layout& layout, std::string_view meta, Caller& caller)
    : writer_(writer), size_(layout.size) {
  if (!writer.is_open()) throw writer.ending();
  if (meta.size() > kMaxNoteSize) {
    throw Error(ErrorKind::kLimitExceeded, "meta takes ", meta.size(), " bytes, and the limit is ",
                kMaxNoteSize, ". Send large data as an array.");
  }
  record_.layout_id = static_cast<uint32_t>(layout.id);
  record_.layout_size = static_cast<uint32_t>(layout.encoded.size());
  record_.meta_size = static_cast<uint32_t>(meta.size());
  const size_t size = record_.layout_size + record_.meta_size;
  uint8_t* notes = record_.notes;
  if (size > kInlineNotes) {
    notes_ = writer.claim_notes(size, caller);
    notes = notes_.data();
  } else if (size % 8 != 0) {
    std::memset(notes + size / 8 * 8, 0, 8);  // Whole words are shared, and the stack must not be.
  }
  std::memcpy(notes, layout.encoded.data(), record_.layout_size);
  if (!meta.empty()) std::memcpy(notes + record_.layout_size, meta.data(), meta.size());
}

Outgoing::~Outgoing() {
  if (notes_) writer_.release(notes_);
}

Slot Writer::claim_notes(uint64_t size, Caller& caller) {
  for (;;) {
    {
      std::lock_guard lock(lock_);
      if (!check_open()) throw ending();
      reclaim();
      if (const Slot slot = pool_.take(size, true, frames_)) return slot;
    }
    run_slowly(caller, [&] { grow(nullptr, size, false); });
  }
}

uint64_t Writer::publish(Outgoing& frame, Slot slot, Filled filled, const GpuWork& work,
                         bool then_release) {
  Record& record = frame.record_;
  record.published_ns = now_ns();
  record.timestamp_ns = frame.timestamp_ns.value_or(record.published_ns);
  record.flags = frame.is_monotonic ? kMonotonicTimestamp : 0;
  record.skipped = frame.skipped;
  record.block = slot.block->id;
  record.offset = static_cast<uint32_t>(slot.offset());
  record.notes_block = frame.notes_ ? frame.notes_.block->id : 0;
  record.notes_offset = frame.notes_ ? static_cast<uint32_t>(frame.notes_.offset()) : 0;
  uint64_t seq;
  if (work.empty()) {
    seq = enqueue(frame, slot, filled, true, then_release);
  } else {
    GpuFence fence(work);
    seq = enqueue(frame, slot, filled, !fence.pending(), then_release);
    if (fence.pending()) {  // Even if the lane has ended, since its memory is freed behind fences.
      std::move(fence).then([self = shared_from_this(), seq](bool ok) { self->finish(seq, ok); });
    }
  }
  if (seq == 0) throw ending();
  return seq + frame.skipped;
}

// Returns 0 when the lane has ended. An unfinished frame, and all after it, stay hidden.
uint64_t Writer::enqueue(Outgoing& outgoing, Slot slot, Filled filled, bool is_finished,
                         bool then_release) {
  if (is_inherited()) return 0;
  std::lock_guard lock(lock_);
  if (!check_open()) return 0;
  --drafts_;
  const uint64_t size = outgoing.size_;
  bytes_ += size;
  if (filled != Filled::kInPlace) bytes_copied_ += size;
  if (filled == Filled::kFromDraft) ++drafts_copied_;
  if (!then_release) pool_.retain(slot);
  const Frame frame{outgoing.record_.seq = ++frames_, slot, std::exchange(outgoing.notes_, {})};
  if (!is_finished || !unfinished_.empty()) {
    unfinished_.push_back({outgoing.record_, frame, size, is_finished});
  } else {
    commit(outgoing.record_, frame, size);
    // Here it overlaps the readers' work. In the next claim it would delay the next frame.
    if (slot.block->free.empty()) reclaim();
  }
  if (stalls_ > 0) waiter_.nudge();  // Another thread may want the slot of the frame before.
  return frame.seq;
}

void Writer::finish(uint64_t seq, bool succeeded) {
  Blocks spent;
  if (seq != 0) {
    std::lock_guard lock(lock_);
    if (!succeeded && check_open()) end(kFailed, "the GPU work behind a frame faulted");
    unfinished_[seq - unfinished_.front().frame.seq].is_finished = true;
    for (; !unfinished_.empty() && unfinished_.front().is_finished; unfinished_.pop_front()) {
      const auto& [record, frame, size, is_finished] = unfinished_.front();
      if (check_open()) {
        commit(record, frame, size);
      } else {
        pool_.release(frame.slot);
        pool_.release(frame.notes);
      }
    }
    if (has_let_go_) spent = pool_.sweep();
  }
  waiter_.nudge();
}

void Writer::commit(const Record& record, const Frame& frame, uint64_t size) {
  if (transport_->watches_commits.load(std::memory_order_relaxed)) {
    transport_->before_commit(record, frame.slot, frame.notes, size);
  }
  side_.commit(record);
  for (const auto& reader : readers_) {
    if (!reader->member && reader->watch.needs_waking()) reader->bell.ring();
  }
  queued_.push_back(frame);
  if (shares_.empty()) return;
  shares_.offer(record, frame.slot, frame.notes);
  update_shares();
}

void Writer::abandon_draft() {
  if (is_inherited()) return;
  std::lock_guard lock(lock_);
  --drafts_;
}

void Writer::release(Slot slot, bool never_again) {
  if (is_inherited() && !is_abandoned_) return;  // A thread of the parent may hold the lock.
  Blocks spent;
  {
    std::lock_guard lock(lock_);
    const uint64_t before = pool_.times_freed();
    slot.block->is_retired |= never_again;
    pool_.release(slot);
    if (pool_.times_freed() == before) return;
    if (has_let_go_) spent = pool_.sweep();
  }
  waiter_.nudge();
}

void Writer::release_after(const GpuWork& work, Slot slot, bool never_again) {
  GpuFence fence(work);
  if (!fence.pending()) return release(slot, never_again);
  std::move(fence).then(
      [self = shared_from_this(), slot, never_again](bool) { self->release(slot, never_again); });
}

// Frees the slots of the frames that no reader protects any more.
void Writer::reclaim() {
  if (!check_open()) return;
  const uint64_t head = side_.raise_horizon();
  uint64_t below = head;
  if (!shares_.empty()) update_shares();
  marks_.clear();
  for (const auto& reader : readers_) {
    if (reader->member && !reader->is_faulty) shares_.reclaim(*reader->member);
    if (reader->member || !refresh(*reader)) continue;
    below = std::min(below, reader->watch.oldest_wanted(head));
    reader->watch.for_each_mark([&](uint64_t seq) { marks_.push_back(seq); });
    retire_forked(*reader);
  }
  if (options.sender_name) below = std::min(below, collected_ + 1);  // For the next collector.
  if (marks_.size() > 1) std::sort(marks_.begin(), marks_.end());
  const auto free_unless_marked = [&](const Frame& frame) {
    if (std::binary_search(marks_.begin(), marks_.end(), frame.seq)) return false;
    pool_.release(frame.slot);
    pool_.release(frame.notes);
    return true;
  };
  held_.erase(std::remove_if(held_.begin(), held_.end(), free_unless_marked), held_.end());
  for (; !queued_.empty() && queued_.front().seq < below; queued_.pop_front()) {
    if (!free_unless_marked(queued_.front())) held_.push_back(queued_.front());
  }
}

// False for a reader that no longer counts.
bool Writer::refresh(Reader& reader) {
  const uint64_t head = reader.member ? reader.member->head() : side_.head();
  if (!reader.is_faulty && !reader.watch.refresh(head)) reject(reader);
  if (options.sender_name) collected_ = reader.watch.cursor();
  return !reader.is_faulty || reader.socket_fd < 0;
}

void Writer::reject(Reader& reader) {
  reader.is_faulty = true;
  retire_marked(reader);
  if (reader.socket_fd >= 0) shutdown(reader.socket_fd, SHUT_RD);
}

// A reader that has left may still have views, or GPU work that reads them. Its slots are never
// written again: the pool replaces them, and the kernel frees them with their last mapping.
void Writer::retire_marked(Reader& reader) {
  if (reader.member) return;  // Its marks have numbers of their own, which Shares knows.
  reader.watch.for_each_mark([&](uint64_t seq) {
    const auto retire_if_marked = [&](const Frame& frame) {
      if (frame.seq != seq) return;
      frame.slot.block->is_retired = true;
      if (frame.notes) frame.notes.block->is_retired = true;
    };
    std::for_each(queued_.begin(), queued_.end(), retire_if_marked);
    std::for_each(held_.begin(), held_.end(), retire_if_marked);
  });
  retire_forked(reader);
}

// Nobody learns when the views of a reader's fork die, so their slots are replaced as well.
void Writer::retire_forked(Reader& reader) {
  const uint64_t newest = reader.watch.take_forked_seq();
  if (newest == 0) return;
  const auto retire_if_older = [&](const Frame& frame) {
    frame.slot.block->is_retired |= frame.seq <= newest;
  };
  std::for_each(queued_.begin(), queued_.end(), retire_if_older);
  std::for_each(held_.begin(), held_.end(), retire_if_older);
}

// Provides a slot for `layout`, or without one for notes of `size`. False when there is no room for
// one until another is freed.
bool Writer::grow(const Layout* layout, uint64_t size, bool for_copy) {
  const std::lock_guard one_at_a_time(growing_);
  const bool for_notes = !layout;
  if (layout) transport_->check_size(size = layout->size);
  std::optional<BlockPlan> plan;
  uint32_t busy = 0, left = 0;
  {
    std::lock_guard lock(lock_);
    if (!check_open() || pool_.has_free_slot(size, for_notes)) return true;
    plan = layout ? pool_.plan(*layout, for_copy, frames_) : pool_.plan_for_notes(size, frames_);
    if (!plan && shares_.shed()) return true;
    for (const auto& block : pool_.blocks()) {
      busy += block->for_notes ? 0 : block->busy();
      left += block->left();
    }
  }
  drop_spent_blocks();
  if (!plan) return false;
  std::optional<BlockMemory> memory;
  try {
    memory = transport_->allocate(plan->size(), for_notes);
  } catch (const Error& error) {
    if (error.kind != ErrorKind::kLimitExceeded) throw;
  }
  if (!memory) {
    {
      std::lock_guard lock(lock_);
      pool_.retire_idle();
    }
    drop_spent_blocks();
    plan = BlockPlan{for_notes, size, 1, plan->charge != 0 ? layout->nbytes : 0};
    memory = transport_->allocate(plan->size(), for_notes);
  }
  // The newest frame keeps its place until the next is published, so waiting for it cannot help.
  if (!memory && !for_notes && busy - left > 1) return false;
  if (!memory) throw transport_->explain_full(size, for_notes, left);
  add_block(*plan, std::move(*memory));
  return true;
}

// Readers are sent a block before any frame can lie in it.
void Writer::add_block(const BlockPlan& plan, BlockMemory memory) {
  const LinkLock link;
  std::unique_lock lock(lock_);
  if (!check_open()) return;
  Block& block = pool_.add(plan, std::move(memory), frames_);
  lock.unlock();
  transport_->blocks_changed();
  lock.lock();
  block.is_offered = true;
}

void Writer::drop_spent_blocks() {
  Blocks spent;  // Unmapping takes long, so it comes after both locks.
  const LinkLock link;
  std::unique_lock lock(lock_);
  if (!check_open()) return;
  spent = pool_.sweep();
  lock.unlock();
  if (!spent.empty()) transport_->blocks_changed();
}

void Writer::tidy() {
  tidying_.start(kSecond, [this] { tidy(); });
  {
    std::lock_guard lock(lock_);
    reclaim();
    shares_.tidy(now_ns());
    pool_.tidy(frames_);
  }
  log_warnings();
  drop_spent_blocks();
}

std::optional<BlockMemory> WriterTransport::allocate(uint64_t size, bool for_notes) {
  BlockMemory memory;
  if (const Gpu* gpu = for_notes ? nullptr : writer_.options.gpu) {
    memory.region = GpuRegion::create(*gpu, size, memory.file);
  } else {
    memory.file = create_memory_file(size, "frames");
    memory.region = std::make_shared<HostRegion>(memory.file.get(), size, 0, true,
                                                 for_notes ? Edits::kNone : Edits::kPrivate, true);
    // A reader that is the only one may edit its frames in place.
    const WriterOptions& options = writer_.options;
    if (!options.sender_name && !options.gives_frames_away) forbid_new_writers(memory.file.get());
  }
  memory.id = ++last_block_id_;
  return memory;
}

Error WriterTransport::explain_full(uint64_t size, bool, uint32_t) const {
  return system_error(ENOMEM, "allocate", size);
}

}  // namespace framelane
