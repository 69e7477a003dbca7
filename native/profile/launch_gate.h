// Holds back other threads' kernel launches while sampling is switched on or off.
//
// A launch takes the context's lock and then CUPTI's. cuptiPCSamplingDisable takes them in the
// other order, so the two at once hang the process. It also waits for the GPU, which ruins any
// capture of a CUDA graph that is under way.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace framelane::cupti {

class LaunchGate {
 public:
  // Before callbacks start. A call that was under way when they last stopped never left.
  void reset() {
    ++generation_;
    inside_ = 0;
    captures_ = 0;
  }

  // At the start of a call into the driver, which holds no lock yet.
  void enter() {
    if (depth()++ > 0) return;
    const auto slip_in = [this] {
      ++inside_;
      if (!closed_) return true;
      --inside_;
      return false;
    };
    if (!await(slip_in, 2 * kPatience)) ++inside_;
  }

  void leave() {
    if (depth() > 0 && --depth() == 0) --inside_;
  }

  // Both inside a call. A capture that began before callbacks did only ends.
  void begin_capture() { ++captures_; }
  void end_capture() {
    int count = captures_;
    while (count > 0 && !captures_.compare_exchange_weak(count, count - 1)) {
    }
  }

  // `work` must not need the GIL, which a thread at the gate may hold.
  template <class Work>
  void keep_closed_for(Work work) {
    ++depth();  // This thread's own calls pass.
    // A capture may need the launches of several threads, so the gate stays open for it.
    const auto close_between_captures = [this] {
      if (captures_ > 0) return false;
      close();
      if (captures_ > 0) closed_ = false;
      return closed_.load();
    };
    if (!await(close_between_captures, kCapturePatience)) close();
    work();
    closed_ = false;
    --depth();
  }

 private:
  // A call that lasts so long is waiting for the GPU, perhaps for work that is held back here.
  static constexpr std::chrono::seconds kPatience{5};
  static constexpr std::chrono::seconds kCapturePatience{30};

  void close() {
    closed_ = true;
    await([this] { return inside_ == 0; }, kPatience);
  }

  template <class Condition>
  static bool await(Condition holds, std::chrono::seconds limit) {
    if (holds()) return true;
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      if (holds()) return true;
    }
    return false;
  }

  int& depth() const {
    thread_local uint64_t generation = 0;
    thread_local int depth = 0;
    if (generation != generation_) generation = generation_, depth = 0;
    return depth;
  }

  std::atomic<uint64_t> generation_{0};
  std::atomic<int> inside_{0};
  std::atomic<int> captures_{0};
  std::atomic<bool> closed_{false};
};

}  // namespace framelane::cupti
