// What heartbeats tell: whether the other side is there, and how its clock stands to ours.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "os/thread.h"
#include "protocol/error.h"

namespace framelane {

inline constexpr int64_t kBeatNs = 20 * kMillisecond;

// Uneven, so that the two sides' beats sometimes fall close together, as PeerClock needs.
inline int64_t next_beat_ns() { return kBeatNs / 2 + random_token() % kBeatNs; }

// The seconds after which a silent peer counts as gone.
inline double allowed_silence_s() {
  const char* const text = std::getenv("FRAMELANE_SILENCE_S");
  if (!text || !*text) return 2;
  static const locale_t with_point = newlocale(LC_NUMERIC_MASK, "C", nullptr);
  char* end;
  const double seconds = strtod_l(text, &end, with_point);
  if (*end == '\0' && seconds >= 0.1) return seconds;
  throw Error(ErrorKind::kInvalid, "FRAMELANE_SILENCE_S is a number of seconds from 0.1, not '",
              printable(text), "'");
}

class SilenceTimer {
 public:
  explicit SilenceTimer(double allowed_s) : allowed_s_(allowed_s) {}

  // To be called with the peer's word, about once a beat.
  bool is_silent(uint64_t beat) {
    const int64_t now = now_ns();
    // A long step means that this side was paused, and perhaps the other with it.
    const int64_t step = std::min(now - std::exchange(looked_ns_, now), 5 * kBeatNs);
    quiet_ns_ = std::exchange(beat_, beat) == beat ? quiet_ns_ + step : 0;
    return quiet_ns_ > allowed_s_ * kSecond;
  }

 private:
  double allowed_s_;
  std::optional<uint64_t> beat_;
  int64_t quiet_ns_ = 0, looked_ns_ = now_ns();
};

// Brackets what must be added to a time of the peer's to make it one of ours.
class PeerClock {
 public:
  // The peer read its clock between our two readings. Returns the best estimate so far.
  int64_t observe(int64_t ours_before, int64_t theirs, int64_t ours_after) {
    constexpr double kDrift = 1e-4;  // Two quartz clocks part by less than this.
    const double drift = (ours_after - std::exchange(updated_ns_, ours_after)) * kDrift;
    const double earliest = double(std::min(ours_before, ours_after)) - theirs;
    const double latest = double(ours_after) - theirs;
    lowest_ = std::max(lowest_ - drift, earliest);
    highest_ = std::min(highest_ + drift, latest);
    // One clock stood still, in a pause or a migration.
    if (lowest_ > highest_) lowest_ = earliest, highest_ = latest;
    // Under one kernel the clocks are the same, and an estimate would only add noise.
    if (lowest_ <= 0 && 0 <= highest_) return 0;
    return static_cast<int64_t>(std::clamp((lowest_ + highest_) / 2, -4e18, 4e18));
  }

 private:
  double lowest_ = -INFINITY, highest_ = INFINITY;
  int64_t updated_ns_ = 0;
};

}  // namespace framelane
