#include "gpu_fence.h"

#include <sys/prctl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>

#include "gpu_driver.h"
#include "system.h"

namespace framelane {
namespace {

constexpr int kSuccess = 0, kNotReady = 600;
constexpr unsigned kEventDisableTiming = 2;
constexpr int kCaptureModeRelaxed = 2;

// A hop between two GPU contexts takes about 150 us, and a 4K frame's DMA 700. Longer work is
// checked in naps that grow with its age, so that the added delay stays a small share of it.
constexpr int64_t kPollNs = 1'000'000, kLongestNapNs = 1'000'000;

class CurrentContext {
 public:
  explicit CurrentContext(void* context) : pushed_(driver().push_context(context) == kSuccess) {}
  ~CurrentContext() {
    void* popped;
    if (pushed_) driver().pop_context(&popped);
  }

 private:
  bool pushed_;
};

}  // namespace

// Polls, because blocking on one event would hold up the others.
class FenceWatcher {
 public:
  using Event = GpuFence::Event;

  static FenceWatcher& instance() {
    static auto* const watcher = new FenceWatcher;  // Never freed: its thread outlives main().
    return *watcher;
  }

  bool usable() const { return !birth_.inherited() && !stopped_; }

  // Needs `context` to be current. Null on failure.
  void* take_event(void* context) {
    {
      std::lock_guard lock(mutex_);
      const auto spare = std::find_if(spare_.begin(), spare_.end(), [&](const Event& event) {
        return event.stream.context == context;
      });
      if (spare != spare_.end()) {
        std::swap(*spare, spare_.back());
        void* handle = spare_.back().handle;
        spare_.pop_back();
        return handle;
      }
    }
    void* handle = nullptr;
    return driver().create_event(&handle, kEventDisableTiming) == kSuccess ? handle : nullptr;
  }

  void watch(GpuFence fence, std::function<void(bool)> action) {
    {
      std::lock_guard lock(mutex_);
      if (!started_) start_thread("framelane-gpu", [this] { run(); });
      started_ = true;
      arrivals_.push_back({std::move(fence), std::move(action), now_ns()});
    }
    arrived_.notify_one();
  }

  void stop() {
    if (birth_.inherited()) return;
    stopped_ = true;
    std::lock_guard wait_for_round(polling_);
  }

 private:
  struct Watched {
    GpuFence fence;
    std::function<void(bool)> action;
    int64_t since_ns;
  };

  void run() {
    // Otherwise a query here would spoil a graph capture in another thread.
    int mode = kCaptureModeRelaxed;
    driver().exchange_capture_mode(&mode);
    prctl(PR_SET_TIMERSLACK, 1);  // By default each nap may last 50 us longer.
    std::list<Watched> watched;
    for (;;) {
      await_next_round(watched);
      std::lock_guard round(polling_);
      if (stopped_) return;
      busy_.clear();
      watched.remove_if([this](Watched& entry) { return settle(entry); });
    }
  }

  void await_next_round(std::list<Watched>& watched) {
    const auto has_arrivals = [this] { return !arrivals_.empty(); };
    std::unique_lock lock(mutex_);
    if (watched.empty()) {
      arrived_.wait(lock, has_arrivals);
    } else if (const int64_t age = now_ns() - watched.back().since_ns; age > kPollNs) {
      const std::chrono::nanoseconds nap(std::min(age / 16, kLongestNapNs));
      arrived_.wait_for(lock, nap, has_arrivals);
    }
    watched.splice(watched.end(), arrivals_);
  }

  bool settle(Watched& entry) {
    GpuFence& fence = entry.fence;
    for (; !fence.events_.empty(); fence.events_.pop_back()) {
      const Event& event = fence.events_.back();
      // A stream's events end in order. Asking about later ones would delay the news of its first.
      if (std::find(busy_.begin(), busy_.end(), event.stream) != busy_.end()) return false;
      const int status = driver().query_event(event.handle);
      if (status == kNotReady) {
        busy_.push_back(event.stream);
        return false;
      }
      fence.failed_ |= status != kSuccess;
      std::lock_guard lock(mutex_);
      spare_.push_back(event);
    }
    entry.action(!fence.failed_);
    return true;
  }

  Birth birth_;
  std::mutex mutex_, polling_;
  std::condition_variable arrived_;
  std::list<Watched> arrivals_;
  std::vector<Event> spare_;
  std::vector<GpuStream> busy_;  // Found so in this round.
  bool started_ = false;
  std::atomic<bool> stopped_{false};
};

GpuFence::GpuFence(const std::vector<GpuStream>& streams) {
  FenceWatcher& watcher = FenceWatcher::instance();
  failed_ = !watcher.usable();
  if (failed_) return;
  for (const GpuStream& stream : streams) {
    const CurrentContext current(stream.context);
    const int status = driver().query_stream(stream.handle);
    if (status == kSuccess) continue;
    void* event = status == kNotReady ? watcher.take_event(stream.context) : nullptr;
    if (event && driver().record_event(event, stream.handle) == kSuccess) {
      events_.push_back({stream, event});
    } else {
      failed_ = true;
    }
  }
}

void GpuFence::then(std::function<void(bool)> action) && {
  FenceWatcher& watcher = FenceWatcher::instance();
  if (watcher.usable()) watcher.watch(std::move(*this), std::move(action));
}

void GpuFence::stop_watching() { FenceWatcher::instance().stop(); }

}  // namespace framelane
