#include "cuda/early_switch.h"

#include <mutex>
#include <unordered_map>
#include <utility>

#include "cuda/driver.h"
#include "cuda/fence.h"
#include "os/thread.h"

namespace framelane {
namespace {

constexpr int64_t kStraightBackNs = 150'000;
constexpr uint32_t kFillsForEvidence = 64, kRestAfterIdle = 7;

thread_local bool has_used_frame = false;

bool default_stream_is(const Gpu& gpu, int status) {
  const InContext current(gpu.context);
  return !is_being_captured(kDefaultStream) && driver().query_stream(kDefaultStream) == status;
}

// An event or a stream's own write starts no switch. Failures are for the user's launch to report.
void queue_fill(const Gpu& gpu) {
  static std::mutex mutex;
  static auto& words = *new std::unordered_map<const Gpu*, void*>;  // Threads outlive main().
  const InContext current(gpu.context);
  std::lock_guard lock(mutex);
  const auto [entry, is_new] = words.try_emplace(&gpu);
  if (is_new) driver().allocate(&entry->second, sizeof(uint32_t));
  if (!entry->second || is_being_captured(kDefaultStream)) return;
  driver().fill_words(entry->second, 0, 1, kDefaultStream);
}

}  // namespace

void EarlySwitch::note_taken(const Gpu& gpu) {
  if (!GpuFence::can_watch()) return;
  has_used_frame = was_idle_at_taking_ = false;
  if (fills_left_ > 0) {
    --fills_left_;
    queue_fill(gpu);
  } else if (was_busy_at_asking_) {
    was_idle_at_taking_ = default_stream_is(gpu, kGpuSuccess);
  }
  gpu_ = &gpu;
  taken_ns_ = now_ns();
}

void EarlySwitch::note_use() { has_used_frame = true; }

void EarlySwitch::judge_last_frame() {
  const Gpu& gpu = *std::exchange(gpu_, nullptr);
  if (!has_used_frame || now_ns() - taken_ns_ > kStraightBackNs || !GpuFence::can_watch()) {
    fills_left_ = 0;
    was_busy_at_asking_ = false;
  } else if (rest_ > 0) {
    --rest_;
  } else if (fills_left_ == 0) {
    was_busy_at_asking_ = default_stream_is(gpu, kGpuNotReady);
    if (was_busy_at_asking_ && was_idle_at_taking_) fills_left_ = kFillsForEvidence;
    if (!was_busy_at_asking_) rest_ = kRestAfterIdle;
  }
}

}  // namespace framelane
