// One thread's wait on many readers.
#pragma once

#include <memory>
#include <vector>

#include "lane/reader.h"

namespace framelane {

using Readers = std::vector<std::shared_ptr<Reader>>;

// The indices of those that have a frame or have ended. None when the time is up.
std::vector<size_t> wait_for_any(const Readers& readers, Wait& wait);

// The same for readers that stay together, which makes sleeping cheaper. It also polls as a reader
// does. Nobody else may sleep on its readers. Safe from any thread.
class WaitSet {
 public:
  void add(std::shared_ptr<Reader> reader);
  void remove(const Reader& reader);

  // Empty when the time is up, and from interrupt() on.
  Readers wait(Wait& wait);
  void interrupt();
  void close();

 private:
  std::shared_ptr<const Readers> members();
  template <class Change>
  void change_members(Change change);

  Birth birth_;
  Waiter waiter_{-1};
  SpinLock lock_;
  std::shared_ptr<const Readers> members_ = std::make_shared<const Readers>();
  std::atomic<bool> is_interrupted_{false};
};

}  // namespace framelane
