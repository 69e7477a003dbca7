// One thread's wait on many readers.
#pragma once

#include <memory>
#include <vector>

#include "lane/reader.h"

namespace framelane {

using Readers = std::vector<std::shared_ptr<Reader>>;

// The last answer of one reader's is_ready(), which is far cheaper to check than to ask for again.
// For one thread at a time, which must call forget() after each frame that is taken.
class LastLook {
 public:
  bool is_ready(Reader& reader) {
    if (birth_.inherited()) return true;
    if (state_ == State::kIdle && !watched_.has_news()) return false;
    if (state_ == State::kReady && reader.nudges() == nudges_) return true;
    nudges_ = reader.nudges();
    const bool is_ready = reader.is_ready(&watched_);
    state_ = is_ready ? State::kReady : State::kIdle;
    return is_ready;
  }
  void forget() { state_ = State::kUnknown; }

 private:
  enum class State { kUnknown, kIdle, kReady };

  Birth birth_;
  State state_ = State::kUnknown;
  uint64_t nudges_ = 0;
  Reader::Watched watched_;
};

// The indices of those that have a frame or have ended. None when the time is up.
std::vector<size_t> wait_for_any(const std::vector<Reader*>& readers, Wait& wait);
// The same for a caller that has just found none ready.
std::vector<size_t> sleep_until_any(const std::vector<Reader*>& readers, Wait& wait);

// The same for readers that stay together, which makes sleeping cheaper. It also polls as a reader
// does. Nobody else may sleep on its readers. Safe from any thread.
class WaitSet {
 public:
  void add(std::shared_ptr<Reader> reader);
  void remove(const Reader& reader);

  // Empty when the time is up, once after wake(), and from interrupt() on.
  Readers wait(Wait& wait);
  void wake();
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
  std::atomic<bool> is_interrupted_{false}, is_woken_{false};
};

}  // namespace framelane
