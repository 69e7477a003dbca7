// How one end of a lane waits: it polls, and then sleeps until it is rung.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <vector>

#include "os/descriptor.h"
#include "os/spin_policy.h"
#include "os/thread.h"

namespace framelane {

// Makes `epoll_fd` readable on each ring. The epoll's owner gets no hold on the bell, so it has no
// way to make a ring block.
void connect_bell(int bell_fd, int epoll_fd);

// An eventfd that an edge-triggered epoll watches. Nobody reads it.
class Bell {
 public:
  static Descriptor create();

  explicit Bell(Descriptor file = {}) : fd_(file.release()) {}  // Without one it is silent.
  Bell(const Bell&) = delete;
  ~Bell() { close(); }

  void connect(int epoll_fd) { connect_bell(fd_, epoll_fd); }
  void ring();  // Safe in a signal handler.
  void close();

 private:
  Birth birth_;
  std::atomic<int> fd_;
  std::atomic<uint32_t> ringers_{0};
};

// An epoll that the peers' bells and a local bell make readable, so that a blocking call, an event
// loop and a wait on many readers all sleep the same way. Safe from any thread.
//
// To sleep: arm(), check for work, sleep() or watch the descriptor, disarm().
//
// A ring wakes one thread, and sleepers may want different things. So only the first sleeper gets
// the epoll. Each later one gets an eventfd, which the first rings whenever it wakes.
class Waiter {
 public:
  struct Ticket {
    bool first;
    int fd;  // Becomes readable on any news. -1 when closed, or out of descriptors.
  };

  // A negative `spin_ns` adapts.
  explicit Waiter(int64_t spin_ns);
  Waiter(const Waiter&) = delete;

  int fd() const { return epoll_.get(); }
  uint64_t nudges() const { return nudges_.load(); }

  // Tells sleepers that something changed in this process. Safe in a signal handler.
  void nudge() {
    ++nudges_;
    if (has_sleeper_.load()) local_.ring();
  }

  // For peers that cannot ring. From now on a timer ends each sleep: soon after a nudge or a change
  // of the word `progress`, which may be null, and later the longer it has been quiet.
  void poll_with_back_off(const uint64_t* progress);
  void expect_gpu(bool on_gpu) { expects_gpu_.store(on_gpu, std::memory_order_relaxed); }

  // `nap` is the shared word that tells peers to ring, or null when there is no peer.
  Ticket arm(uint64_t* nap);
  // Also takes the news off the descriptor, which a caller that watched it does with a timeout of
  // 0.
  static void sleep(Ticket ticket, int64_t timeout_ns);
  void disarm(uint64_t* nap, Ticket ticket);

  // The descriptors go when the first sleeper has left.
  void close();

 private:
  friend class Wait;

  void set_timer();
  void close_descriptors();

  Birth birth_;
  SpinLock lock_;
  Descriptor epoll_, timer_;
  Bell local_;
  bool closing_ = false;
  uint64_t naps_ = 0;
  std::atomic<bool> has_sleeper_{false};
  std::vector<int> later_sleepers_;
  std::atomic<uint64_t> nudges_{0};
  const uint64_t* progress_ = nullptr;
  uint64_t activity_ = 0;
  int64_t active_ns_ = 0;

  const int64_t spin_ns_;
  std::atomic<bool> expects_gpu_{false};
  SpinLock policy_lock_;  // One wait at a time learns, and the others start from scratch.
  SpinPolicy policy_;
};

// What a binding does around the slow parts of a call.
class Caller {
 public:
  // Runs work that takes long, and calls nothing of the binding's. Python frees the GIL meanwhile.
  virtual void run_slowly(const std::function<void()>& work) { work(); }
  // Throws to end a wait.
  virtual void check_interrupt() {}
  // May free drafts and frames, and tries harder as `attempt` grows from 0. False when it is done.
  virtual bool collect_garbage(int /*attempt*/) { return false; }

 protected:
  ~Caller() = default;
};

template <class Work>
void run_slowly(Caller& caller, Work work) {
  caller.run_slowly(std::ref(work));
}

inline constexpr int64_t kForever = INT64_MAX;

// The waiting of one blocking call.
class Wait {
 public:
  Wait(Caller& caller, int64_t timeout_ns) : caller(caller), timeout_ns(timeout_ns) {}
  Wait(const Wait&) = delete;
  ~Wait() {
    if (policy_lock_) policy_lock_->unlock();
  }

  // Returns when `has_news` holds, or sooner: the caller looks again. False once the time is up.
  template <class HasNews>
  bool until(Waiter& waiter, uint64_t* nap, HasNews has_news) {
    return until(waiter, nap, has_news, [](bool) {});
  }

  // `around_sleep` is called with true before each sleep, and with false after it.
  template <class HasNews, class AroundSleep>
  bool until(Waiter& waiter, uint64_t* nap, HasNews has_news, AroundSleep around_sleep) {
    const int64_t left = next_slice_ns();
    if (left == 0) return false;
    if (!policy_) borrow_policy(waiter);
    const int64_t waited = now_ - start_ns_, doze_left = policy_->doze_ns() - waited;
    if (doze_left <= 0 && polling_since_ns_ == 0) polling_since_ns_ = now_;
    const int64_t spin = std::min(policy_->budget_ns() - (now_ - polling_since_ns_), left);
    if (doze_left > 0 || spin <= 0) {
      slept_ = doze_left <= 0;
      const int64_t sleep_ns = slept_ ? left : std::min(doze_left, left);
      caller.check_interrupt();
      around_sleep(true);
      const Waiter::Ticket ticket = waiter.arm(nap);
      if (!has_news()) run_slowly(caller, [&] { Waiter::sleep(ticket, sleep_ns); });
      waiter.disarm(nap, ticket);
      around_sleep(false);
    } else if (waited < kQuickNs && poll(now_ + std::min(spin, kQuickNs), has_news)) {
      return true;
    } else {
      caller.check_interrupt();
      run_slowly(caller, [&] { poll(now_ + spin, has_news); });
    }
    caller.check_interrupt();
    return true;
  }

  // For a wait that is not for a frame.
  void never_poll() { policy_ = &own_policy_.emplace(0); }

  // How long the next sleep may last. 0 once the time is up.
  int64_t next_slice_ns();

  // The wait got what it wanted.
  void succeeded() {
    if (policy_) learn();
  }

  Caller& caller;
  const int64_t timeout_ns;

 private:
  // Handing the GIL over and back takes longer than the shortest waits do.
  static constexpr int64_t kQuickNs = 3'000;

  template <class HasNews>
  static bool poll(int64_t until_ns, HasNews has_news) {
    do {
      for (int i = 0; i < 16; ++i) {
        if (has_news()) return true;
        cpu_relax();
      }
    } while (now_ns() < until_ns);
    return false;
  }

  void borrow_policy(Waiter& waiter);
  void learn();

  int64_t start_ns_ = 0, now_ = 0;
  int64_t polling_since_ns_ = 0;
  bool slept_ = false;  // After polling.
  SpinPolicy* policy_ = nullptr;
  SpinLock* policy_lock_ = nullptr;
  std::optional<SpinPolicy> own_policy_;
};

}  // namespace framelane
