// The core's CUDA helpers, for the Python that allocates and copies.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <list>

#include "cuda/driver.h"
#include "cuda/fence.h"
#include "cuda/freeing.h"
#include "python/support.h"

namespace framelane {
namespace {

thread_local std::list<InContext> entered;

PyObject* gpu_finder = nullptr;

// An object for each GPU, made on first use. They are never freed.
template <class Make>
PyObject* cached(std::vector<PyObject*>& objects, const Gpu& gpu, Make make) {
  const size_t index = gpu.ordinal;
  if (index < objects.size() && objects[index]) return objects[index];
  PyObject* const made = make().release().ptr();
  objects.resize(std::max(objects.size(), index + 1));
  return objects[index] = made;
}

// Returns the driver's status. Only success pairs with leave_context().
int enter_context(uintptr_t context) {
  const int status = entered.emplace_back(reinterpret_cast<void*>(context)).status();
  if (status != kGpuSuccess) entered.pop_back();
  return status;
}

// Queues the copies, and returns the driver's first failure. `as_batch` needs pinned sources.
// It keeps the GIL: handing that to another worker and back would take longer than these calls.
int queue_uploads(const std::vector<uint64_t>& to, const std::vector<uint64_t>& from,
                  std::vector<size_t> sizes, bool as_batch, uintptr_t stream_handle) {
  auto* stream = reinterpret_cast<void*>(stream_handle);
  const size_t count = std::min({to.size(), from.size(), sizes.size()});
  if (as_batch && count > 1 && driver().copy_batch) {
    CopyAttributes attributes;
    size_t first = 0;
    return driver().copy_batch(to.data(), from.data(), sizes.data(), count, &attributes, &first, 1,
                               stream);
  }
  int status = 0;
  for (size_t i = 0; i < count && status == 0; ++i) {
    status = driver().upload(to[i], reinterpret_cast<void*>(from[i]), sizes[i], stream);
  }
  return status;
}

}  // namespace

const Gpu* gpu_at(int ordinal) { return ordinal < 0 ? nullptr : &Gpu::by_ordinal(ordinal); }

nb::object gpu_object(const Gpu* gpu) {
  static auto& objects = *new std::vector<PyObject*>;
  if (!gpu) return nb::none();
  return nb::borrow(cached(objects, *gpu, [&] { return call(gpu_finder, gpu->ordinal); }));
}

PyObject* device_object(const Gpu* gpu) {
  static PyObject* const host = PyUnicode_InternFromString("cpu");
  static auto& objects = *new std::vector<PyObject*>;
  return gpu ? cached(objects, *gpu, [&] { return as_text(gpu->name()); }) : host;
}

void bind_gpu(Module& module) {
  device_object(nullptr);  // Threads that met at its static could wait for each other.
  module.def("enter_context", enter_context);
  module.def("leave_context", [] { entered.pop_back(); });
  module.def("open_gpu", [](int ordinal) {
    const Gpu* gpu;
    without_gil([&] { gpu = &Gpu::by_ordinal(ordinal); });
    return nb::make_tuple(reinterpret_cast<uintptr_t>(gpu->context),
                          nb::bytes(gpu->uuid.data(), gpu->uuid.size()));
  });
  module.def("ordinal_of", [](const nb::bytes& bytes) {
    GpuUuid uuid{};
    std::memcpy(uuid.data(), bytes.c_str(), std::min(bytes.size(), uuid.size()));
    int ordinal;
    without_gil([&] { ordinal = Gpu::by_uuid(uuid).ordinal; });
    return ordinal;
  });
  module.def("describe_uuid", [](int ordinal) { return format_uuid(Gpu::uuid_of(ordinal)); });
  module.def("find_gpus_with", [](nb::handle function) { gpu_finder = Py_NewRef(function.ptr()); });
  module.def("gpu_error", [](int status) { return exception_for(gpu_error(status)); });
  module.def("explain_fault", explain_fault);
  module.def("wait_for_context", [](uintptr_t context) {
    without_gil([&] { drain({{reinterpret_cast<void*>(context), nullptr}}); });
  });
  module.def("create_stream", [](uintptr_t context) {
    const InContext current(reinterpret_cast<void*>(context));
    void* stream = nullptr;
    check_gpu(driver().create_stream(&stream, kNonBlocking));
    return reinterpret_cast<uintptr_t>(stream);
  });
  module.def("queue_uploads", queue_uploads);
  module.def("leave_the_driver", [] { without_gil(leave_the_driver); });
  // Lets tests take the path of a driver from before CUDA 12.5.
  module.def("forget_context_events", [] {
    driver().record_context.forget();
    driver().make_context_wait.forget();
  });
}

}  // namespace framelane
