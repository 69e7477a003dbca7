// A reader's per-frame state with one writer. unmark() is safe from any thread, so that GPU
// completions can release a slot without the GIL. The caller serializes the rest.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "../protocol/bar.h"
#include "../protocol/reader_side.h"
#include "system.h"
#include "waiter.h"

namespace framelane {

class ReaderCore {
 public:
  ReaderCore(int control_fd, int page_fd, int bell_fd, bool fifo, uint32_t max_held, uint64_t start)
      : control_(control_fd, sizeof(Control), 0, false),
        page_(page_fd, sizeof(ReaderPage), 0, true),
        side_(control_.as<Control>(), page_.as<ReaderPage>(), fifo, max_held, start),
        writer_bell_(bell_fd) {}

  // In a seat of a BAR, which the writer has granted to `token`.
  ReaderCore(int bar_fd, uint32_t seat, uint64_t token, bool fifo, uint32_t max_held,
             uint64_t start)
      : control_(bar_fd, sizeof(Control), kBarControlOffset, false),
        page_(bar_fd, sizeof(Seat), seat_offset(seat), true),
        side_(control_.as<Control>(), page_.as<ReaderPage>(), fifo, max_held, start),
        writer_bell_(-1),
        token_(token) {}

  // Whether the seat was lost. If not, all that was read before this call is true.
  bool is_revoked() const {
    if (token_ == 0) return false;
    full_fence();
    return load_acquire(page_.as<Seat>()->grant) != token_;
  }

  bool has_frame() const { return side_.has_frame() && !is_revoked(); }

  ReaderSide& side() { return side_; }
  const Control& control() const { return *control_.as<Control>(); }
  bool inherited() const { return birth_.inherited(); }

  int64_t behind_ns() const {
    const uint64_t head = side_.head();
    return head > side_.cursor() ? now_ns() - oldest_unread_ns(control(), head, side_.cursor()) : 0;
  }

  // Of a fast stream only some frames are timed, which spares the others a look at the clock.
  void note_latency(int64_t published_ns) {
    constexpr uint64_t kEveryNs = 200'000;
    const auto published = static_cast<uint64_t>(published_ns);
    if (published - timed_ns_ < kEveryNs) return;
    timed_ns_ = published;
    side_.note_latency(std::max<int64_t>(now_ns() - published, 1));
  }

  void advance(uint64_t seq) {
    side_.advance(seq);
    if (side_.is_fifo()) wake_writer();
  }

  // The caller serializes this one, which precedes unmark().
  void leave_to_fork(uint32_t mark) {
    if (!inherited() && token_ == 0) side_.leave_to_fork(mark);
  }

  void unmark(uint32_t mark) {
    if (inherited() || is_revoked()) return;
    side_.unmark(mark);
    unmarked();
  }

  // Only a writer with max_bytes ever waits for a mark.
  void unmarked() {
    if (side_.lane_is_capped()) wake_writer();
  }

  // Comes before the socket closes. The marks stay as they are in the writer's eyes, and that is
  // what keeps the views true from here on.
  void detach() {
    page_.discard();
    control_.discard();
    writer_bell_.close();
  }

 private:
  void wake_writer() {
    if (side_.writer_needs_waking()) writer_bell_.ring();
  }

  Birth birth_;
  Mapping control_;
  Mapping page_;
  ReaderSide side_;
  Bell writer_bell_;
  uint64_t token_ = 0;  // 0 on a socket lane.
  uint64_t timed_ns_ = 0;
};

}  // namespace framelane
