#include "os/copy.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <system_error>

#include "os/thread.h"
#include "protocol/error.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace framelane {
namespace {

constexpr size_t kChunk = 128 << 10;
constexpr size_t kBytesPerThread = 768 << 10;  // Less does not repay waking a thread.
constexpr size_t kMaxThreads = 8;  // Leaves a large machine's other cores to the pipeline.
constexpr int64_t kStallNs = 500'000, kRestPerStall = 200, kLongestRestNs = 2'000'000'000;
constexpr uint64_t kCalmCopies = 32;  // A stall after so many is chance.

using Copier = void (*)(char* to, const char* from, size_t size);

void copy_cached(char* to, const char* from, size_t size) { std::memcpy(to, from, size); }

#if defined(__x86_64__)
__attribute__((target("avx2"))) void stream_lines_avx2(char* to, const char* from, size_t size) {
  for (size_t line = 0; line < size; line += 64) {
    __builtin_prefetch(from + line + 4096, 0, 2);  // The CPU's own prefetch stops at each page.
    for (size_t at = line; at < line + 64; at += 32) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at)));
    }
  }
}

void stream_lines_sse2(char* to, const char* from, size_t size) {
  for (size_t at = 0; at < size; at += 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
}

// Streaming stores skip reading the old content, which is a third of a plain copy's traffic.
void copy_streaming(char* to, const char* from, size_t size) {
  static const Copier stream_lines =
      __builtin_cpu_supports("avx2") ? stream_lines_avx2 : stream_lines_sse2;
  const size_t lead = std::min(size, -reinterpret_cast<uintptr_t>(to) % 64);
  const size_t body = (size - lead) / 64 * 64;
  std::memcpy(to, from, lead);
  stream_lines(to + lead, from + lead, body);
  std::memcpy(to + lead + body, from + lead + body, size - lead - body);
  _mm_sfence();  // A release store alone does not order streaming stores.
}
#else
// aarch64 cores switch to streaming by themselves when they see whole lines written.
constexpr Copier copy_streaming = copy_cached;
#endif

// A frame that stays in the cache is better left there for its readers. The limit is low because
// the reported size may be that of many caches, and a reader on another one is then slowed.
size_t streaming_threshold() {
  static const size_t threshold =
      std::clamp<long>(sysconf(_SC_LEVEL3_CACHE_SIZE) / 8, 1 << 20, 4 << 20);
  return threshold;
}

size_t usable_cpus() {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : kMaxThreads;
}

// Threads take chunks as they come free, so a helper that wakes late only does less.
struct Job {
  Copier copy;
  char* to;
  const char* from;
  size_t size;
  std::atomic<size_t> next{0};
  std::atomic<size_t> helping{0};

  void work() {
    for (size_t at; (at = next.fetch_add(kChunk, std::memory_order_relaxed)) < size;) {
      copy(to + at, from + at, std::min(kChunk, size - at));
    }
  }
};

class Crew {
 public:
  // Never freed, since its threads live as long as the process. A fork gets a new one.
  static Crew& instance() {
    static std::atomic<Crew*> current{nullptr};
    Crew* crew = current.load();
    if (crew && !crew->birth_.inherited()) return *crew;
    auto* fresh = new Crew;
    if (current.compare_exchange_strong(crew, fresh)) return *fresh;
    delete fresh;
    return *crew;
  }

  void run(Job& job, size_t helpers) {
    const int64_t start_ns = now_ns();
    const bool shared = start_ns >= alone_until_ns_ && offer(job, helpers);
    job.work();
    if (!shared) return;
    {
      std::lock_guard lock(mutex_);
      job_ = nullptr;
      vacancies_ = 0;
    }
    const int64_t done_ns = now_ns();
    for (int turns = 0; job.helping.load(std::memory_order_acquire) > 0; ++turns) {
      turns < 2000 ? cpu_relax() : static_cast<void>(sched_yield());
    }
    // A helper that loses its core within a chunk holds the frame up. On a busy machine that costs
    // more than helping gains, so it is tried seldom enough to stay out of the 95th percentile.
    const int64_t end_ns = now_ns();
    const bool has_stalled = end_ns - done_ns > kStallNs;
    if (has_stalled && calm_copies_.exchange(0) < kCalmCopies) {
      alone_until_ns_ = end_ns + std::min(kRestPerStall * (end_ns - start_ns), kLongestRestNs);
    } else if (!has_stalled) {
      ++calm_copies_;
    }
  }

 private:
  // False while the crew is busy with another thread's frame.
  bool offer(Job& job, size_t helpers) {
    {
      std::lock_guard lock(mutex_);
      if (job_) return false;
      try {
        for (; threads_ < helpers; ++threads_) start_thread("framelane-copy", [this] { help(); });
      } catch (const Error&) {
        // At the thread limit the copy is only slower.
      }
      job_ = &job;
      vacancies_ = helpers;
    }
    wake_two();
    return true;
  }

  // Helpers wake each other, which leaves the caller free to copy.
  void wake_two() {
    wanted_.notify_one();
    wanted_.notify_one();
  }

  void help() {
    for (;;) {
      std::unique_lock lock(mutex_);
      wanted_.wait(lock, [this] { return vacancies_ > 0; });
      Job& job = *job_;
      ++job.helping;
      const bool more = --vacancies_ > 0;
      lock.unlock();
      if (more) wake_two();
      job.work();
      job.helping.fetch_sub(1, std::memory_order_release);
    }
  }

  Birth birth_;
  std::atomic<int64_t> alone_until_ns_{0};
  std::atomic<uint64_t> calm_copies_{kCalmCopies};  // Since the last stall.
  std::mutex mutex_;
  std::condition_variable wanted_;
  Job* job_ = nullptr;
  size_t vacancies_ = 0;
  size_t threads_ = 0;
};

}  // namespace

void copy_frame(void* to, const void* from, size_t size) {
  if (size == 0) return;
  if (size < kBytesPerThread) return static_cast<void>(std::memcpy(to, from, size));
  Job job{size >= streaming_threshold() ? copy_streaming : copy_cached, static_cast<char*>(to),
          static_cast<const char*>(from), size};
  const size_t threads = std::min({size / kBytesPerThread, usable_cpus(), kMaxThreads});
  threads > 1 ? Crew::instance().run(job, threads - 1) : job.work();
}

void copy_rows(void* to, const std::vector<uintptr_t>& rows, size_t size) {
  if (size == 0) return;
  const Copier copy = rows.size() * size >= streaming_threshold() ? copy_streaming : copy_cached;
  for (size_t i = 0; i < rows.size(); ++i) {
    copy(static_cast<char*>(to) + i * size, reinterpret_cast<const char*>(rows[i]), size);
  }
}

}  // namespace framelane
