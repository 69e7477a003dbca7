#include "os/link_thread.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "os/descriptor.h"

namespace framelane {
namespace {

using Action = std::function<void()>;
using TimerKey = std::pair<int64_t, uint64_t>;

// Never freed, since the thread outlives main().
struct State {
  std::recursive_mutex mutex;
  Descriptor epoll, timer;
  uint64_t last_id = 0;
  std::map<uint64_t, Action> watches;
  std::map<TimerKey, Action> timers;
  std::map<const Resident*, std::shared_ptr<Resident>> residents;
};

void lock_for_fork();
void unlock_after_fork();
void start_afresh();

State& state() {
  static State* const shared = [] {
    call_around_forks(lock_for_fork, unlock_after_fork, start_afresh);
    std::atexit([] {
      const LinkLock lock;
      for (const auto& resident : residents()) resident->leave_at_exit();
    });
    return new State;
  }();
  return *shared;
}

void lock_for_fork() {
  state().mutex.lock();
  for (const auto& entry : state().residents) {
    if (SpinLock* lock = entry.second->lock_for_forks()) lock->lock();
  }
}

void unlock_residents() {
  for (const auto& entry : state().residents) {
    if (SpinLock* lock = entry.second->lock_for_forks()) lock->unlock();
  }
}

void unlock_after_fork() {
  unlock_residents();
  state().mutex.unlock();
}

void start_afresh() {
  State& shared = state();
  unlock_residents();
  new (&shared.mutex) std::recursive_mutex;  // It knows its holder by a thread id that has changed.
  // The epoll is shared with the parent, so nothing is unregistered from it.
  shared.epoll.close();
  shared.timer.close();
  const auto watches = std::exchange(shared.watches, {});
  const auto timers = std::exchange(shared.timers, {});
  for (const auto& entry : std::exchange(shared.residents, {})) entry.second->abandon();
}

void set_next_timer() {
  if (state().timers.empty()) return;
  const int64_t due = state().timers.begin()->first.first;
  const itimerspec once{{}, {due / kSecond, due % kSecond}};
  timerfd_settime(state().timer.get(), TFD_TIMER_ABSTIME, &once, nullptr);
}

void perform(const Action& action) {
  try {
    action();
  } catch (const std::exception& error) {
    log_warning(concat("unexpected error on the link thread: ", error.what()));
  }
}

bool run_due_timer(int64_t now) {
  const LinkLock lock;
  auto& timers = state().timers;
  if (timers.empty() || timers.begin()->first.first > now) {
    set_next_timer();
    return false;
  }
  perform(timers.extract(timers.begin()).mapped());
  return true;
}

void serve(int epoll) {
  for (epoll_event events[64];;) {
    const int count = epoll_wait(epoll, events, 64, -1);
    for (int i = 0; i < count; ++i) {
      if (events[i].data.u64 == 0) {
        for (const int64_t now = now_ns(); run_due_timer(now);) {
        }
        continue;
      }
      const LinkLock lock;
      const auto found = state().watches.find(events[i].data.u64);
      // A copy, since the action may stop its own watch.
      if (found != state().watches.end()) perform(Action(found->second));
    }
  }
}

void add_to_epoll(int epoll, int fd, uint32_t events, uint64_t id) {
  epoll_event event{};
  event.events = events;
  event.data.u64 = id;
  checked(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
}

TimerKey add_timer(int64_t delay_ns, Action action) {
  require_link_thread();
  const TimerKey key{now_ns() + delay_ns, ++state().last_id};
  auto& timers = state().timers;
  timers.emplace(key, std::move(action));
  if (timers.begin()->first == key) set_next_timer();
  return key;
}

void log_to_stderr(const std::string& line) {
  std::fprintf(stderr, "framelane: %s\n", line.c_str());
}

std::atomic<void (*)(const std::string&)> log_handler{log_to_stderr};

}  // namespace

LinkLock::LinkLock() { state().mutex.lock(); }
LinkLock::~LinkLock() { state().mutex.unlock(); }

void require_link_thread() {
  if (state().epoll) return;
  Descriptor epoll(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create"));
  Descriptor timer(checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "timerfd_create"));
  add_to_epoll(epoll.get(), timer.get(), EPOLLIN | EPOLLET, 0);
  start_thread("framelane-link", [fd = epoll.get()] { serve(fd); });
  state().epoll = std::move(epoll);
  state().timer = std::move(timer);
}

void Watch::start(int fd, std::function<void()> on_readable) {
  stop();
  require_link_thread();
  add_to_epoll(state().epoll.get(), fd, EPOLLIN, ++state().last_id);
  fd_ = fd;
  id_ = state().last_id;
  state().watches.emplace(id_, std::move(on_readable));
}

void Watch::stop() {
  if (id_ != 0 && state().watches.erase(std::exchange(id_, 0)) > 0) {
    epoll_ctl(state().epoll.get(), EPOLL_CTL_DEL, fd_, nullptr);
  }
}

void Timer::start(int64_t delay_ns, std::function<void()> action) {
  stop();
  key_ = add_timer(delay_ns, [this, action = std::move(action)] {
    key_ = {};
    action();
  });
}

void Timer::stop() {
  if (is_running()) state().timers.erase(std::exchange(key_, {}));
}

void call_later(int64_t delay_ns, std::function<void()> action) {
  add_timer(delay_ns, std::move(action));
}

void add_resident(std::shared_ptr<Resident> resident) {
  state().residents[resident.get()] = resident;
}

void remove_resident(const Resident* resident) { state().residents.erase(resident); }

std::vector<std::shared_ptr<Resident>> residents() {
  std::vector<std::shared_ptr<Resident>> all;
  for (const auto& entry : state().residents) all.push_back(entry.second);
  return all;
}

void set_log_handler(void (*handler)(const std::string&)) {
  log_handler = handler ? handler : log_to_stderr;
}

void log_warning(const std::string& line) { log_handler.load()(line); }

}  // namespace framelane
