// How one end of a lane sleeps.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "../protocol/atomics.h"
#include "spin_policy.h"
#include "system.h"

namespace framelane {

// An epoll that the peers' bells and a local bell make readable, so that a blocking call, asyncio
// and a wait on many readers all sleep the same way.
//
// To sleep: arm(), check for work, sleep() or watch the descriptor, disarm(). The caller serializes
// arm(), disarm() and close(). nudge() is safe from any thread.
//
// A ring wakes one thread, and sleepers may want different things. So only the first sleeper gets
// the epoll. Each later one gets an eventfd, which the first rings whenever it wakes.
class Waiter : public std::enable_shared_from_this<Waiter> {
 public:
  struct Ticket {
    bool first;
    int fd;  // Becomes readable on any news. -1 when closed, or out of descriptors.
  };

  explicit Waiter(int64_t spin_ns);
  Waiter(const Waiter&) = delete;
  ~Waiter();

  int fd() const { return epoll_fd_; }
  uint64_t nudges() const { return nudges_.load(); }

  // Tells sleepers that something changed in this process.
  void nudge();

  // For peers that cannot ring. From now on a timer ends each sleep: soon after a nudge or a change
  // of the word `progress`, which may be null, and later the longer it has been quiet.
  void poll_with_back_off(const uint64_t* progress);

  // `nap` is the shared word that tells peers to ring, or null when there is no peer.
  Ticket arm(uint64_t* nap);
  // Also takes the news off the descriptor, which a caller that watched it does with a timeout of
  // 0.
  static void sleep(Ticket ticket, int64_t timeout_ns);
  void disarm(uint64_t* nap, Ticket ticket);

  // The descriptors go when the first sleeper has left.
  void close();

  SpinPolicy spin;

 private:
  void set_timer();
  void close_descriptors();

  Birth birth_;
  Bell local_;
  int epoll_fd_;
  bool closing_ = false;
  uint64_t naps_ = 0;
  std::atomic<bool> has_sleeper_{false};
  std::vector<int> later_sleepers_;
  std::atomic<uint64_t> nudges_{0};
  int timer_fd_ = -1;
  const uint64_t* progress_ = nullptr;
  uint64_t activity_ = 0;
  int64_t active_ns_ = 0;
};

}  // namespace framelane
