// The writer's steps of the slot protocol. tests/protocol/slots.pml models them.
#pragma once

#include <cstring>
#include <string_view>
#include <utility>

#include "atomics.h"
#include "layout.h"

namespace framelane {

class WriterSide {
 public:
  WriterSide(Control* control, uint64_t epoch, bool capped) : control_(control) {
    control->magic = kMagic;
    control->version = kLayoutVersion;
    control->epoch = epoch;
    control->capped = capped;
  }

  uint64_t head() const { return head_; }
  uint64_t* nap() { return &control_->nap; }

  // Makes frame head() + 1 visible. Its bytes must be complete.
  void commit(const Record& record) {
    uint64_t* entry = control_->ring[record.seq % kRingSize];
    // Backwards, so that the line that readers poll is touched last, in one burst.
    for (size_t i = used_words(record) - 1; i > 0; --i) {
      uint64_t word;
      std::memcpy(&word, reinterpret_cast<const char*>(&record) + 8 * i, 8);
      store_relaxed(entry[i], word);
    }
    head_ = record.seq;
    store_release(entry[0], head_);
    store_release(control_->head, head_);
    full_fence();  // Before the readers' naps are read, and before the ring is written again.
  }

  // Starts a reclaim. A frame below the result may be reused unless a page that is read after this
  // call protects it. Pairs with the recheck in ReaderSide::mark_newest.
  uint64_t raise_horizon() {
    store_relaxed(control_->horizon, head_);
    full_fence();
    return head_;
  }

  void end(LaneState state, std::string_view cause) {
    uint64_t words[kCauseWords] = {};
    cause.copy(reinterpret_cast<char*>(words), sizeof(words));
    for (size_t i = 0; i < kCauseWords; ++i) store_relaxed(control_->cause[i], words[i]);
    store_release(control_->state, state);
    full_fence();
  }

 private:
  Control* control_;
  uint64_t head_ = 0;
};

// What the writer knows of one reader: its page, and the last values from it that made sense.
class ReaderWatch {
 public:
  // A depth of 0 stands for a latest reader. `start` is the seq before its first frame.
  ReaderWatch(const ReaderPage* page, uint32_t depth, uint32_t max_held, uint64_t start)
      : page_(page), depth_(depth), max_held_(max_held), start_(start), cursor_(start) {}

  bool is_fifo() const { return depth_ != 0; }
  bool is_full(uint64_t issued) const { return is_fifo() && issued - cursor_ >= depth_; }
  uint64_t start() const { return start_; }
  uint64_t cursor() const { return cursor_; }
  uint64_t received() const { return load_relaxed(page_->received); }
  uint64_t latency_ns() const { return load_relaxed(page_->latency_ns); }

  // Reads the cursor, which must precede reading the marks: a reader marks a frame before it moves
  // its cursor past it. False when the page holds a value that no working reader would store.
  bool refresh(uint64_t head) {
    const uint64_t cursor = load_acquire(page_->cursor);
    if (cursor == 0 && cursor_ == start_) return true;
    if (cursor < cursor_ || cursor > head) return false;
    cursor_ = cursor;
    return true;
  }

  template <class Visit>
  void for_each_mark(Visit visit) const {
    for (uint32_t i = 0; i < max_held_; ++i) {
      if (const uint64_t seq = load_acquire(page_->marks[i])) visit(seq);
    }
  }

  // Follows reading the marks. The newest frame that a fork may still see, or 0 if that is no news.
  uint64_t take_forked_seq() {
    const uint64_t seq = load_relaxed(page_->forked_seq);
    return std::exchange(forked_seq_, seq) == seq ? 0 : seq;
  }

  // True once for each sleep, so that a paused reader costs no system call per frame.
  bool needs_waking() {
    const uint64_t nap = load_relaxed(page_->nap);
    if (nap == 0 || nap == woken_nap_) return false;
    woken_nap_ = nap;
    return true;
  }

 private:
  const ReaderPage* page_;
  uint32_t depth_;
  uint32_t max_held_;
  uint64_t start_;
  uint64_t cursor_;
  uint64_t forked_seq_ = 0;
  uint64_t woken_nap_ = 0;
};

}  // namespace framelane
