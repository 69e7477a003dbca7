// Plays waits through the spin policy on a simulated clock, and prints the share that ended while
// polling and the mean microseconds polled. Arguments, in us: the wait, its jitter, a wake-up.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "os/spin_policy.h"

int main(int, char** arguments) {
  const auto ns = [&](int index) { return std::atol(arguments[index]) * 1000; };
  const int64_t wake_up = ns(3), kWaits = 10'000;
  std::mt19937 random(1);
  std::uniform_int_distribution<int64_t> waits(ns(1) - ns(2), ns(1) + ns(2));
  framelane::SpinPolicy policy(-1);
  int64_t caught = 0, polled = 0;
  for (int i = 0; i < kWaits; ++i) {
    const int64_t wait = waits(random), doze = policy.doze_ns(), budget = policy.budget_ns();
    const int64_t awake = doze > 0 ? doze + wake_up : 0;
    if (wait < awake) {
      policy.overslept(std::min(wait + wake_up, awake));
    } else if (wait < awake + budget) {
      ++caught;
      polled += wait - awake;
      policy.caught(wait, wait - awake);
    } else {
      polled += budget;
      policy.slept(wait + wake_up);
    }
  }
  std::printf("%f %f\n", double(caught) / kWaits, polled / 1e3 / kWaits);
}
