// The writer's and a reader's steps of the slot protocol. tests/protocol/slots.pml models them.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>

#include "protocol/atomics.h"
#include "protocol/layout.h"

namespace framelane {

inline uint64_t oldest_in_window(uint64_t cursor, uint64_t head, uint32_t window) {
  return std::max(cursor + 1, head - std::min<uint64_t>(head, window - 1));
}

class WriterSide {
 public:
  WriterSide(Control* control, uint64_t epoch, bool capped) : control_(control) {
    control->magic = kMagic;
    control->version = kOldestProtocolVersion;  // One block serves readers of all versions.
    control->epoch = epoch;
    control->capped = capped;
  }

  uint64_t head() const { return head_; }
  int64_t published_ns() const { return published_ns_; }  // Of frame head(), or 0.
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
    published_ns_ = record.published_ns;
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
  int64_t published_ns_ = 0;
};

// What the writer knows of one reader: its page, and the last values from it that made sense.
class ReaderWatch {
 public:
  // A depth of 0 stands for a reader that skips all but the newest `window` frames. `start` is the
  // seq before its first frame.
  ReaderWatch(const ReaderPage* page, uint32_t depth, uint32_t max_held, uint64_t start,
              uint32_t window = 1)
      : page_(page),
        depth_(depth),
        max_held_(max_held),
        window_(window),
        start_(start),
        cursor_(start) {}

  // For a page that still holds an earlier stream's words. Until the reader has cleared it and
  // stored `value` in `word`, it counts as all zeros.
  void ignore_page_until(const uint64_t* word, uint64_t value) {
    static const ReaderPage kEmpty{};
    awaited_ = {std::exchange(page_, &kEmpty), word, value};
  }

  bool is_fifo() const { return depth_ != 0; }
  bool is_full(uint64_t issued) const { return is_fifo() && issued - cursor_ >= depth_; }
  // The first frame that it may still take.
  uint64_t oldest_wanted(uint64_t head) const {
    return is_fifo() ? cursor_ + 1 : oldest_in_window(cursor_, head, window_);
  }
  uint64_t start() const { return start_; }
  uint64_t cursor() const { return cursor_; }
  uint64_t received() const { return load_relaxed(page_->received); }
  uint64_t latency_ns() const { return load_relaxed(page_->latency_ns); }
  const Latencies& latencies() const { return page_->latencies; }

  // Reads the cursor, which must precede reading the marks: a reader marks a frame before it moves
  // its cursor past it. False when the page holds a value that no working reader would store.
  bool refresh(uint64_t head) {
    if (awaited_.page && load_acquire(*awaited_.word) == awaited_.value) {
      page_ = std::exchange(awaited_.page, nullptr);
    }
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
  uint32_t window_;
  uint64_t start_;
  uint64_t cursor_;
  struct {
    const ReaderPage* page = nullptr;
    const uint64_t* word = nullptr;
    uint64_t value = 0;
  } awaited_;
  uint64_t forked_seq_ = 0;
  uint64_t woken_nap_ = 0;
};

class ReaderSide {
 public:
  static constexpr uint32_t kNoMark = UINT32_MAX;

  // `start` is the seq before this reader's first frame. Unless it is a FIFO reader, it skips all
  // but the newest `window` frames.
  ReaderSide(const Control* control, ReaderPage* page, bool fifo, uint32_t max_held, uint64_t start,
             uint32_t window = 1)
      : control_(control),
        writer_nap_(&control->nap),
        page_(page),
        fifo_(fifo),
        max_held_(max_held),
        window_(window),
        cursor_(start) {}

  // For a member of a share, whose own control block is not the one that the writer sleeps on.
  void watch_writer_in(const Control* lane) { writer_nap_ = &lane->nap; }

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
  uint64_t* nap() const { return &page_->nap; }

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
  void peek(Record& record) const {
    copy_record(fifo_ ? cursor() + 1 : oldest_in_window(cursor(), head(), window_), 0, record);
  }

  // Protects the next frame with `mark` and copies its record. The notes are left out when they
  // hold only `known_layout`. Needs has_frame(). False when a newer frame overtook it: try again.
  bool mark_next(uint32_t mark, uint64_t known_layout, Record& record) {
    if (!fifo_) return mark_newest(mark, known_layout, record);
    // The cursor protects this frame until advance(), so there is nothing to recheck.
    const uint64_t seq = cursor() + 1;
    store_release(page_->marks[mark], seq);
    copy_record(seq, known_layout, record);
    __builtin_prefetch(control_->ring[(seq + 1) % kRingSize]);  // In a burst it is there already.
    return true;
  }

  void advance(uint64_t seq) {
    store_relaxed(page_->received, ++received_);
    skip(seq);
  }

  void skip(uint64_t seq) {
    store_relaxed(cursor_, seq);
    store_release(page_->cursor, seq);
  }

  uint64_t latency_ns() const { return latency_ns_; }

  void note_latency(uint64_t ns) {
    latency_ns_ = latency_ns_ == 0 ? ns : latency_ns_ - latency_ns_ / 4 + ns / 4;
    store_relaxed(page_->latency_ns, latency_ns_);
    noted_ns_ = ns;
    bucket_ = 0;
    while (bucket_ + 1 < kLatencyBuckets && ns > 1000 * kLatencyBoundsUs[bucket_]) ++bucket_;
  }

  const Latencies& latencies() const { return page_->latencies; }

  // Counts a frame as having the latency that was noted last.
  void count_latency() {
    Latencies& own = page_->latencies;
    store_relaxed(own.total_ns, load_relaxed(own.total_ns) + noted_ns_);
    store_relaxed(own.counts[bucket_], load_relaxed(own.counts[bucket_]) + 1);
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
    const uint64_t nap = load_relaxed(*writer_nap_);
    if (nap == 0 || nap == load_relaxed(woken_nap_)) return false;
    store_relaxed(woken_nap_, nap);
    return true;
  }

 private:
  bool mark_newest(uint32_t mark, uint64_t known_layout, Record& record) {
    const uint64_t newest = head(), seq = oldest_in_window(cursor(), newest, window_);
    store_release(page_->marks[mark], seq);
    copy_record(seq, known_layout, record);
    full_fence();  // Pairs with WriterSide::raise_horizon: it sees the mark, or we see it.
    const bool reclaimed = load_relaxed(control_->horizon) > seq + (window_ - 1);
    const bool lapped = load_relaxed(control_->head) - seq >= kRingSize - 1;
    if (!reclaimed && !lapped && seq <= newest) return true;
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
  const uint64_t* writer_nap_;
  ReaderPage* page_;
  bool fifo_;
  uint32_t max_held_, window_;
  uint64_t cursor_;
  uint64_t received_ = 0;
  uint64_t latency_ns_ = 0, noted_ns_ = 0;
  size_t bucket_ = 0;
  uint64_t woken_nap_ = 0;
};

}  // namespace framelane
