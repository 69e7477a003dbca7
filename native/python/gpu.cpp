// The core's CUDA helpers, for the Python that allocates and copies.
#include <nanobind/stl/vector.h>

#include <list>

#include "cuda/contexts.h"
#include "cuda/driver.h"
#include "cuda/fence.h"
#include "python/support.h"

namespace framelane {
namespace {

thread_local std::list<InContext> entered;

// Returns the driver's status. Only success pairs with leave_context().
int enter_context(uintptr_t context) {
  const int status = entered.emplace_back(reinterpret_cast<void*>(context)).status();
  if (status != kGpuSuccess) entered.pop_back();
  return status;
}

// Queues copies of `size` bytes, then records `done`. Returns the driver's first failure.
// It keeps the GIL: handing that to another worker and back would take longer than these calls.
int upload_rows(const std::vector<uint64_t>& to, const std::vector<uint64_t>& from, size_t size,
                bool pinned, uintptr_t stream_handle, uintptr_t done) {
  auto* stream = reinterpret_cast<void*>(stream_handle);
  const size_t count = std::min(to.size(), from.size());
  int status = 0;
  if (pinned && count > 1 && driver().copy_batch) {
    std::vector<size_t> sizes(count, size);
    CopyAttributes attributes;
    size_t first = 0;
    status = driver().copy_batch(to.data(), from.data(), sizes.data(), count, &attributes, &first,
                                 1, stream);
  } else {
    for (size_t i = 0; i < count && status == 0; ++i) {
      status = driver().upload(to[i], reinterpret_cast<void*>(from[i]), size, stream);
    }
  }
  return status != 0 ? status : driver().record_event(reinterpret_cast<void*>(done), stream);
}

}  // namespace

void bind_gpu(nb::module_& module) {
  module.def("enter_context", enter_context);
  module.def("leave_context", [] { entered.pop_back(); });
  module.def("add_lasting_context", [](uintptr_t context) {
    GpuFence::can_watch();  // Asked now, so that a fork knows that CUDA was its parent's.
    add_lasting_context(reinterpret_cast<void*>(context));
  });
  module.def("has_faulted",
             [](uintptr_t context) { return has_faulted(reinterpret_cast<void*>(context)); });
  module.def("wait_for_context", [](uintptr_t context) {
    without_gil([&] { drain({{reinterpret_cast<void*>(context), nullptr}}); });
  });
  module.def("upload_rows", upload_rows);
  module.def("wait_for_fences", [] { without_gil(GpuFence::wait_for_earlier); });
  module.def("stop_gpu_watcher", &GpuFence::stop_watching);
  // Lets tests take the path of a driver from before CUDA 12.5.
  module.def("forget_context_events", [] {
    driver().record_context.forget();
    driver().make_context_wait.forget();
  });
}

}  // namespace framelane
