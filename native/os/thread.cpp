#include "os/thread.h"

#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <system_error>
#include <thread>

#include "protocol/checksum.h"
#include "protocol/error.h"

namespace framelane {

uint32_t fork_count = 0;
std::atomic<uint32_t> forks_begun{0};

namespace {

// In the child, handlers run in the order of their registration. So this one must be the first.
bool count_forks() {
  static const int status = pthread_atfork([] { ++forks_begun; }, nullptr, [] { ++fork_count; });
  return status == 0;
}
[[maybe_unused]] const bool is_counting_forks = count_forks();

}  // namespace

void call_around_forks(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  count_forks();
  pthread_atfork(before, in_parent, in_child);
}

void sleep_ns(int64_t duration) {
  const timespec time{duration / kSecond, duration % kSecond};
  nanosleep(&time, nullptr);
}

uint64_t random_token() {
  static std::atomic<int64_t> count{0};
  const int64_t changing[] = {++count, getpid(), now_ns(), now_ns(CLOCK_REALTIME)};
  const uint64_t from_kernel = checksum(reinterpret_cast<void*>(getauxval(AT_RANDOM)), 16);
  return checksum(changing, sizeof changing, from_kernel) >> 2 | 1;
}

pid_t thread_id() {
  thread_local struct {
    pid_t id;
    uint32_t fork_count;
  } known{};
  if (known.id == 0 || known.fork_count != fork_count) {
    known = {static_cast<pid_t>(syscall(SYS_gettid)), fork_count};
  }
  return known.id;
}

bool is_thread_alive(pid_t id) {
  return syscall(SYS_tgkill, getpid(), id, 0) == 0 || errno != ESRCH;
}

void start_thread(const char* name, std::function<void()> body) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // The new thread inherits it.
  try {
    std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    }).detach();
  } catch (const std::system_error& error) {
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    throw Error(ErrorKind::kLimitExceeded, "framelane needs a thread (", error.what(),
                "). Check ulimit -u and ulimit -v.");
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

// It sleeps in the end, so that a holder of lower priority gets to run.
void SpinLock::lock_slowly() {
  for (unsigned turn = 0; is_locked_.load(std::memory_order_relaxed) || !try_lock(); ++turn) {
    if (turn < 100) {
      cpu_relax();
    } else if (turn < 120) {
      sched_yield();
    } else {
      sleep_ns(50'000);
    }
  }
}

}  // namespace framelane
