// The clock, forks, threads and a lock for the per-frame path.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <ctime>
#include <functional>

namespace framelane {

inline constexpr int64_t kMillisecond = 1'000'000, kSecond = 1000 * kMillisecond;

inline int64_t now_ns(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

void sleep_ns(int64_t duration);

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Never 0, and unlike any before a reboot. It never waits for entropy.
uint64_t random_token();

// Grows by one in the child of every fork.
extern uint32_t fork_count;
// Grows by one before every fork. If it has changed, a child may have the views that we had then.
extern std::atomic<uint32_t> forks_begun;

// Tells whether its owner was made in a parent process, whose locks and pages are not ours.
class Birth {
 public:
  bool inherited() const { return count_ != fork_count; }

 private:
  uint32_t count_ = fork_count;
};

// Has these called around every fork, from after the counts above have changed.
void call_around_forks(void (*before)(), void (*in_parent)(), void (*in_child)());

// The kernel's id of the calling thread. Only a thread's first call asks the kernel.
pid_t thread_id();
// Whether that thread of this process has yet to end.
bool is_thread_alive(pid_t id);

// Starts a detached thread that takes no signals, so that Ctrl-C reaches a thread that can act.
void start_thread(const char* name, std::function<void()> body);

// For short sections. Unlocking is a plain store, which makes it half as dear as a mutex.
class SpinLock {
 public:
  void lock() {
    if (!try_lock()) lock_slowly();
  }
  bool try_lock() { return !is_locked_.exchange(true, std::memory_order_acquire); }
  void unlock() { is_locked_.store(false, std::memory_order_release); }

 private:
  void lock_slowly();

  std::atomic<bool> is_locked_{false};
};

}  // namespace framelane
