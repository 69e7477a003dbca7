// Runs an action once the work now queued on some CUDA streams has finished, without blocking the
// caller.
#pragma once

#include <functional>
#include <vector>

namespace framelane {

struct GpuStream {
  void* context;
  void* handle;

  bool operator==(const GpuStream& other) const {
    return context == other.context && handle == other.handle;
  }
};

class GpuFence {
 public:
  // Idle streams are left alone: any command would cost a switch of GPU contexts.
  explicit GpuFence(const std::vector<GpuStream>& streams);

  // False when there is nothing to wait for, and no need to call then().
  bool pending() const { return failed_ || !events_.empty(); }

  // `action` runs on a thread of its own, without the GIL. It learns whether the work succeeded.
  void then(std::function<void(bool succeeded)> action) &&;

  // Ends all calls into the driver, which is about to be torn down.
  static void stop_watching();

 private:
  friend class FenceWatcher;

  struct Event {
    GpuStream stream;
    void* handle;
  };

  std::vector<Event> events_;
  bool failed_ = false;
};

}  // namespace framelane
