#include "cuda/fence.h"

#include <sys/prctl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <unordered_map>
#include <utility>

#include "cuda/contexts.h"
#include "cuda/driver.h"
#include "os/thread.h"

namespace framelane {
namespace {

// A hop between two GPU contexts takes about 150 us, and a 4K frame's DMA 700. Longer work is
// checked in naps that grow with its age, so that the added delay stays a small share of it.
constexpr int64_t kPollNs = 1'000'000, kLongestNapNs = 1'000'000;

class EventPool {
 public:
  static EventPool& instance() {
    static auto* const pool = new EventPool;  // Never freed: the watcher outlives main().
    return *pool;
  }

  // Needs `context` to be current. Null on failure.
  void* take(void* context) {
    constexpr unsigned kDisableTiming = 2;
    void* event = nullptr;
    {
      std::lock_guard lock(mutex_);
      if (const auto kept = spare_.find(context); kept != spare_.end() && !kept->second.empty()) {
        event = kept->second.back();
        kept->second.pop_back();
        return event;
      }
    }
    return driver().create_event(&event, kDisableTiming) == kGpuSuccess ? event : nullptr;
  }

  void give_back(void* context, void* event) {
    if (!is_lasting(context)) return void(driver().destroy_event(event));
    std::lock_guard lock(mutex_);
    spare_[context].push_back(event);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<void*, std::vector<void*>> spare_;
};

// An event behind all that `stream` holds, or null. Needs its context to be current.
void* record(GpuStream stream) {
  if (stream.is_whole_context() && !driver().record_context) return nullptr;
  void* event = EventPool::instance().take(stream.context);
  if (!event) return nullptr;
  const int status = stream.is_whole_context() ? driver().record_context(stream.context, event)
                                               : driver().record_event(event, stream.handle);
  if (status == kGpuSuccess) return event;
  EventPool::instance().give_back(stream.context, event);
  return nullptr;
}

bool can_be_asked(GpuStream stream) {
  return stream.is_whole_context() || !is_being_captured(stream.handle);
}

bool is_idle(GpuStream stream) {
  return !stream.is_whole_context() && driver().query_stream(stream.handle) == kGpuSuccess;
}

bool make_wait(GpuStream stream, void* event) {
  const InContext current(stream.context);
  if (!can_be_asked(stream)) return false;
  if (!stream.is_whole_context()) {
    return driver().make_stream_wait(stream.handle, event, 0) == kGpuSuccess;
  }
  return driver().make_context_wait &&
         driver().make_context_wait(stream.context, event) == kGpuSuccess;
}

// Freeing pinned memory waits for the whole context, and is the only such wait that works during a
// graph capture and leaves it intact. It holds up other threads' launches, so it is the last
// resort.
int wait_by_freeing() {
  void* pinned;
  const int status = driver().allocate_pinned(&pinned, 1, 0);
  return status == kGpuSuccess ? driver().free_pinned(pinned) : status;
}

// The default stream answers with the fault, and otherwise with its own state.
bool current_context_has_faulted() {
  constexpr int kFirstCaptureError = 900, kLastCaptureError = 908;
  int capture;
  int status = driver().is_capturing(kDefaultStream, &capture);
  if (status == kGpuSuccess) status = driver().query_stream(kDefaultStream);
  const bool is_about_capture = kFirstCaptureError <= status && status <= kLastCaptureError;
  return status != kGpuSuccess && status != kGpuNotReady && !is_about_capture;
}

// An event of the lasting context `home` that follows one of a user's context, or null. That one
// may be destroyed, and its events with it, while the watcher waits.
void* relay(void* event, void* home) {
  const InContext current(home);
  GpuStream stream{home, nullptr};
  if (driver().create_stream(&stream.handle, kNonBlocking) != kGpuSuccess) return nullptr;
  void* relayed = make_wait(stream, event) ? record(stream) : nullptr;
  driver().destroy_stream(stream.handle);  // Its work goes on.
  return relayed;
}

bool drain_context_of(GpuStream stream) {
  if (!is_alive(stream.context)) return true;
  const InContext current(stream.context);
  const bool is_usual_way = stream.is_whole_context() && !driver().record_context;
  if (is_usual_way && driver().synchronize_context() == kGpuSuccess) return true;
  if (wait_by_freeing() != kGpuSuccess) driver().synchronize_context();
  return !current_context_has_faulted();
}

}  // namespace

// Polls, because blocking on one event would hold up the others.
class FenceWatcher {
 public:
  static FenceWatcher& instance() {
    static auto* const watcher = new FenceWatcher;  // Never freed: its thread outlives main().
    return *watcher;
  }

  bool usable() const { return !birth_.inherited() && !stopped_; }

