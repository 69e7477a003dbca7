// A memcpy for frames: large ones bypass the cache and are shared between threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace framelane {

// Below this, a copy is over sooner than the GIL could be handed to another thread.
inline constexpr size_t kLongCopy = 64 << 10;

// When it returns, a release store makes every byte visible.
void copy_frame(void* to, const void* from, size_t size);

// Puts the `size` bytes at each address one after another. It uses this thread alone, for callers
// that have a process on each core.
void copy_rows(void* to, const std::vector<uintptr_t>& rows, size_t size);

}  // namespace framelane
