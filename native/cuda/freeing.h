// Frees what the GPU may still be using, after waiting for it on a thread of its own.
#pragma once

#include <functional>
#include <memory>

#include "cuda/gpu.h"

namespace framelane {

// Once the result is gone and all earlier fences have passed, `release` runs with the GPU's context
// current. In a fork and at exit it never does.
std::shared_ptr<void> release_when_idle(const Gpu& gpu, std::function<void()> release);

// Waits, for some seconds at most, until all that is already due has been freed.
void wait_for_releases(const Gpu& gpu);

// No thread may be inside the driver when the process tears it down.
void leave_the_driver();

}  // namespace framelane
