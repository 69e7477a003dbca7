// Calls from the core into Python. The core never waits for the GIL, so they run a little later, in
// order, on a thread that exists only while there are some.
#pragma once

#include <functional>
#include <memory>

#include "protocol/messages.h"
#include "python/support.h"

namespace framelane {

// From any thread, with any lock. `job` runs with the GIL, and must hold no Python object itself.
void post_to_python(std::function<void()> job);

// A Python function that the core may keep, copy and drop without the GIL.
class Callback {
 public:
  explicit Callback(nb::handle function);

  // `make_arguments` runs with the GIL, and returns a tuple.
  template <class MakeArguments>
  void post(MakeArguments make_arguments) const {
    post_to_python([function = function_, make_arguments] {
      const nb::object arguments = make_arguments();
      call_packed(function.get(), arguments.ptr());
    });
  }
  void operator()() const {
    post([] { return nb::make_tuple(); });
  }

 private:
  std::shared_ptr<PyObject> function_;
};

// Calls `callback` with the profiler's id, its socket, its interval and whether it wants the GPU.
void post_profiler(const Callback& callback, uint64_t id, Descriptor socket, const Sample& request);

}  // namespace framelane
