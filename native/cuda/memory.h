// GPU memory behind a file descriptor, and host memory that a GPU can reach.
#pragma once

#include <map>
#include <mutex>

#include "cuda/gpu.h"
#include "os/memory.h"

namespace framelane {

// The size of the smallest block.
size_t granularity(const Gpu& gpu);

// A mapping of a VMM allocation, which lives until its last mapping goes, in any process.
class GpuRegion : public Region {
 public:
  static std::shared_ptr<GpuRegion> create(const Gpu& gpu, size_t size, Descriptor& file);
  // Throws kInvalid unless `fd` is a block of `gpu` that holds the range.
  static std::shared_ptr<GpuRegion> open(const Gpu& gpu, int fd, size_t size, uint64_t offset,
                                         bool writable);

  struct Extent {
    uint8_t* base;
    size_t mapped, reserved;
  };
  // Takes over the mapping.
  GpuRegion(const Gpu& gpu, Extent extent, uint64_t offset, size_t size, bool writable);

  // Lets another GPU read the region directly. False where the driver does not allow it.
  bool share_with(const Gpu& peer);

 private:
  int grant(const Gpu& to, bool writable);

  Extent extent_;
  std::shared_ptr<void> unmapping_;
  std::mutex peers_mutex_;
  std::map<int, bool> peers_;
};

// Private host memory that is pinned for every GPU.
std::shared_ptr<Region> allocate_pinned(const Gpu& gpu, size_t size);

// Where a GPU finds the bytes of `view` pinned, or null. The first call pins the whole region.
//
// That is another address than the one which users see. Their asynchronous copies would otherwise
// return before they are done, and a fork would lose the pages.
uint8_t* pinned_address(Region& region, const Gpu& gpu, const uint8_t* view);

}  // namespace framelane
