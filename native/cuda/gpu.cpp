#include "cuda/gpu.h"

#include <cstdlib>
#include <deque>
#include <mutex>

#include "cuda/contexts.h"
#include "cuda/driver.h"
#include "cuda/fence.h"
#include "cuda/freeing.h"
#include "os/link_thread.h"

namespace framelane {

std::atomic<uint32_t> gpu_frames_in_use{0};
std::atomic<bool> gpu_frame_faulted{false};

namespace {

std::mutex gpus_mutex;
auto& gpus = *new std::deque<Gpu>;  // Never freed: threads outlive main().

void initialize() {
  static const int status = driver().initialize(0);
  if (status != kGpuSuccess) {
    throw Error(ErrorKind::kDevice, "CUDA found no usable GPU (", status_name(status),
                "). Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the host.");
  }
  static const Birth birth;
  if (birth.inherited()) {
    throw Error(ErrorKind::kDevice,
                "CUDA cannot be used in a fork of a process that used it. Use the \"spawn\" start "
                "method.");
  }
}

}  // namespace

int Gpu::count() {
  initialize();
  int count = 0;
  check_gpu(driver().count_devices(&count));
  return count;
}

GpuUuid Gpu::uuid_of(int ordinal) {
  int device;
  GpuUuid uuid;
  check_gpu(driver().get_device(&device, ordinal));
  check_gpu(driver().uuid_of_device(uuid.data(), device));
  return uuid;
}

const Gpu& Gpu::by_ordinal(int ordinal) {
  initialize();
  std::lock_guard lock(gpus_mutex);
  for (const Gpu& gpu : gpus) {
    if (gpu.ordinal == ordinal) return gpu;
  }
  if (ordinal < 0 || ordinal >= count()) {
    throw Error(ErrorKind::kDevice, "there is no cuda:", ordinal, ": this process sees ", count(),
                " GPU(s). Check CUDA_VISIBLE_DEVICES.");
  }
  Gpu gpu{ordinal, 0, uuid_of(ordinal), nullptr};
  check_gpu(driver().get_device(&gpu.device, ordinal));
  check_gpu(driver().retain_primary_context(&gpu.context, gpu.device));
  GpuFence::can_watch();  // Asked now, so that a fork knows that CUDA was its parent's.
  add_lasting_context(gpu.context);
  std::atexit(leave_the_driver);  // After the driver's own, so that it runs before them.
  return gpus.emplace_back(gpu);
}

const Gpu& Gpu::by_uuid(const GpuUuid& uuid) {
  for (int ordinal = 0; ordinal < count(); ++ordinal) {
    if (uuid_of(ordinal) == uuid) return by_ordinal(ordinal);
  }
  throw Error(ErrorKind::kDevice, "the frames are on ", format_uuid(uuid),
              ", which this process cannot see. Add it to CUDA_VISIBLE_DEVICES, or to the "
              "container.");
}

const Gpu& Gpu::current() {
  initialize();
  int device = 0;
  return by_ordinal(driver().current_device(&device) == kGpuSuccess ? device : 0);
}

std::string format_uuid(const GpuUuid& uuid) {
  std::string text = "GPU";
  for (size_t i = 0; i < uuid.size(); ++i) {
    const bool starts_group = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
    text += (starts_group ? "-" : "") + hexadecimal(uuid[i]).substr(14);
  }
  return text;
}

std::string status_name(int status) {
  const char* name = nullptr;
  return driver().error_name(status, &name) == kGpuSuccess ? name : concat("status ", status);
}

Error gpu_error(int status) {
  const bool may_be_edit = status >= 700 && status < 720 && gpu_frames_in_use > 0;
  return Error(ErrorKind::kDevice, "CUDA reported ", status_name(status), ". ",
               may_be_edit ? concat(kInPlaceWriteAdvice, " ") : "", kRestartAdvice);
}

void explain_fault() {
  static bool is_explained = false;
  if (gpu_frames_in_use == 0 || !GpuFence::can_watch()) return;
  std::lock_guard lock(gpus_mutex);
  for (const Gpu& gpu : gpus) {
    if (!is_explained && has_faulted(gpu.context)) {
      is_explained = true;
      log_warning(concat("a kernel has faulted on ", gpu.name(), ". ", kInPlaceWriteAdvice));
    }
  }
}

}  // namespace framelane