  void watch(GpuFence fence, std::function<void(bool)> action) {
    {
      std::lock_guard lock(mutex_);
      if (watched_count_ == 0) start_thread("framelane-gpu", [this] { run(); });
      arrivals_.push_back({std::move(fence), std::move(action), now_ns(), ++watched_count_});
    }
    arrived_.notify_one();
  }

  void wait_for_earlier() {
    std::unique_lock lock(mutex_);
    settled_.wait(lock, [this, last = watched_count_] { return settled_through_ >= last; });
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
    uint64_t number;
  };

  void run() {
    int mode = kRelaxedCaptureMode;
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
    watched.splice(watched.end(), arrivals_);
    const uint64_t through = watched.empty() ? watched_count_ : watched.front().number - 1;
    if (std::exchange(settled_through_, through) != through) settled_.notify_all();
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
    for (; !fence.markers_.empty(); fence.markers_.pop_back()) {
      const auto [stream, event, home] = fence.markers_.back();
      if (!event) {
        fence.failed_ |= !drain_context_of(stream);
        continue;
      }
      // A stream's events end in order. Asking about later ones would delay the news of its first.
      if (std::find(busy_.begin(), busy_.end(), stream) != busy_.end()) return false;
      const int status = driver().query_event(event);
      if (status == kGpuNotReady) {
        busy_.push_back(stream);
        return false;
      }
      if (status == kGpuSuccess) {
        EventPool::instance().give_back(home, event);
      } else {
        fence.failed_ |=
            !drain_context_of({home, stream.handle});  // It tells a fault from a lesser error.
      }
    }
    entry.action(!fence.failed_);
    return true;
  }

  Birth birth_;
  std::mutex mutex_, polling_;
  std::condition_variable arrived_, settled_;
  std::list<Watched> arrivals_;
  uint64_t watched_count_ = 0, settled_through_ = 0;
  GpuWork busy_;  // Found so in this round.
  std::atomic<bool> stopped_{false};
};

GpuFence::GpuFence(const GpuWork& work) {
  failed_ = !work.empty() && !can_watch();
  if (failed_) return;
  for (const GpuStream& stream : work) {
    const InContext current(stream.context);
    const bool can_ask = current.status() == kGpuSuccess && can_be_asked(stream);
    if (can_ask && is_idle(stream)) continue;
    void* event = can_ask ? record(stream) : nullptr;
    // A context cannot be queried, but the event of an idle one is complete at once.
    if (event && stream.is_whole_context() && driver().query_event(event) == kGpuSuccess) {
      EventPool::instance().give_back(stream.context, event);
    } else if (is_lasting(stream.context)) {
      markers_.push_back({stream, event, stream.context});
    } else {
      void* const home = any_lasting_context();
      void* const relayed = event ? relay(event, home) : nullptr;
      if (event) EventPool::instance().give_back(stream.context, event);
      void* const context = relayed ? stream.context : track_context(stream.context);
      markers_.push_back({{context ? context : home, stream.handle}, relayed, home});
    }
  }
}

void GpuFence::then(std::function<void(bool)> action) && {
  if (can_watch()) FenceWatcher::instance().watch(std::move(*this), std::move(action));
}

bool GpuFence::can_watch() { return FenceWatcher::instance().usable(); }

void GpuFence::wait_for_earlier() { FenceWatcher::instance().wait_for_earlier(); }

void GpuFence::stop_watching() { FenceWatcher::instance().stop(); }

bool order(const GpuWork& earlier, const GpuWork& later) {
  const auto order_after = [&](GpuStream first) {
    if (later.size() == 1 && later[0] == first) return true;
    const InContext current(first.context);
    if (current.status() != kGpuSuccess || !can_be_asked(first)) return false;
    if (is_idle(first)) return true;
    void* event = record(first);
    if (!event) return false;
    const bool ordered = std::all_of(later.begin(), later.end(), [&](GpuStream next) {
      return next == first || make_wait(next, event);
    });
    EventPool::instance().give_back(first.context, event);  // A wait takes its state at the call.
    return ordered;
  };
  // Recording a whole context would ruin the capture, only to find that nothing may wait in it.
  const auto may_wait = [](GpuStream next) {
    const InContext current(next.context);
    return can_be_asked(next);
  };
  return earlier.empty() || (std::all_of(later.begin(), later.end(), may_wait) &&
                             std::all_of(earlier.begin(), earlier.end(), order_after));
}

void drain(const GpuWork& work) {
  for (const GpuStream& stream : work) {
    const InContext current(stream.context);
    const bool can_wait_alone = !stream.is_whole_context() && can_be_asked(stream);
    if (!can_wait_alone || driver().synchronize_stream(stream.handle) != kGpuSuccess) {
      drain_context_of({track_context(stream.context), stream.handle});
    }
  }
}

bool has_faulted(void* context) {
  const InContext current(context);
  return current_context_has_faulted();
}

}  // namespace framelane
