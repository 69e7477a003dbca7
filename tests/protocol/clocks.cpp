// Plays heartbeats through PeerClock on simulated clocks. Each argument is the true offset in ns
// for 200 beats, after which the estimate is printed.
#include <cstdio>
#include <random>

#include "transport/heartbeat.h"

using namespace framelane;

int main(int count, char** arguments) {
  std::mt19937 random(1);
  std::uniform_int_distribution<int64_t> delay(0, kBeatNs / 2);
  PeerClock clock;
  int64_t now = 1000 * kSecond;
  for (int i = 1; i < count; ++i) {
    const int64_t offset = std::atoll(arguments[i]);
    long long estimate = 0;
    for (int beat = 0; beat < 200; ++beat, now += kBeatNs) {
      const int64_t before = now - delay(random), after = now + delay(random);
      estimate = clock.observe(before, now - offset, after);
    }
    std::printf("%lld\n", estimate);
  }
}
