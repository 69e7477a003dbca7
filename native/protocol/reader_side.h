// A reader's steps of the slot protocol. tests/protocol/slots.pml models them.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>

#include "atomics.h"
#include "layout.h"

namespace framelane {

class ReaderSide {
 public:
  static constexpr uint32_t kNoMark = UINT32_MAX;

  // `start` is the seq before this reader's first frame.
  ReaderSide(const Control* control, ReaderPage* page, bool fifo, uint32_t max_held, uint64_t start)
      : control_(control), page_(page), fifo_(fifo), max_held_(max_held), cursor_(start) {}

  bool is_fifo() const { return fifo_; }
  bool lane_is_capped() const { return load_relaxed(control_->capped) != 0; }
  uint32_t max_held() const { return max_held_; }
  uint64_t cursor() const { return load_relaxed(cursor_); }
  uint64_t received() const { return received_; }
  uint64_t head() const { return load_acquire(control_->head); }
  uint64_t state() const { return load_acquire(control_->state); }
  std::string cause() const {
    uint64_t words[kCauseWords + 1] = {};
    for (size_t i = 0; state() == kFailed && i < kCauseWords; ++i) {
      words[i] = load_relaxed(control_->cause[i]);
    }
    return reinterpret_cast<const char*>(words);
  }
  uint64_t* nap() { return &page_->nap; }

  bool has_frame() const {
    const uint64_t next = cursor() + 1;
    return fifo_ ? load_acquire(control_->ring[next % kRingSize][0]) == next : head() >= next;
  }

  uint32_t free_mark() const {
    for (uint32_t i = 0; i < max_held_; ++i) {
      if (load_relaxed(page_->marks[i]) == 0) return i;
    }
    return kNoMark;
  }

  // The record of the frame that is next, without protecting it: a hint only. Needs has_frame().
  void peek(Record& record) const { copy_record(fifo_ ? cursor() + 1 : head(), 0, record); }

  // Protects the next frame with `mark` and copies its record. The notes are left out when they
  // hold only `known_layout`. Needs has_frame(). False when a newer frame overtook it: try again.
  bool mark_next(uint32_t mark, uint64_t known_layout, Record& record) {
    if (!fifo_) return mark_newest(mark, known_layout, record);
    // The cursor protects this frame until advance(), so there is nothing to recheck.
    const uint64_t seq = cursor() + 1;
    store_release(page_->marks[mark], seq);
    copy_record(seq, known_layout, record);
    return true;
  }

  void advance(uint64_t seq) {
    store_relaxed(cursor_, seq);
    store_relaxed(page_->received, ++received_);
    store_release(page_->cursor, seq);
  }

  uint64_t latency_ns() const { return latency_ns_; }

  void note_latency(uint64_t ns) {
    latency_ns_ = latency_ns_ == 0 ? ns : latency_ns_ - latency_ns_ / 4 + ns / 4;
    store_relaxed(page_->latency_ns, latency_ns_);
  }

  // Precedes unmark() if this process has forked since it took the frame.
  void leave_to_fork(uint32_t mark) {
    const uint64_t seq = load_relaxed(page_->marks[mark]);
    store_relaxed(page_->forked_seq, std::max(seq, load_relaxed(page_->forked_seq)));
  }

  void unmark(uint32_t mark) { store_release(page_->marks[mark], 0); }

  // Follows advance() or unmark(). True once for each sleep of the writer.
  bool writer_needs_waking() {
    full_fence();
    const uint64_t nap = load_relaxed(control_->nap);
    if (nap == 0 || nap == load_relaxed(woken_nap_)) return false;
    store_relaxed(woken_nap_, nap);
    return true;
  }

 private:
  bool mark_newest(uint32_t mark, uint64_t known_layout, Record& record) {
    const uint64_t seq = head();
    store_release(page_->marks[mark], seq);
    copy_record(seq, known_layout, record);
    full_fence();  // Pairs with WriterSide::raise_horizon: it sees the mark, or we see it.
    const bool reclaimed = load_relaxed(control_->horizon) > seq;
    const bool lapped = load_relaxed(control_->head) - seq >= kRingSize - 1;
    if (!reclaimed && !lapped && seq > cursor()) return true;
    unmark(mark);
    return false;
  }

  void copy_record(uint64_t seq, uint64_t known_layout, Record& record) const {
    const uint64_t* entry = control_->ring[seq % kRingSize];
    const auto copy = [&](size_t from, size_t to) {
      for (size_t i = from; i < to; ++i) {
        const uint64_t word = load_relaxed(entry[i]);
        std::memcpy(reinterpret_cast<char*>(&record) + 8 * i, &word, 8);
      }
    };
    record.seq = seq;
    copy(1, kRecordHeadWords);
    if (known_layout == 0 || record.layout_id != known_layout || record.meta_size != 0) {
      copy(kRecordHeadWords, used_words(record));
    }
  }

  const Control* control_;
  ReaderPage* page_;
  bool fifo_;
  uint32_t max_held_;
  uint64_t cursor_;
  uint64_t received_ = 0;
  uint64_t latency_ns_ = 0;
  uint64_t woken_nap_ = 0;
};

}  // namespace framelane
