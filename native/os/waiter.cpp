#include "os/waiter.h"

#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <mutex>
#include <utility>

#include "protocol/atomics.h"

namespace framelane {

void connect_bell(int bell_fd, int epoll_fd) {
  epoll_event event{};
  event.events = EPOLLIN | EPOLLET;
  checked(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, bell_fd, &event), "epoll_ctl");
}

Descriptor Bell::create() {
  return Descriptor(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"));
}

void Bell::ring() {
  if (birth_.inherited()) return;
  ++ringers_;
  if (const int fd = fd_; fd >= 0) eventfd_write(fd, 1);
  --ringers_;
}

void Bell::close() {
  const Descriptor file(fd_.exchange(-1));
  while (ringers_ > 0 && !birth_.inherited()) sleep_ns(10'000);
}

Waiter::Waiter(int64_t spin_ns)
    : epoll_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create")),
      local_(Bell::create()),
      spin_ns_(spin_ns),
      policy_(spin_ns) {
  local_.connect(epoll_.get());
}

void Waiter::poll_with_back_off(const uint64_t* progress) {
  progress_ = progress;
  timer_ = Descriptor(checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "timerfd_create"));
  connect_bell(timer_.get(), epoll_.get());
}

void Waiter::set_timer() {
  constexpr int64_t kShortestNs = 50'000, kLongestNs = 5'000'000;
  const int64_t now = now_ns();
  const uint64_t activity = nudges() + (progress_ ? load_relaxed(*progress_) : 0);
  if (std::exchange(activity_, activity) != activity) active_ns_ = now;
  const itimerspec once{{}, {0, std::clamp((now - active_ns_) / 16, kShortestNs, kLongestNs)}};
  timerfd_settime(timer_.get(), 0, &once, nullptr);
}

Waiter::Ticket Waiter::arm(uint64_t* nap) {
  if (birth_.inherited()) return {false, -1};
  std::lock_guard lock(lock_);
  if (has_sleeper_.load(std::memory_order_relaxed)) {
    later_sleepers_.push_back(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    return {false, later_sleepers_.back()};
  }
  has_sleeper_.store(true, std::memory_order_relaxed);
  if (timer_) set_timer();
  if (nap) store_relaxed(*nap, ++naps_);
  full_fence();
  return {true, epoll_.get()};
}

void Waiter::sleep(Ticket ticket, int64_t timeout_ns) {
  // epoll_wait counts whole milliseconds, which is too coarse for a short timeout.
  if (!ticket.first || (timeout_ns > 0 && timeout_ns < 20 * kMillisecond)) {
    pollfd readable{ticket.fd, POLLIN, 0};
    const timespec timeout{timeout_ns / kSecond, timeout_ns % kSecond};
    if (ppoll(&readable, 1, &timeout, nullptr) <= 0 || !ticket.first) return;
    timeout_ns = 0;
  }
  epoll_event events[64];
  epoll_wait(ticket.fd, events, 64, static_cast<int>(timeout_ns / kMillisecond));
}

void Waiter::disarm(uint64_t* nap, Ticket ticket) {
  if (birth_.inherited()) return;
  std::lock_guard lock(lock_);
  if (!ticket.first) {
    const auto own = std::find(later_sleepers_.begin(), later_sleepers_.end(), ticket.fd);
    if (own == later_sleepers_.end()) return;
    later_sleepers_.erase(own);
    if (ticket.fd >= 0) ::close(ticket.fd);
    return;
  }
  has_sleeper_.store(false, std::memory_order_relaxed);
  if (nap) store_relaxed(*nap, 0);
  for (const int fd : later_sleepers_) eventfd_write(fd, 1);
  if (closing_) close_descriptors();
}

void Waiter::close() {
  if (birth_.inherited()) return close_descriptors();  // The sleepers are threads of the parent.
  std::lock_guard lock(lock_);
  closing_ = true;
  nudge();
  if (!has_sleeper_.load()) close_descriptors();
}

void Waiter::close_descriptors() {
  local_.close();
  epoll_.close();
  timer_.close();
}

int64_t Wait::next_slice_ns() {
  // A signal that lands just before a sleep does not interrupt it, so no sleep is longer.
  constexpr int64_t kSliceNs = 100 * kMillisecond;
  if (timeout_ns == 0) return 0;
  now_ = now_ns();
  if (start_ns_ == 0) start_ns_ = now_;
  return std::clamp<int64_t>(timeout_ns - (now_ - start_ns_), 0, kSliceNs);
}

void Wait::borrow_policy(Waiter& waiter) {
  if (waiter.policy_lock_.try_lock()) policy_lock_ = &waiter.policy_lock_;
  policy_ = policy_lock_ ? &waiter.policy_ : &own_policy_.emplace(waiter.spin_ns_);
  policy_->expect_gpu(waiter.expects_gpu_.load(std::memory_order_relaxed));
}

void Wait::learn() {
  if (slept_) return policy_->slept(now_ns() - start_ns_);
  if (polling_since_ns_ == 0) return policy_->overslept(now_ns() - start_ns_);
  const int64_t now = policy_->aims() ? now_ns() : 0;  // The shortest waits spare the clock.
  policy_->caught(now - start_ns_, now - polling_since_ns_);
}

}  // namespace framelane
