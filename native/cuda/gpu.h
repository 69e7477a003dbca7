// The GPUs of this process, and what the driver's failures mean.
#pragma once

#include <array>
#include <atomic>
#include <string>

#include "protocol/error.h"

namespace framelane {

using GpuUuid = std::array<uint8_t, 16>;

// One device, with its primary context, which the CUDA runtime and so torch and CuPy share. It
// lasts as long as the process.
class Gpu {
 public:
  // These throw kDevice.
  static const Gpu& by_ordinal(int ordinal);
  // Ordinals differ between processes, and UUIDs do not.
  static const Gpu& by_uuid(const GpuUuid& uuid);
  // The one that this thread has chosen, as with cudaSetDevice, or the first.
  static const Gpu& current();

  // These make no context.
  static int count();
  static GpuUuid uuid_of(int ordinal);

  std::string name() const { return concat("cuda:", ordinal); }

  int ordinal;
  int device;
  GpuUuid uuid;
  void* context;
};

// As nvidia-smi prints it.
std::string format_uuid(const GpuUuid& uuid);

// Both may be called with no GPU.
inline void* context_of(const Gpu* gpu) { return gpu ? gpu->context : nullptr; }
inline std::string device_name(const Gpu* gpu) { return gpu ? gpu->name() : "cpu"; }

std::string status_name(int status);
Error gpu_error(int status);
inline void check_gpu(int status) {
  if (status != 0) throw gpu_error(status);
}

inline constexpr char kRestartAdvice[] =
    "After a fault in a kernel, only restarting this process makes the GPU usable again.";
inline constexpr char kInPlaceWriteAdvice[] =
    "This process held a frame of a GPU lane at the time, so a likely cause is an in-place write "
    "to it, such as tensor.add_(1), or donating it to JAX. They are read-only: edit a clone.";

// A fault keeps its frame in this count for good.
extern std::atomic<uint32_t> gpu_frames_in_use;
extern std::atomic<bool> gpu_frame_faulted;

// Logs the likely cause, once. The error itself usually comes from a library that cannot know it.
void explain_fault();

}  // namespace framelane
