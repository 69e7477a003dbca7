#include "cuda/freeing.h"

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <utility>

#include "cuda/driver.h"
#include "cuda/fence.h"
#include "os/thread.h"

namespace framelane {
namespace {

constexpr std::chrono::seconds kPatience(10);

// Not the fence watcher's work, since unpinning waits for the whole context.
class Releases {
 public:
  static Releases& instance() {
    static auto* const releases = new Releases;  // Never freed: its thread outlives main().
    return *releases;
  }

  void require_thread() {
    std::lock_guard lock(mutex_);
    if (!has_thread_) start_thread("framelane-free", [this] { run(); });
    has_thread_ = true;
  }

  void add(const Gpu& gpu, std::function<void()> release) {
    {
      std::lock_guard lock(mutex_);
      jobs_.push_back({&gpu, std::move(release)});
    }
    changed_.notify_all();
  }

  void stop() {
    std::unique_lock lock(mutex_);
    is_stopped_ = true;
    changed_.wait_for(lock, kPatience, [this] { return !is_in_driver_; });
  }

 private:
  struct Job {
    const Gpu* gpu;
    std::function<void()> release;
  };

  void run() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [this] { return !jobs_.empty() && !is_stopped_; });
      lock.unlock();
      GpuFence::wait_for_earlier();  // Waiting for the context would ruin graph captures.
      lock.lock();
      if (is_stopped_) continue;
      Job job = std::move(jobs_.front());
      jobs_.pop_front();
      is_in_driver_ = true;
      lock.unlock();
      {
        const InContext current(job.gpu->context);
        std::exchange(job.release, nullptr)();
      }
      lock.lock();
      is_in_driver_ = false;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool has_thread_ = false, is_stopped_ = false, is_in_driver_ = false;
};

}  // namespace

std::shared_ptr<void> release_when_idle(const Gpu& gpu, std::function<void()> release) {
  Releases::instance().require_thread();
  // On the heap, so that what it keeps alive is never destroyed unless it has run.
  auto* const kept = new std::function<void()>(std::move(release));
  return {kept, [&gpu](std::function<void()>* due) {
            if (!GpuFence::can_watch()) return;
            Releases::instance().add(gpu, std::move(*due));
            delete due;
          }};
}

void wait_for_releases(const Gpu& gpu) {
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> future = done->get_future();
  release_when_idle(gpu, [done] { done->set_value(); });
  future.wait_for(kPatience);
}

void leave_the_driver() {
  if (!GpuFence::can_watch()) return;
  Releases::instance().stop();
  GpuFence::stop_watching();
}

}  // namespace framelane
