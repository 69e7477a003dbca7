// A memcpy for frames: large ones bypass the cache and are shared between threads.
#pragma once

#include <cstddef>

namespace framelane {

// Below this, a copy is over sooner than the GIL could be handed to another thread.
inline constexpr size_t kLongCopy = 64 << 10;

// When it returns, a release store makes every byte visible.
void copy_frame(void* to, const void* from, size_t size);

}  // namespace framelane
