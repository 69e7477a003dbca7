// A GPU takes about 140 us to turn to another process, and starts only once that has queued a
// kernel. Python needs 15 to 40 us from a frame to its first launch. So a reader that is likely to
// launch at once queues a 4-byte fill as it takes the frame, and the two delays overlap.
#pragma once

#include <cstdint>

#include "cuda/gpu.h"

namespace framelane {

// A needless fill costs other processes two switches, so it is kept to a reader that was seen to
// use its frame, leave work on the default stream and come straight back. Zeros are its first
// state.
class EarlySwitch {
 public:
  // The reader asks for its next frame.
  void note_asking() {
    if (gpu_) judge_last_frame();
  }
  // It has taken one, which lies on `gpu`.
  void note_taken(const Gpu& gpu);
  // This thread has given out a frame's address. Our own copies to the host need no switch.
  static void note_use();

 private:
  void judge_last_frame();

  const Gpu* gpu_;  // That of the last frame, until it has been judged.
  int64_t taken_ns_;
  uint32_t fills_left_;  // The fills keep the stream busy too, so the evidence must be renewed.
  uint32_t rest_;        // Frames until the next look at the stream, which takes 0.5 us.
  bool was_busy_at_asking_, was_idle_at_taking_;
};

}  // namespace framelane
