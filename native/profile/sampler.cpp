// The ticks of the stack sampler. Python could neither look at a thread before it takes the GIL
// from it, nor walk another thread's frames with no collection or switch in between.

#include <fcntl.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <map>
#include <random>
#include <vector>

#include "os/thread.h"
#include "python/support.h"

namespace framelane {
namespace {

constexpr size_t kMaxFrames = 256;
constexpr size_t kMaxStacks = 4096;
constexpr int64_t kLongestWaitForCpuNs = 100'000'000;
constexpr int64_t kThreadStartNs = 500'000;  // More CPU time than it takes a thread to start.

std::atomic<uint32_t> is_woken{0};

void wake() {
  is_woken = 1;
  syscall(SYS_futex, &is_woken, FUTEX_WAKE_PRIVATE, 1);
}

// False if `wake` cut it short.
bool sleep_until(int64_t deadline_ns) {
  const timespec deadline{deadline_ns / kSecond, deadline_ns % kSecond};
  while (!is_woken.exchange(0)) {
    if (now_ns() >= deadline_ns) return true;
    syscall(SYS_futex, &is_woken, FUTEX_WAIT_BITSET_PRIVATE, 0, &deadline, nullptr,
            FUTEX_BITSET_MATCH_ANY);
  }
  return false;
}

// Or a busy thread on the same CPU would run on until it blocks, and be seen only there.
void ask_for_prompt_wakeups() {
  prctl(PR_SET_TIMERSLACK, 1000);
  struct {  // The kernel's sched_attr, which an older libc lacks.
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice, priority;
    uint64_t slice_ns, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  attributes.slice_ns = 100'000;  // Since Linux 6.12 a short slice goes first, at no privilege.
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

// The kernel names a thread's CPU clock after the thread.
int thread_of(clockid_t clock) { return ~(clock >> 3); }

int64_t cpu_ns(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

// Asked of a thread that has run lately, which is also the answer where /proc is hidden.
bool is_runnable(int thread) {
  char text[64];
  std::snprintf(text, sizeof text, "/proc/self/task/%d/stat", thread);
  const int fd = open(text, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return true;
  text[std::max<ssize_t>(read(fd, text, sizeof text - 1), 0)] = 0;
  close(fd);
  const char* end_of_name = std::strrchr(text, ')');
  return end_of_name && end_of_name[2] == 'R';
}

// A Python built against an old libc, as conda's are, has no os.memfd_create.
long create_file() {
  const long fd = syscall(SYS_memfd_create, "profile", MFD_CLOEXEC);
  if (fd < 0) owned(PyErr_SetFromErrno(PyExc_OSError));
  return fd;
}

// Belongs to the thread that made it.
class StackSampler {
 public:
  explicit StackSampler(int64_t interval_ns) : interval_ns_(interval_ns) {
    ask_for_prompt_wakeups();
    for_each_thread([&](clockid_t clock, nb::handle) { threads_[clock].cpu_ns = cpu_ns(clock); });
    due_ns_ = now_ns() + next_gap();
  }

  // Until `wake`, the first tick after `end_ns`, or one that finds a new thread.
  void run(int64_t end_ns) {
    found_new_thread_ = false;
    for (bool is_due = true; is_due && !found_new_thread_ && now_ns() < end_ns;) {
      without_gil([&] {
        if ((is_due = sleep_until(due_ns_))) look_at_threads();
      });
      if (is_due) tick();
    }
  }

  // Shares the ticks that happened out by weight, so that every sample stands for the same time.
  nb::tuple drain() {
    const int64_t ticks = std::exchange(ticks_, 0), weights = std::exchange(weights_, 0);
    int64_t rest = weights / 2;
    const auto samples = [&](int64_t weight) {
      rest = rest % weights + weight * ticks;
      return rest / weights;
    };
    nb::list rows;
    for (const auto& [stack, count] : std::exchange(counts_, {})) {
      const int64_t running = samples(count.running), waiting = samples(count.waiting);
      if (running || waiting)
        rows.append(nb::make_tuple(stack.first, count.codes, running, waiting));
    }
    return nb::make_tuple(rows, ticks, std::exchange(lost_, 0));
  }

 private:
  struct Thread {
    int64_t cpu_ns = 0;
    bool is_running = false;
  };
  struct Count {
    nb::list codes;
    int64_t running = 0;
    int64_t waiting = 0;
  };
  using Stack = std::pair<int, std::vector<PyCodeObject*>>;

  int64_t next_gap() { return interval_ns_ / 2 + static_cast<int64_t>(random_() % interval_ns_); }

  void look_at_threads() {
    for (auto& [clock, thread] : threads_) {
      const int64_t before = std::exchange(thread.cpu_ns, cpu_ns(clock));
      const bool may_run = thread.is_running || thread.cpu_ns != before;
      // The clock of a thread that is on a CPU moves, which is far cheaper to see than /proc.
      thread.is_running =
          may_run && (cpu_ns(clock) > thread.cpu_ns || is_runnable(thread_of(clock)));
    }
  }

  // A thread that has a frame is alive, since it cannot leave that frame without the GIL.
  template <class Visit>
  void for_each_thread(Visit visit) {
    if (kIsFreeThreaded) return;  // Nothing would hold the threads still. The ticks go on.
    // A collection could run finalizers, and so let the threads move on under our feet.
    struct Pause {
      const bool was_enabled = PyGC_Disable();
      ~Pause() { was_enabled ? PyGC_Enable() : 0; }
    } const pause;
    for (const auto& [ident, frame] : nb::cast<nb::dict>(call(current_frames_))) {
      const auto thread = nb::cast<pthread_t>(ident);
      clockid_t clock;
      if (thread != pthread_self() && pthread_getcpuclockid(thread, &clock) == 0)
        visit(clock, frame);
    }
  }

  void tick() {
    // A long call that keeps the GIL is seen once, as it returns, and stands for the ticks missed.
    int64_t weight = 0;
    for (const int64_t now = now_ns(); due_ns_ <= now; due_ns_ += next_gap()) ++weight;
    std::map<clockid_t, Thread> alive;
    for_each_thread([&](clockid_t clock, nb::handle frame) {
      const auto known = threads_.find(clock);
      Thread& thread = alive[clock];
      if (known != threads_.end()) {
        thread = known->second;
      } else {
        found_new_thread_ = true;
        thread.cpu_ns = cpu_ns(clock);
        thread.is_running = thread.cpu_ns > kThreadStartNs;
      }
      const int64_t used = weight > 1 ? cpu_ns(clock) - thread.cpu_ns : 0;
      // It may have been next in line for the GIL when it was looked at, and kept it since.
      thread.is_running |= used > interval_ns_;
      // Little more than it has used, in case the whole process was stopped.
      const int64_t most = (used + kLongestWaitForCpuNs) / interval_ns_;
      const int64_t running = thread.is_running ? std::min(weight, most) : 0;
      count(thread_of(clock), frame, running, weight - running);
    });
    threads_.swap(alive);
    ++ticks_;
    weights_ += weight;
  }

  void count(int thread, nb::handle innermost, int64_t running, int64_t waiting) {
    auto& codes = stack_.second;
    stack_.first = thread;
    codes.clear();
    for (nb::object held = nb::borrow(innermost); held && codes.size() < kMaxFrames;) {
      auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
      codes.push_back(PyFrame_GetCode(frame));
      Py_DECREF(codes.back());  // Its frame keeps it.
      held = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
    }
    if (counts_.size() >= kMaxStacks && !counts_.count(stack_)) {
      ++lost_;
      return;
    }
    const auto [place, is_new] = counts_.try_emplace(stack_);
    for (auto code = codes.rbegin(); is_new && code != codes.rend(); ++code) {
      place->second.codes.append(nb::handle(reinterpret_cast<PyObject*>(*code)));
    }
    place->second.running += running;
    place->second.waiting += waiting;
  }

  const nb::object current_frames_ = nb::module_::import_("sys").attr("_current_frames");
  const int64_t interval_ns_;
  std::minstd_rand random_{static_cast<uint32_t>(now_ns())};
  bool found_new_thread_ = false;
  int64_t due_ns_ = 0;
  int64_t ticks_ = 0;
  int64_t weights_ = 0;
  int64_t lost_ = 0;
  std::map<clockid_t, Thread> threads_;
  std::map<Stack, Count> counts_;
  Stack stack_;
};

}  // namespace

void bind_sampler(Module& module) {
  Class<StackSampler>(module, "StackSampler")
      .def(nb::init<int64_t>())
      .def("run", &StackSampler::run)
      .def("drain", &StackSampler::drain);
  module.def("wake_sampler", wake);
  module.def("create_chunk_file", create_file);
}

}  // namespace framelane
