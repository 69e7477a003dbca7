// The CUDA driver. It is loaded at run time, on first use, so the core builds without CUDA.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

#include "protocol/error.h"

namespace framelane {

inline constexpr int kGpuSuccess = 0, kGpuOutOfMemory = 2, kGpuNotReady = 600;
inline constexpr int kRelaxedCaptureMode = 2;

// The handle that the driver and DLPack both use for the legacy default stream.
inline void* const kDefaultStream = reinterpret_cast<void*>(1);
inline constexpr unsigned kNonBlocking = 1;  // A stream that the default one does not wait for.

template <class... Arguments>
class DriverCall {
 public:
  explicit DriverCall(const char* name, bool required = true) {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    void* symbol = library ? dlsym(library, name) : nullptr;
    if (!library) {
      throw Error(ErrorKind::kDevice,
                  "no NVIDIA driver was found (libcuda.so.1). Install one, or use the host.");
    }
    if (!symbol && required) {
      throw Error(ErrorKind::kDevice, "the NVIDIA driver lacks ", name, ". Install a newer one.");
    }
    function_ = reinterpret_cast<int (*)(Arguments...)>(symbol);
  }
  explicit operator bool() const { return function_ != nullptr; }
  int operator()(Arguments... arguments) const { return function_(arguments...); }
  void forget() { function_ = nullptr; }

 private:
  int (*function_)(Arguments...);
};

struct CopyAttributes {
  int source_access_order = 1;  // In stream order.
  int location_hints[4] = {};
  unsigned flags = 0;
};

struct MemoryLocation {
  int type = 1;  // A device.
  int ordinal = 0;
};

struct AllocationProperties {
  int type = 1;         // Pinned.
  int handle_type = 1;  // A file descriptor.
  MemoryLocation location;
  void* windows_attributes = nullptr;
  uint64_t flags = 0;
};

struct MemoryAccess {
  static constexpr int kRead = 1, kReadWrite = 3;
  MemoryLocation location;
  int flags;
};
static_assert(sizeof(AllocationProperties) == 32 && sizeof(MemoryAccess) == 12);

struct Driver {
  DriverCall<unsigned> initialize{"cuInit"};
  DriverCall<int, const char**> error_name{"cuGetErrorName"};
  DriverCall<int*> count_devices{"cuDeviceGetCount"};
  DriverCall<int*, int> get_device{"cuDeviceGet"};
  DriverCall<uint8_t*, int> uuid_of_device{"cuDeviceGetUuid_v2"};
  DriverCall<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  DriverCall<size_t*, int> total_memory{"cuDeviceTotalMem_v2"};
  DriverCall<int*, int, int> can_access_peer{"cuDeviceCanAccessPeer"};
  DriverCall<void**, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  DriverCall<int*> current_device{"cuCtxGetDevice"};

  DriverCall<size_t*, size_t*> free_and_total_memory{"cuMemGetInfo_v2"};
  DriverCall<size_t*, const AllocationProperties*, int> granularity{
      "cuMemGetAllocationGranularity"};
  DriverCall<uint64_t*, size_t, const AllocationProperties*, uint64_t> create_memory{"cuMemCreate"};
  DriverCall<uint64_t> release_memory{"cuMemRelease"};
  DriverCall<int*, uint64_t, int, uint64_t> export_memory{"cuMemExportToShareableHandle"};
  DriverCall<uint64_t*, intptr_t, int> import_memory{"cuMemImportFromShareableHandle"};
  DriverCall<AllocationProperties*, uint64_t> properties_of_memory{
      "cuMemGetAllocationPropertiesFromHandle"};
  DriverCall<uint8_t**, size_t, size_t, void*, uint64_t> reserve_addresses{"cuMemAddressReserve"};
  DriverCall<void*, size_t> free_addresses{"cuMemAddressFree"};
  DriverCall<void*, size_t, size_t, uint64_t, uint64_t> map_memory{"cuMemMap"};
  DriverCall<void*, size_t> unmap_memory{"cuMemUnmap"};
  DriverCall<void*, size_t, const MemoryAccess*, size_t> set_access{"cuMemSetAccess"};
  DriverCall<void*, size_t, unsigned> pin{"cuMemHostRegister_v2"};
  DriverCall<void*> unpin{"cuMemHostUnregister"};
  DriverCall<void*, const void*, size_t, void*> copy{"cuMemcpyAsync"};

