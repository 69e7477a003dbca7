#include "c/support.h"

#include "os/link_thread.h"

namespace framelane {
namespace {

static_assert(int(ErrorKind::kInvalid) == FL_INVALID && int(ErrorKind::kSystem) == FL_SYSTEM_ERROR);

// No destructor, so that calls from other threads' and the program's last moments are safe.
thread_local char last_error[1024];

std::atomic<void (*)(const char*)> log_handler{nullptr};

fl_status keep(fl_status status, const char* message) {
  last_error[shortened(message, sizeof last_error - 1).copy(last_error, sizeof last_error)] = '\0';
  return status;
}

}  // namespace

fl_status fail(const Error& error) {
  return keep(static_cast<fl_status>(error.kind), error.what());
}

fl_status fail_with_current_exception() try { throw; } catch (const Error& error) {
  return fail(error);
} catch (const std::bad_alloc&) {
  return keep(FL_LIMIT_EXCEEDED, "this process is out of memory");
} catch (const std::exception& error) {
  return keep(FL_SYSTEM_ERROR, error.what());
}

void copy_options(void* ours, size_t our_size, const void* theirs) {
  const size_t size = *static_cast<const size_t*>(theirs);
  if (size == 0 || size % alignof(size_t) != 0 || size > 4096) {
    throw Error(ErrorKind::kInvalid, "options must begin with their size. Start from their _INIT.");
  }
  const auto* const bytes = static_cast<const char*>(theirs);
  if (size > our_size &&
      std::any_of(bytes + our_size, bytes + size, [](char c) { return c != 0; })) {
    throw Error(ErrorKind::kInvalid, "an option is set that libframelane " FRAMELANE_VERSION
                                     " does not have. Install a newer one.");
  }
  std::memcpy(ours, theirs, std::min(size, our_size));
}

void Arrays::describe(const Layout& layout, uint8_t* data, const Gpu* gpu) {
  count_ = layout.arrays.size();
  if (count_ > 1) others_.resize(count_ - 1);
  for (size_t i = 0; i < count_; ++i) {
    const Array& array = layout.arrays[i];
    const auto [code, size] = array.type;
    // DLPack has no long doubles, so each is some opaque bytes.
    const DLDataType dtype = array.type.is_long_double() ? DLDataType{kDLOpaqueHandle, 8, size}
                                                         : DLDataType{code, uint8_t(8 * size), 1};
    fl_array& described = i == 0 ? first_ : others_[i - 1];
    described.name = layout.is_named ? array.name.c_str() : nullptr;
    DLTensor& tensor = described.tensor;
    tensor.data = data + array.offset;
    tensor.device.device_type = gpu ? kDLCUDA : kDLCPU;
    tensor.device.device_id = gpu ? gpu->ordinal : 0;
    tensor.ndim = static_cast<int32_t>(array.shape.size());
    tensor.dtype = dtype;
    tensor.shape = const_cast<int64_t*>(array.shape.data());
    tensor.strides = const_cast<int64_t*>(array.strides.data());
    tensor.byte_offset = 0;
  }
}

GpuWork work_on(void* stream, const Gpu* gpu) {
  if (stream) return {stream_from_handle((gpu ? *gpu : Gpu::current()).context, stream)};
  if (!gpu) return {};
  GpuUse use;
  use.add_unknown(gpu->context);
  return use.work();
}

}  // namespace framelane

using namespace framelane;

const char* fl_last_error() { return last_error; }

const char* fl_version() { return FRAMELANE_VERSION; }

void fl_set_log_handler(void (*handler)(const char* line)) {
  if (!handler) return set_log_handler(nullptr);
  log_handler = handler;
  set_log_handler([](const std::string& line) { log_handler.load()(line.c_str()); });
}
