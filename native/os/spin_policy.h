// When a wait polls. It dozes for doze_ns(), polls for budget_ns(), and then sleeps until rung.
#pragma once

#include <algorithm>
#include <cstdint>

namespace framelane {

// Tries something half as often each time that it fails, until it has worked `kProof` times
// running.
template <uint32_t kProof, uint32_t kMaxMisses>
class BackOff {
 public:
  bool is_due() const { return rest_ == 0; }
  void skip() { --rest_; }

  void hit() {
    if (++hits_ >= kProof) misses_ = 0;
  }

  void miss() {
    hits_ = 0;
    rest_ = (1u << misses_) - 1;
    misses_ = std::min(misses_ + 1, kMaxMisses);
  }

 private:
  uint32_t hits_ = 0, misses_ = 0, rest_ = 0;
};

// Expects each wait to be like the last. A short one is polled through. A longer one is slept
// through until just before its end, which spares both sides the wake-up.
class SpinPolicy {
 public:
  // A negative budget adapts.
  explicit SpinPolicy(int64_t fixed_ns) : fixed_ns_(fixed_ns) {}

  // Whether polling is aimed at the end of a longer wait.
  bool aims() const {
    return fixed_ns_ < 0 && !is_short_ && doze_ns_ < kLongestDozeNs && aiming_.is_due();
  }

  int64_t doze_ns() const { return aims() ? doze_ns_ : 0; }

  int64_t budget_ns() const {
    if (fixed_ns_ >= 0) return fixed_ns_;
    if (aims()) return kWindowNs;
    return is_short_ && polling_.is_due() ? short_ns_ : 0;
  }

  // Frames that follow each other closely on a GPU are still two switches of context apart.
  void expect_gpu(bool on_gpu) { short_ns_ = on_gpu ? kGpuNs : kHostNs; }

  // A wait ended while polling. Its times matter only if the policy aims.
  void caught(int64_t waited_ns, int64_t polled_ns) {
    if (!aims()) return polling_.hit();
    aiming_.hit();
    doze_ns_ = std::max<int64_t>(doze_ns_ + (polled_ns - kMarginNs) / 8, 0);
    is_short_ = waited_ns < short_ns_;
  }

  // A wait ended within its doze. Waking takes a time that differs between machines.
  void overslept(int64_t waited_ns) { expect(waited_ns, doze_ns_ - kMarginNs); }

  // A wait ended asleep, after all the polling that it was allowed.
  void slept(int64_t waited_ns) {
    const bool aimed = aims(), polled = !aimed && budget_ns() > 0;
    if (!aiming_.is_due()) aiming_.skip();
    if (!polling_.is_due()) polling_.skip();
    if (aimed) aiming_.miss();
    if (polled) polling_.miss();
    expect(waited_ns, INT64_MAX);
  }

 private:
  static constexpr int64_t kHostNs = 100'000, kGpuNs = 500'000;
  static constexpr int64_t kWindowNs = 300'000, kMarginNs = 75'000;
  // Beside a longer wait, a wake-up is not worth the polling.
  static constexpr int64_t kLongestDozeNs = 4'000'000;

  // `waited_ns` includes a wake-up.
  void expect(int64_t waited_ns, int64_t longest_doze_ns) {
    doze_ns_ = std::max<int64_t>(std::min(waited_ns - kWindowNs, longest_doze_ns), 0);
    is_short_ = waited_ns < 2 * short_ns_;
  }

  int64_t fixed_ns_;
  int64_t short_ns_ = kHostNs;
  int64_t doze_ns_ = 0;
  bool is_short_ = true;
  // A peer on this same core cannot run while we poll, and its waits look short all the same.
  BackOff<1, 8> polling_;
  // Where processes queue for cores, an aim often hits by chance, and its polling delays others.
  BackOff<8, 10> aiming_;
};

}  // namespace framelane
