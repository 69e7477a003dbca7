// Private copies of frames for a reader that edits them, in buffers that are used again.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "os/memory.h"

namespace framelane {

class Copies : public std::enable_shared_from_this<Copies> {
 public:
  // A finished copy of `size` bytes that lie in `from`, on the same device. Its buffer comes back
  // when the last reference goes.
  std::shared_ptr<Region> make(const Region& from, const uint8_t* data, size_t size);
  // Frees the spare buffers, and keeps no more.
  void close();

 private:
  std::shared_ptr<Region> take_buffer(const Gpu* gpu, size_t size);
  void give_back(std::shared_ptr<Region> buffer);

  Birth birth_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Region>> spare_;
  bool is_closed_ = false;
};

}  // namespace framelane