  DriverCall<void**> current_context{"cuCtxGetCurrent"};
  DriverCall<void*> push_context{"cuCtxPushCurrent_v2"};
  DriverCall<void**> pop_context{"cuCtxPopCurrent_v2"};
  DriverCall<> synchronize_context{"cuCtxSynchronize"};
  DriverCall<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  DriverCall<void*> query_stream{"cuStreamQuery"};
  DriverCall<void*> synchronize_stream{"cuStreamSynchronize"};
  DriverCall<void*, void**> context_of_stream{"cuStreamGetCtx"};
  DriverCall<void*, int*> is_capturing{"cuStreamIsCapturing"};
  DriverCall<void*, void*, unsigned> make_stream_wait{"cuStreamWaitEvent"};
  DriverCall<void**, unsigned> create_event{"cuEventCreate"};
  DriverCall<void*> destroy_event{"cuEventDestroy_v2"};
  DriverCall<void*, void*> record_event{"cuEventRecord"};
  DriverCall<void*> query_event{"cuEventQuery"};
  DriverCall<void**, size_t, unsigned> allocate_pinned{"cuMemHostAlloc"};
  DriverCall<void*> free_pinned{"cuMemFreeHost"};
  DriverCall<void**, size_t> allocate{"cuMemAlloc_v2"};
  DriverCall<void*, int, void*> pointer_attribute{"cuPointerGetAttribute"};
  DriverCall<void**, unsigned> create_stream{"cuStreamCreate"};
  DriverCall<void*> destroy_stream{"cuStreamDestroy_v2"};
  DriverCall<uintptr_t*, size_t, void*, void*> allocate_in_order{"cuMemAllocFromPoolAsync"};
  DriverCall<void*, void*> free_in_order{"cuMemFreeAsync"};
  DriverCall<uint64_t, const void*, size_t, void*> upload{"cuMemcpyHtoDAsync_v2"};
  DriverCall<void*, const void*, size_t, void*> copy_within{"cuMemcpyDtoDAsync_v2"};
  DriverCall<void*, unsigned, size_t, void*> fill_words{"cuMemsetD32Async"};
  // Since CUDA 12.0.
  DriverCall<void*, unsigned long long*> id_of_stream{"cuStreamGetId", false};
  DriverCall<void*, unsigned long long*> id_of_context{"cuCtxGetId", false};
  // Since CUDA 12.5.
  DriverCall<void*, void*> record_context{"cuCtxRecordEvent", false};
  DriverCall<void*, void*> make_context_wait{"cuCtxWaitEvent", false};
  // Since CUDA 13.
  DriverCall<const uint64_t*, const uint64_t*, size_t*, size_t, CopyAttributes*, size_t*, size_t,
             void*>
      copy_batch{"cuMemcpyBatchAsync_v2", false};
};

inline Driver& driver() {
  static Driver loaded;
  return loaded;
}

// Makes a context current, in the relaxed capture mode. In the default mode, most calls ruin a
// graph capture that any thread has under way.
class InContext {
 public:
  explicit InContext(void* context) {
    driver().exchange_capture_mode(&mode_);
    void* current = nullptr;
    driver().current_context(&current);
    if (current == context) return;
    status_ = driver().push_context(context);
    pushed_ = status_ == kGpuSuccess;
  }
  InContext(const InContext&) = delete;
  ~InContext() {
    void* popped;
    if (pushed_) driver().pop_context(&popped);
    driver().exchange_capture_mode(&mode_);
  }

  int status() const { return status_; }

 private:
  int mode_ = kRelaxedCaptureMode;
  int status_ = kGpuSuccess;
  bool pushed_ = false;
};

// Any other question about such a stream would ruin the capture. Needs the stream's context.
inline bool is_being_captured(void* stream) {
  int capture = 0;
  return driver().is_capturing(stream, &capture) != kGpuSuccess || capture != 0;
}

}  // namespace framelane
