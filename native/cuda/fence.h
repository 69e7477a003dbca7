// Waiting for GPU work without blocking the caller: on a thread of ours, or on the GPU itself.
#pragma once

#include <functional>
#include <vector>

#include "cuda/use.h"

namespace framelane {

// Stands for the work that is queued when it is made.
class GpuFence {
 public:
  // Idle streams are left alone: any command would cost a switch of GPU contexts.
  explicit GpuFence(const GpuWork& work);

  // False when there is nothing to wait for, and no need to call then().
  bool pending() const { return failed_ || !markers_.empty(); }

  // `action` runs on a thread of its own, without the GIL. It learns whether the work succeeded.
  void then(std::function<void(bool succeeded)> action) &&;

  // False in a fork and at exit, where CUDA must not be called and no action runs.
  static bool can_watch();

  // Blocks until the actions of all earlier fences have run.
  static void wait_for_earlier();

  // Ends all calls into the driver, which is about to be torn down.
  static void stop_watching();

 private:
  friend class FenceWatcher;

  struct Marker {
    GpuStream stream;
    void* event;  // Null where none could be recorded. The watcher then drains the context.
    void* home;   // The event's context.
  };

  std::vector<Marker> markers_;
  bool failed_ = false;
};

// Makes what is queued on `later` from now on wait for `earlier`. False where the GPU cannot be
// told to, as during a graph capture or on an old driver. The caller must then drain() `earlier`.
[[nodiscard]] bool order(const GpuWork& earlier, const GpuWork& later);

// Blocks until the work has finished or faulted. It may wait for other work too.
void drain(const GpuWork& work);

// Whether a kernel has faulted, after which the context runs nothing.
bool has_faulted(void* context);

}  // namespace framelane
