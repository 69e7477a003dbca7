#include "lane/copies.h"

#include <algorithm>
#include <map>

#include "cuda/driver.h"
#include "cuda/memory.h"
#include "os/copy.h"
#include "protocol/arrays.h"

namespace framelane {
namespace {

constexpr size_t kMaxSpare = 4;

// It neither waits for the user's kernels, nor disturbs their graph captures.
void* copy_stream(const Gpu& gpu) {
  static std::mutex mutex;
  static auto& streams = *new std::map<const Gpu*, void*>;  // Never freed: threads outlive main().
  std::lock_guard lock(mutex);
  void*& stream = streams[&gpu];
  if (!stream) check_gpu(driver().create_stream(&stream, kNonBlocking));
  return stream;
}

}  // namespace

std::shared_ptr<Region> Copies::make(const Region& from, const uint8_t* data, size_t size) {
  struct Lent : Region {
    Lent(std::shared_ptr<Copies> home, std::shared_ptr<Region> taken)
        : Region(taken->address, taken->size, taken->gpu), home(home), buffer(std::move(taken)) {}
    ~Lent() override { home->give_back(std::move(buffer)); }
    std::shared_ptr<Copies> home;
    std::shared_ptr<Region> buffer;
  };
  const auto copy = std::make_shared<Lent>(shared_from_this(), take_buffer(from.gpu, size));
  if (!from.gpu) {
    copy_frame(copy->address, data, size);
  } else if (size > 0) {
    const InContext current(from.gpu->context);
    void* const stream = copy_stream(*from.gpu);
    check_gpu(driver().copy_within(copy->address, data, size, stream));
    check_gpu(driver().synchronize_stream(stream));
  }
  return copy;
}

std::shared_ptr<Region> Copies::take_buffer(const Gpu* gpu, size_t size) {
  const size_t wanted = round_up(std::max<size_t>(size, 1), gpu ? granularity(*gpu) : 4096);
  {
    std::lock_guard lock(mutex_);
    const auto fits = [&](const auto& spare) {
      return spare->gpu == gpu && wanted <= spare->size && spare->size <= 2 * wanted;
    };
    // The one used last is the likeliest to be cached.
    if (const auto found = std::find_if(spare_.rbegin(), spare_.rend(), fits);
        found != spare_.rend()) {
      auto buffer = std::move(*found);
      spare_.erase(std::next(found).base());
      return buffer;
    }
  }
  Descriptor unshared;
  return gpu ? GpuRegion::create(*gpu, wanted, unshared) : allocate_private(wanted);
}

void Copies::give_back(std::shared_ptr<Region> buffer) {
  if (birth_.inherited()) return;  // A thread of the parent may hold the lock.
  std::lock_guard lock(mutex_);
  if (is_closed_) return;
  spare_.push_back(std::move(buffer));
  if (spare_.size() > kMaxSpare) spare_.erase(spare_.begin());
}

void Copies::close() {
  if (birth_.inherited()) return;
  std::lock_guard lock(mutex_);
  is_closed_ = true;
  spare_.clear();
}

}  // namespace framelane
