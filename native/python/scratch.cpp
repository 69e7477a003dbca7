// Private GPU memory for frames that are moved there. The GPU often idles until their copy is
// queued, so an upload is one call.
#include <algorithm>

#include "cuda/driver.h"
#include "python/lease.h"

namespace framelane {
namespace {

uintptr_t allocate_scratch(size_t size, int ordinal, uintptr_t pool, uintptr_t stream) {
  const Gpu& gpu = *gpu_at(ordinal);
  uintptr_t address = 0;
  int status;
  without_gil([&] {  // The pool may have to grow.
    const InContext current(gpu.context);
    status = driver().allocate_in_order(&address, std::max<size_t>(size, 1), as_pointer(pool),
                                        as_pointer(stream));
  });
  if (status == kGpuOutOfMemory) {
    throw Error(ErrorKind::kLimitExceeded, size, " bytes of memory are needed, but ", gpu.name(),
                " is full. Hold fewer frames.");
  }
  check_gpu(status);
  return address;
}

void free_scratch(Lease& lease) {
  void* const own_stream = PyLong_AsVoidPtr(lease.lender);
  const auto free_on = [context = lease.context, data = lease.data](void* stream) {
    const InContext current(context);
    return !is_being_captured(stream) && driver().free_in_order(data, stream) == kGpuSuccess;
  };
  if (!GpuFence::can_watch()) return;
  const GpuWork work = gpu_use(lease).work();
  const bool has_one_stream =
      work.size() == 1 && !work[0].is_whole_context() && work[0].context == lease.context;
  if (has_one_stream && free_on(work[0].handle)) return;
  when_gpu_is_done(lease, [free_on, own_stream](bool) { free_on(own_stream); });
}

nb::object lend_scratch(size_t size, int ordinal, uintptr_t pool, const nb::int_& own_stream) {
  const uintptr_t address = allocate_scratch(size, ordinal, pool, nb::cast<uintptr_t>(own_stream));
  nb::object lease = lend_foreign(address, size, ordinal, own_stream);
  as_lease(lease).give_back = free_scratch;
  return lease;
}

// With `may_queue`, a copy that can go by DMA is left running on `own_stream`.
nb::object upload(nb::handle from, size_t size, int ordinal, uintptr_t pool,
                  const nb::int_& own_stream, bool may_queue) {
  Lease& source = as_lease(from);
  nb::object copy = lend_scratch(size, ordinal, pool, own_stream);
  if (size == 0) return copy;
  Lease& target = as_lease(copy);
  const GpuStream own{target.context, PyLong_AsVoidPtr(own_stream.ptr())};
  const uint8_t* const pinned = address_for_dma(*source.region, *target.region->gpu, source.data);
  const bool is_queued = may_queue && pinned;
  if (is_queued) {
    gpu_use(source).add_own(own);
    gpu_use(target).add_own(own);
  }
  const auto to = reinterpret_cast<uintptr_t>(target.data);
  without_gil([&, bytes = pinned ? pinned : source.data] {
    const InContext current(own.context);
    check_gpu(driver().upload(to, bytes, size, own.handle));
    if (!is_queued) check_gpu(driver().synchronize_stream(own.handle));
  });
  return copy;
}

}  // namespace

void bind_scratch(Module& module) {
  module.def("allocate_scratch", allocate_scratch);
  module.def("lend_scratch", lend_scratch);
  module.def("upload", upload);
}

}  // namespace framelane
