// The waiting of one blocking call: poll, then sleep, with the GIL free and Ctrl-C answered.
#pragma once

#include <algorithm>

#include "../core/waiter.h"
#include "support.h"

namespace framelane {

class Wait {
 public:
  Wait(Waiter& waiter, PyObject* timeout) : waiter_(waiter) {
    if (timeout == Py_None) return;
    const double seconds = PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred()) {
      raise(PyExc_TypeError, "timeout must be a number of seconds, or None");
    }
    if (!(seconds >= 0)) raise(PyExc_ValueError, "timeout must be 0 or more seconds, or None");
    if (seconds < 1e9) timeout_ns_ = static_cast<int64_t>(seconds * 1e9);
  }

  // Returns when `has_news` holds, or sooner: the caller looks again. False once the time is up.
  // `has_news` runs with and without the GIL.
  template <class HasNews>
  bool until(uint64_t* nap, HasNews has_news) {
    return until(nap, has_news, [](bool) {});
  }

  // `around_sleep` is called with true before each sleep, and with false after it.
  template <class HasNews, class AroundSleep>
  bool until(uint64_t* nap, HasNews has_news, AroundSleep around_sleep) {
    if (!has_time()) return false;
    const int64_t now = now_ns();
    if (start_ns_ == 0) start_ns_ = now;
    const int64_t waited = now - start_ns_;
    if (waited >= timeout_ns_) return false;
    const int64_t left = std::min(timeout_ns_ - waited, kSliceNs);
    const int64_t doze_left = waiter_.spin.doze_ns() - waited;
    if (doze_left <= 0 && polling_since_ns_ == 0) polling_since_ns_ = now;
    const int64_t spin = std::min(waiter_.spin.budget_ns() - (now - polling_since_ns_), left);
    if (doze_left > 0 || spin <= 0) {
      slept_ = doze_left <= 0;
      around_sleep(true);
      sleep(nap, slept_ ? left : std::min(doze_left, left), has_news);
      around_sleep(false);
    } else if (waited < kSpinWithGilNs && poll(now + std::min(spin, kSpinWithGilNs), has_news)) {
      return true;
    } else {
      without_gil([&] { poll(now + spin, has_news); });
    }
    if (PyErr_CheckSignals() < 0) throw nb::python_error();
    return true;
  }

  bool has_time() const { return timeout_ns_ != 0; }
  bool has_waited() const { return start_ns_ != 0; }
  int64_t waited_ns() const { return now_ns() - start_ns_; }

  // The wait got what it wanted.
  void succeeded() {
    if (!has_waited()) return;
    SpinPolicy& policy = waiter_.spin;
    if (slept_) return policy.slept(waited_ns());
    if (polling_since_ns_ == 0) return policy.overslept(waited_ns());
    const int64_t now = policy.aims() ? now_ns() : 0;  // The shortest waits spare the clock.
    policy.caught(now - start_ns_, now - polling_since_ns_);
  }

 private:
  // A signal that lands just before a sleep does not interrupt it, so no sleep is longer.
  static constexpr int64_t kSliceNs = 100'000'000;
  // Handing the GIL over and back takes longer than the shortest waits do.
  static constexpr int64_t kSpinWithGilNs = 3'000;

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

  template <class HasNews>
  void sleep(uint64_t* nap, int64_t for_ns, HasNews has_news) {
    const Waiter::Ticket ticket = waiter_.arm(nap);
    if (!has_news()) without_gil([&] { Waiter::sleep(ticket, for_ns); });
    waiter_.disarm(nap, ticket);
  }

  Waiter& waiter_;
  int64_t timeout_ns_ = INT64_MAX;
  int64_t start_ns_ = 0;
  int64_t polling_since_ns_ = 0;
  bool slept_ = false;  // After polling.
};

}  // namespace framelane
