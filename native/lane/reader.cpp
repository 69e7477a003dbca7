// A frame's way through a reader. reader_state.cpp has its writers, statistics and ending.
#include "lane/reader.h"

#include <mutex>

#include "cuda/fence.h"

namespace framelane {
namespace {

// So many lost races in a row mean a broken writer. Sleeping then keeps the timeout in force.
constexpr int kMaxRetries = 1000;

[[noreturn]] void refuse(const char* reason) { throw Error(ErrorKind::kProtocol, reason); }

}  // namespace

bool Reader::next(Frame& frame, Wait& wait) {
  if (birth_.inherited()) throw *ending();
  for (int retries = 0, collections = 0;;) {
    const uint64_t nudges = waiter_.nudges();
    frame.hold.release();
    const Step step = take(frame, wait.caller);
    if (step == Step::kMarked) {
      wait.succeeded();
      return true;
    }
    frame.hold.release();
    const Watched watched{this, std::move(frame.hold.connection), nudges, step != Step::kIdle};
    if (step == Step::kRetry && ++retries < kMaxRetries) continue;
    if (step == Step::kDrained) {
      finish(*watched.connection);
      continue;
    }
    if (step == Step::kAwaitsShare) {
      check_siblings(watched.connection, wait.timeout_ns != 0);
      continue;
    }
    // The reader stays open, so that it can still finish those frames.
    if (step == Step::kOnlyOwes) throw end_of_stream();
    if (step == Step::kOwesTooMany) {
      if (wait.caller.collect_garbage(collections++)) continue;
      throw Error(ErrorKind::kLimitExceeded, title(), " has ", max_owed(join.depth, join.max_held),
                  " unfinished frames. Call frame.done(), or raise max_held.");
    }
    if (step == Step::kHoldsTooMany) {
      if (wait.caller.collect_garbage(collections++)) continue;
      throw Error(ErrorKind::kLimitExceeded, "reader \"", options.name, "\" already holds ",
                  options.max_held, " frames of lane \"", lane,
                  "\". Keep frame.copy() instead of the frame, or raise max_held.");
    }
    const auto has_news = [&] { return watched.has_news(); };
    const auto around_sleep = [&](bool is_before) { set_all_naps(is_before); };
    if (!wait.until(waiter_, watched.nap(), has_news, around_sleep)) return false;
    retries = 0;
  }
}

Reader::Step Reader::take(Frame& frame, Caller& caller) try {
  uint32_t lacking = 0;
  if (const Step step = mark(frame, lacking); step != Step::kMarked) return step;
  Connection& connection = *frame.hold.connection;
  while (lacking != 0) {
    if (const LinkLock link; !connection.has_block(lacking)) {
      return connection.has_hung_up_ ? Step::kDrained : Step::kStalled;
    }
    run_slowly(caller, [&] { connection.map_block(lacking); });
    std::lock_guard lock(lock_);
    if (connection.is_detached_) return Step::kRetry;
    lacking = locate(frame);
  }
  if (!connection.is_revocable() && (!options.writable || options.edits_in_place()))
    return Step::kMarked;
  bool is_whole = false;
  const auto finish = [&] { is_whole = deliver(frame); };
  frame.size < (64 << 10) && !connection.is_on_gpu_ ? finish() : run_slowly(caller, finish);
  if (!is_whole) skip_spoiled(frame);
  return is_whole ? Step::kMarked : Step::kRetry;
} catch (const Error& error) {
  const auto& connection = frame.hold.connection;
  if (error.kind != ErrorKind::kProtocol || !connection) throw;
  // What a reader sees after losing its seat may be anything, and is nobody's fault.
  if (connection->is_revoked()) return Step::kRetry;
  const LinkLock link;
  reject(*connection, error);
  return Step::kRetry;
}

// For the frames that may need copying. False if it is spoiled.
bool Reader::deliver(Frame& frame) {
  Hold& hold = frame.hold;
  if (hold.connection->is_revocable()) {
    waiter_.nudge();  // Polling starts again at its fastest.
    if (!hold.connection->deliver(frame)) return false;
  }
  if (!options.writable || !hold.has_slot()) return true;
  const auto copy = copies_->make(*hold.region, hold.data, frame.size);
  hold.release();
  hold.region = copy;
  hold.data = copy->address;
  return true;
}

// Which connection is next, and kMarked if it has a frame. Needs the lock.
inline Reader::Choice Reader::choose() const {
  const size_t count = reads_all_ ? connections_.size() : !connections_.empty();
  for (size_t i = 0; i < count; ++i) {
    const size_t place = options.collect ? (next_turn_ + i) % count : i;
    const Connection& connection = *connections_[place];
    // The end is noted before the queue is checked, or a last frame could slip between the two.
    const bool has_ended = connection.has_ended();
    const bool is_closing =
        connection.lane_control_ && !connection.has_hung_up_ && connection.is_lane_closed();
    const bool owes = is_closing && connection.duties_ > 0;
    if (connection.has_frame()) return {Step::kMarked, place};
    if (owes && !options.reconnect) return {Step::kOnlyOwes, place};
    if (has_ended && !owes) return {Step::kDrained, place};
    if (is_closing && !owes && !connection.has_checked_siblings_)
      return {Step::kAwaitsShare, place};
    if (!owes && connection.duties_ >= max_owed(join.depth, join.max_held)) {
      return {Step::kOwesTooMany, place};
    }
  }
  return {Step::kIdle, 0};
}

bool Reader::has_work() {
  std::lock_guard lock(lock_);
  return choose().step != Step::kIdle;
}

// Does nothing for a reader of one connection, whose nap the Waiter sets. Its fence follows.
void Reader::set_all_naps(bool is_asleep) {
  if (!reads_all_ || birth_.inherited()) return;
  std::lock_guard lock(lock_);
  sleepers_ += is_asleep ? 1 : -1;
  const uint64_t nap = sleepers_ > 0 ? ++naps_ : 0;
  for (const auto& connection : connections_) store_relaxed(*connection->side_.nap(), nap);
}

// With kMarked, `lacking` is a block that must be mapped before locate() is tried again, or 0.
Reader::Step Reader::mark(Frame& frame, uint32_t& lacking) {
  Hold& hold = frame.hold;
  hold.connection = nullptr;
  std::lock_guard lock(lock_);
  if (ending_) throw *ending_;
  if (connections_.empty()) return Step::kIdle;
  const auto [step, index] = choose();
  Connection& connection = *(hold.connection = connections_[index]);
  if (step == Step::kOnlyOwes) connection.has_seen_end_ = true;
  if (step != Step::kMarked) return step;
  ReaderSide& side = connection.side_;
  next_turn_ = index + 1;
  if (taken_ - released_.load(std::memory_order_acquire) >= side.max_held()) {
    return Step::kHoldsTooMany;
  }
  if (connection.is_on_gpu_ && gpu_frame_faulted) {
    throw Error(ErrorKind::kDevice, "a kernel has faulted. ", kInPlaceWriteAdvice, " ",
                kRestartAdvice);
  }
  const uint32_t mark = side.free_mark();
  if (mark == ReaderSide::kNoMark) return Step::kStalled;  // The GPU still reads them all.
  frame.cursor = side.cursor();
  if (!side.mark_next(mark, connection.layout_id_, frame.record)) {
    if (side.lane_is_capped()) connection.wake_writer();
    return Step::kRetry;
  }
  ++taken_;
  if (connection.is_on_gpu_) ++gpu_frames_in_use;
  hold.mark_ = mark;
  hold.forks_begun_ = forks_begun.load(std::memory_order_relaxed);
  const Record& record = frame.record;
  const bool is_known = record.layout_id != 0 && record.layout_id == connection.layout_id_;
  // It is noted now, since another thread may change the connection's while a block is mapped.
  const bool is_news = is_known && connection.layout_->id != frame.known_layout_id;
  frame.layout = is_news ? connection.layout_ : nullptr;
  frame.size = is_known ? connection.layout_->size : Frame::kUnknownSize;
  lacking = locate(frame);
  return Step::kMarked;
}

// Checks the record against its blocks. Returns one that is not mapped yet, or 0.
uint32_t Reader::locate(Frame& frame) {
  Connection& connection = *frame.hold.connection;
  const Record& record = frame.record;
  const auto find = [&](uint32_t id) {
    const auto found = connection.blocks_.find(id);
    return found == connection.blocks_.end() ? nullptr : &found->second;
  };
  const auto within = [](const Connection::MappedBlock& block, uint64_t offset, uint64_t size,
                         bool on_gpu) {
    if (!!block.region->gpu != on_gpu || offset > block.size || size > block.size - offset) {
      refuse("a frame lies outside its block");
    }
    return block.data + offset;
  };
  if (frame.size == Frame::kUnknownSize || record.meta_size != 0) {
    const uint64_t size = uint64_t{record.layout_size} + record.meta_size;
    if (record.layout_size > kMaxNoteSize || record.meta_size > kMaxNoteSize) {
      refuse("a frame's notes are over the limit");
    }
    if (record.notes_block != 0) {
      const auto* block = find(record.notes_block);
      if (!block) return record.notes_block;
      const uint8_t* notes = within(*block, record.notes_offset, size, false);
      frame.large_notes.assign(reinterpret_cast<const char*>(notes), size);
    } else if (size > kInlineNotes) {
      refuse("a frame's notes overflow its record");
    }
  }
  if (frame.size == Frame::kUnknownSize) {
    // Writers that send alike share one, so that taking turns costs the binding nothing.
    const std::string_view encoded(frame.notes(), record.layout_size);
    if (!last_layout_ || last_layout_->encoded != encoded) last_layout_ = Layout::parse(encoded);
    frame.layout = connection.layout_ = last_layout_;
    frame.size = frame.layout->size;
    // A checksum covers the notes, so with one they are always copied.
    connection.layout_id_ = connection.has_checksums_ ? 0 : record.layout_id;
  }
  if (record.block == 0) refuse("a frame lies in no block");
  if (record.offset % kSlotAlignment != 0) refuse("a frame is misaligned");
  const auto* block = find(record.block);
  if (!block) return record.block;
  frame.hold.data = within(*block, record.offset, frame.size, connection.is_on_gpu_);
  __builtin_prefetch(frame.hold.data);  // It comes from another core while the binding works.
  frame.hold.region = block->region;
  const uint64_t skipped = connection.side_.received() ? record.skipped - connection.skipped_ : 0;
  frame.seq = record.seq + record.skipped;
  frame.dropped = record.seq - frame.cursor - 1 + skipped + connection.missed_;
  frame.attempt = std::clamp(record.flags >> kAttemptShift, 1u, kMaxAttempts);
  if (connection.lane_control_) frame.dropped = 0;  // The frames between went to other members.
  frame.timestamp_ns = record.timestamp_ns;
  frame.published_ns = record.published_ns;
  return 0;
}

// A look at the clock matters only to a reader that takes a frame every few microseconds. That one
// times a frame, and lets it stand for the next few that were published right after it.
inline void Connection::time_frame(uint64_t published_ns) {
  constexpr uint64_t kMostUntimed = 15, kFastNs = 5'000, kRightAfterNs = 200'000;
  if (untimed_ < std::min(fast_frames_, kMostUntimed) &&
      published_ns - timed_ns_ <= kRightAfterNs) {
    ++untimed_;
  } else {
    const uint64_t now = now_ns(), frames = std::exchange(untimed_, 0) + 1;
    const bool is_fast = now - std::exchange(timed_at_ns_, now) < frames * kFastNs;
    fast_frames_ = is_fast ? fast_frames_ + frames : 0;
    timed_ns_ = published_ns;
    side_.note_latency(std::max<int64_t>(now - published_ns, 1));
  }
  side_.count_latency();
}

bool Reader::accept(Frame& frame) {
  Connection& connection = *frame.hold.connection;
  ReaderSide& side = connection.side_;
  const Record& record = frame.record;
  {
    if (birth_.inherited()) return false;
    std::lock_guard lock(lock_);
    if (connection.is_detached_ || side.cursor() != frame.cursor || connection.is_revoked()) {
      return false;
    }
    connection.time_frame(frame.published_ns);
    if (connection.lane_control_) {
      frame.duty = std::make_unique<Duty>(frame.hold.connection, record.seq);
      ++connection.duties_;
      connection.taken_by_ = thread_id();
      connection.has_seen_end_ = false;
    } else if (side.received() != 0) {
      connection.skipped_since_ += record.skipped - connection.skipped_;
    }
    connection.skipped_ = record.skipped;
    connection.missed_ = 0;
    side.advance(record.seq);
  }
  if (side.is_fifo()) connection.tell_writer(false);
  return true;
}

// Follows a store that may give the writer room.
void Connection::tell_writer(bool must_report) {
  wake_writer();
  if (!lane_control_ || !(must_report || load_relaxed(control_.as<Control>()->nap))) return;
  const LinkLock link;
  report_progress();
}

void Duty::settle(bool is_done) noexcept {
  Reader& reader = *connection_->reader_;
  const uint64_t seq = seq_.exchange(0);
  if (seq == 0 || reader.birth_.inherited()) return;
  bool was_at_limit;
  {
    std::lock_guard lock(reader.lock_);
    if (connection_->is_detached_) return;
    connection_->page_.as<MemberPage>()->log(seq, is_done ? Outcome::kDone : Outcome::kGivenBack);
    was_at_limit = connection_->duties_-- >= max_owed(reader.join.depth, reader.join.max_held);
  }
  connection_->tell_writer(!is_done);
  if (was_at_limit || connection_->is_lane_closed()) reader.wake();
}

void Reader::skip_spoiled(Frame& frame) {
  Connection& connection = *frame.hold.connection;
  {
    std::lock_guard lock(lock_);
    if (connection.side_.cursor() != frame.cursor || connection.is_revoked()) return;
    connection.missed_ += frame.record.seq - frame.cursor;
    connection.side_.skip(frame.record.seq);
  }
  log_warning(concat("lane \"", lane, "\" dropped frame ", frame.seq,
                     ": a writer that had been replaced woke up and wrote over it"));
}

void Hold::give_back(const GpuWork& work) {
  Reader& reader = *connection->reader_;
  const uint32_t mark = std::exchange(mark_, ReaderSide::kNoMark);
  if (reader.birth_.inherited()) return;
  if (is_forked() && !connection->is_revocable()) {
    std::lock_guard lock(reader.lock_);
    connection->side_.leave_to_fork(mark);
  }
  const auto unmark = [mark](Connection& connection, bool succeeded) {
    if (connection.is_on_gpu_ && succeeded) --gpu_frames_in_use;
    if (connection.is_on_gpu_ && !succeeded) gpu_frame_faulted = true;
    if (connection.is_revoked()) return;
    connection.side_.unmark(mark);
    if (connection.side_.lane_is_capped())
      connection.wake_writer();  // Only then can it be waiting.
  };
  if (work.empty()) {
    unmark(*connection, true);
  } else if (GpuFence fence(work); !fence.pending()) {
    unmark(*connection, true);
  } else {
    std::move(fence).then([unmark, connection = connection, region = region](bool succeeded) {
      unmark(*connection, succeeded);
      connection->reader_->wake();
    });
  }
  reader.released_.fetch_add(1, std::memory_order_release);
}

void Hold::keep_region_for(const GpuWork& work) {
  if (GpuFence fence(work); fence.pending()) std::move(fence).then([region = region](bool) {});
}

bool Reader::is_ready(Watched* watched) {
  if (birth_.inherited()) return true;
  for (;;) {
    Watched seen{this, nullptr, waiter_.nudges()};
    Record record;
    bool has_frame = false, has_ended = false, awaits_share = false;
    {
      std::lock_guard lock(lock_);
      if (ending_) return true;
      if (!connections_.empty()) {
        const auto [step, index] = choose();
        Connection* const first = connections_[index].get();
        has_ended = step == Step::kDrained;
        has_frame = step == Step::kMarked;
        awaits_share = step == Step::kAwaitsShare;
        if (step == Step::kOnlyOwes || step == Step::kOwesTooMany) return true;
        if (step == Step::kIdle && !watched) return false;
        seen.is_stalled = has_frame && first->side_.free_mark() == ReaderSide::kNoMark &&
                          taken_ - released_ < first->side_.max_held();
        if (has_frame && !seen.is_stalled) {
          first->side_.peek(record);
          const auto is_mapped = [&](uint32_t id) { return id == 0 || first->blocks_.count(id); };
          if (is_mapped(record.block) && is_mapped(record.notes_block)) return true;
        }
        seen.connection = connections_[index];
      }
    }
    if (awaits_share) {
      check_siblings(seen.connection, false);
      continue;
    }
    if (has_frame && !seen.is_stalled) {
      const LinkLock link;
      const auto is_there = [&](uint32_t id) { return id == 0 || seen.connection->has_block(id); };
      if (is_there(record.block) && is_there(record.notes_block)) return true;
      seen.is_stalled = !seen.connection->has_hung_up_;
    }
    if (seen.is_stalled || (!has_frame && !has_ended)) {
      if (watched) *watched = std::move(seen);
      return false;
    }
    finish(*seen.connection);
  }
}

Reader::Watched Reader::arm() {
  Watched watched{this, nullptr};
  if (birth_.inherited()) return watched.arm(), watched;
  for (;;) {
    const uint64_t nudges = waiter_.nudges();
    {
      std::lock_guard lock(lock_);
      watched.connection = connections_.empty() ? nullptr : connections_.front();
    }
    watched.arm();
    if (waiter_.nudges() == nudges) return watched;
    watched.disarm();  // The connection may have changed, and the nap would be in the wrong page.
  }
}

}  // namespace framelane
