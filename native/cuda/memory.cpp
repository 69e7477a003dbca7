#include "cuda/memory.h"

#include <fcntl.h>

#include "cuda/driver.h"
#include "cuda/freeing.h"
#include "os/headroom.h"
#include "os/link_thread.h"
#include "os/waiter.h"
#include "protocol/arrays.h"

namespace framelane {
namespace {

constexpr int kDescriptorHandle = 1;
constexpr unsigned kForEveryGpu = 1, kReadOnly = 8;

// So many sizes share a reservation of addresses, which is the slow part of a guess.
constexpr size_t kGuesses = 512;

// The mapping and the descriptor each keep the memory without it.
struct Allocation {
  Allocation() = default;
  Allocation(const Allocation&) = delete;
  ~Allocation() {
    if (handle) driver().release_memory(handle);
  }
  uint64_t handle = 0;
};

AllocationProperties properties_for(const Gpu& gpu) {
  AllocationProperties properties;
  properties.location.ordinal = gpu.ordinal;
  return properties;
}

size_t total_memory(const Gpu& gpu) {
  size_t total = 0;
  check_gpu(driver().total_memory(&total, gpu.device));
  return total;
}

void allocate(const Gpu& gpu, size_t size, Allocation& allocation) {
  const AllocationProperties properties = properties_for(gpu);
  if (size <= total_memory(gpu)) {
    int status = driver().create_memory(&allocation.handle, size, &properties, 0);
    if (status == kGpuOutOfMemory) {
      wait_for_releases(gpu);
      status = driver().create_memory(&allocation.handle, size, &properties, 0);
    }
    if (status != kGpuOutOfMemory) return check_gpu(status);
  }
  size_t free = 0, total = 0;
  check_gpu(driver().free_and_total_memory(&free, &total));
  throw Error(ErrorKind::kLimitExceeded, size, " bytes of memory are needed, but only ", free,
              " are left on ", gpu.name(), ". Use smaller frames, or hold fewer.");
}

// None when the block has none of the sizes from `smallest` to `largest`.
std::optional<GpuRegion::Extent> map(const Allocation& allocation, size_t smallest, size_t largest,
                                     size_t step) {
  uint8_t* base = nullptr;
  const int status = driver().reserve_addresses(&base, largest, 0, nullptr, 0);
  if (status == kGpuOutOfMemory) {
    throw Error(ErrorKind::kLimitExceeded, largest,
                " bytes of address space are needed for GPU memory. Raise it with ulimit -v.");
  }
  check_gpu(status);
  for (size_t size = smallest; size <= largest; size += step) {
    if (driver().map_memory(base, size, 0, allocation.handle, 0) == kGpuSuccess) {
      return GpuRegion::Extent{base, size, largest};
    }
  }
  driver().free_addresses(base, largest);
  return std::nullopt;
}

// If it fails, copies are only slower.
void pin(HostRegion& region, const Gpu& gpu) try {
  const auto pinned = std::make_shared<Mapping>(&region.mapping);
  const InContext current(gpu.context);
  const int status = driver().pin(pinned->first_page(), pinned->mapped_size(),
                                  kForEveryGpu | (region.writable ? 0 : kReadOnly));
  if (status != kGpuSuccess) throw Error(ErrorKind::kDevice, status_name(status));
  region.pin = release_when_idle(gpu, [pinned] { driver().unpin(pinned->first_page()); });
  region.pinned_address = pinned->as<uint8_t>();
} catch (const Error& error) {
  log_warning(concat("could not pin ", region.size, " bytes (", error.what(),
                     "), so copies with the GPU are slower"));
}

}  // namespace

size_t granularity(const Gpu& gpu) {
  constexpr int kSupportsDescriptors = 103, kMinimum = 0;
  int is_supported = 0;
  check_gpu(driver().device_attribute(&is_supported, kSupportsDescriptors, gpu.device));
  if (!is_supported) {
    throw Error(ErrorKind::kDevice, gpu.name(),
                " cannot share its memory between processes. Write to a host lane, and read it "
                "with device=\"cuda\".");
  }
  const AllocationProperties properties = properties_for(gpu);
  size_t size = 0;
  check_gpu(driver().granularity(&size, &properties, kMinimum));
  return size;
}

std::shared_ptr<GpuRegion> GpuRegion::create(const Gpu& gpu, size_t size, Descriptor& file) {
  const size_t whole = round_up(size, granularity(gpu));
  const InContext current(gpu.context);
  check_gpu(current.status());
  Allocation allocation;
  allocate(gpu, whole, allocation);
  int fd = -1;
  const int status = driver().export_memory(&fd, allocation.handle, kDescriptorHandle, 0);
  if (status != kGpuSuccess) Bell::create();  // The status does not say that no fd was left.
  check_gpu(status);
  Descriptor exported(fd);
  checked(fcntl(fd, F_SETFD, FD_CLOEXEC), "fcntl");
  const auto extent = map(allocation, whole, whole, whole);
  if (!extent) {
    throw Error(ErrorKind::kDevice, gpu.name(), " could not map ", whole,
                " bytes of its own memory");
  }
  auto region = std::make_shared<GpuRegion>(gpu, *extent, 0, size, true);
  file = std::move(exported);
  return region;
}

std::shared_ptr<GpuRegion> GpuRegion::open(const Gpu& gpu, int fd, size_t size, uint64_t offset,
                                           bool writable) {
  const size_t step = granularity(gpu), total = total_memory(gpu) / step * step;
  const InContext current(gpu.context);
  check_gpu(current.status());
  Allocation allocation;
  if (const int status = driver().import_memory(&allocation.handle, fd, kDescriptorHandle)) {
    throw Error(ErrorKind::kInvalid, "the descriptor is not a block of GPU memory (",
                status_name(status), ")");
  }
  AllocationProperties properties;
  check_gpu(driver().properties_of_memory(&properties, allocation.handle));
  if (properties.location.ordinal != gpu.ordinal) {
    throw Error(ErrorKind::kInvalid, "the block is on cuda:", properties.location.ordinal,
                ", not on ", gpu.name());
  }
  // A block maps only whole, and no call tells its size. The first guess is right unless the caller
  // wants only a part of it.
  size_t smallest = size <= total && offset <= total ? round_up(offset + size, step) : SIZE_MAX;
  for (size_t count = 1; smallest <= total; smallest += count * step, count = kGuesses) {
    const size_t largest = std::min(smallest + (count - 1) * step, total);
    if (const auto extent = map(allocation, smallest, largest, step)) {
      return std::make_shared<GpuRegion>(gpu, *extent, offset, size, writable);
    }
  }
  throw Error(ErrorKind::kInvalid, size, " bytes at offset ", offset, " lie outside the block");
}

GpuRegion::GpuRegion(const Gpu& gpu, Extent extent, uint64_t offset, size_t size, bool writable)
    : Region(extent.base + offset, size, &gpu),
      extent_(extent),
      unmapping_(release_when_idle(gpu, [extent] {
        driver().unmap_memory(extent.base, extent.mapped);
        driver().free_addresses(extent.base, extent.reserved);
      })) {
  check_gpu(grant(gpu, writable));
}

bool GpuRegion::share_with(const Gpu& peer) {
  std::lock_guard lock(peers_mutex_);
  if (peers_.count(peer.ordinal) == 0) {
    int is_reachable = 0;
    check_gpu(driver().can_access_peer(&is_reachable, peer.device, gpu->device));
    peers_[peer.ordinal] = is_reachable && grant(peer, false) == kGpuSuccess;
  }
  return peers_[peer.ordinal];
}

int GpuRegion::grant(const Gpu& to, bool writable) {
  const InContext current(gpu->context);
  MemoryAccess access{{}, writable ? MemoryAccess::kReadWrite : MemoryAccess::kRead};
  access.location.ordinal = to.ordinal;
  return driver().set_access(extent_.base, extent_.mapped, &access, 1);
}

std::shared_ptr<Region> allocate_pinned(const Gpu& gpu, size_t size) {
  struct PinnedRegion : Region {
    using Region::Region;
    std::shared_ptr<void> freeing;
  };
  require_headroom(size);
  void* address = nullptr;
  const InContext current(gpu.context);
  check_gpu(driver().allocate_pinned(&address, size, kForEveryGpu));
  const auto region = std::make_shared<PinnedRegion>(static_cast<uint8_t*>(address), size, nullptr);
  region->freeing = release_when_idle(gpu, [address] { driver().free_pinned(address); });
  return region;
}

uint8_t* pinned_address(Region& region, const Gpu& gpu, const uint8_t* view) {
  auto* const host = dynamic_cast<HostRegion*>(&region);
  const uint8_t* const shared = host ? host->shared_address(view) : nullptr;
  if (!shared) return nullptr;
  if (!host->has_tried_pinning && !host->has_tried_pinning.exchange(true)) pin(*host, gpu);
  uint8_t* const pinned = host->pinned_address;
  return pinned ? pinned + (shared - host->address) : nullptr;
}

}  // namespace framelane
