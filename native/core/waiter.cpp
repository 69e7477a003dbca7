#include "waiter.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace framelane {

Waiter::Waiter(int64_t spin_ns)
    : spin(spin_ns), epoll_fd_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create")) {
  try {
    local_.connect(epoll_fd_);
  } catch (...) {
    close_descriptors();
    throw;
  }
}

Waiter::~Waiter() { close_descriptors(); }

void Waiter::nudge() {
  ++nudges_;
  if (has_sleeper_.load()) local_.ring();
}

void Waiter::poll_with_back_off(const uint64_t* progress) {
  progress_ = progress;
  timer_fd_ = checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd");
  connect_bell(timer_fd_, epoll_fd_);
}

void Waiter::set_timer() {
  constexpr int64_t kShortestNs = 50'000, kLongestNs = 5'000'000;
  const int64_t now = now_ns();
  const uint64_t activity = nudges() + (progress_ ? load_relaxed(*progress_) : 0);
  if (std::exchange(activity_, activity) != activity) active_ns_ = now;
  const itimerspec once{{}, {0, std::clamp((now - active_ns_) / 16, kShortestNs, kLongestNs)}};
  timerfd_settime(timer_fd_, 0, &once, nullptr);
}

Waiter::Ticket Waiter::arm(uint64_t* nap) {
  if (has_sleeper_.load(std::memory_order_relaxed)) {
    later_sleepers_.push_back(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    return {false, later_sleepers_.back()};
  }
  has_sleeper_.store(true, std::memory_order_relaxed);
  if (timer_fd_ >= 0) set_timer();
  if (nap) store_relaxed(*nap, ++naps_);
  full_fence();
  return {true, epoll_fd_};
}

void Waiter::sleep(Ticket ticket, int64_t timeout_ns) {
  constexpr int64_t kMillisecond = 1'000'000, kSecond = 1000 * kMillisecond;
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
  closing_ = true;
  nudge();
  if (birth_.inherited()) {  // The sleepers are threads of the parent.
    for (const int fd : std::exchange(later_sleepers_, {})) ::close(fd);
    has_sleeper_ = false;
  }
  if (!has_sleeper_.load()) close_descriptors();
}

void Waiter::close_descriptors() {
  local_.close();
  if (epoll_fd_ >= 0) ::close(epoll_fd_);
  if (timer_fd_ >= 0) ::close(timer_fd_);
  epoll_fd_ = timer_fd_ = -1;
}

}  // namespace framelane
