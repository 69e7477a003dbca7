// The whole core through the C API, with threads wherever the header allows them.
// Usage: c_api_stress SCENARIO ADDRESS. Link with --wrap=mmap.
#include <poll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "include/framelane.h"
#include "require.h"

using framelane::test::require;

// The core replaces pages that other threads may still use. The kernel does that in one step, but
// ThreadSanitizer would take it for a write.
extern "C" void* __real_mmap(void*, size_t, int, int, int, off_t);
extern "C" void* __wrap_mmap(void* at, size_t size, int access, int flags, int fd, off_t offset) {
  if (!(flags & MAP_FIXED)) return __real_mmap(at, size, access, flags, fd, offset);
  return reinterpret_cast<void*>(syscall(SYS_mmap, at, size, access, flags, fd, offset));
}

extern "C" const char* __tsan_default_options() { return "atexit_sleep_ms=0"; }

namespace {

constexpr int kPatienceMs = 20'000;
constexpr int64_t kPatienceNs = kPatienceMs * int64_t{1'000'000};

const char* address;

bool is_ivshmem() { return std::strncmp(address, "ivshmem:", 8) == 0; }

void expect(fl_status status, fl_status wanted = FL_OK) {
  if (status == wanted) return;
  const std::string problem = "status " + std::to_string(status) + ": " + fl_last_error();
  require(false, problem.c_str());
}

class Threads {
 public:
  ~Threads() { join(); }
  void start(std::function<void()> body, int count = 1) {
    while (count-- > 0) threads_.emplace_back(body);
  }
  void join() {
    for (; !threads_.empty(); threads_.pop_back()) threads_.back().join();
  }

 private:
  std::vector<std::thread> threads_;
};

// All of a frame follows from a key, which travels as its timestamp.
int64_t words_of(uint64_t key) { return key % 61 == 0 ? 20'000 + key % 9000 : key * 37 % 900; }
size_t meta_size_of(uint64_t key) { return key % 11 == 0 ? 5000 + key % 2000 : key % 200; }
uint64_t word_of(uint64_t key, size_t index) { return key << 32 | index; }
std::string meta_of(uint64_t key) { return std::string(meta_size_of(key), char(key)); }

fl_status write_frame(fl_writer* writer, uint64_t key, int64_t timeout_ns = kPatienceNs) {
  int64_t length = words_of(key);
  const auto fill = [&](void* data) {
    for (int64_t i = 0; i < length; ++i) static_cast<uint64_t*>(data)[i] = word_of(key, i);
  };
  std::vector<uint64_t> words(length);
  const fl_array array{"words", {words.data(), {kDLCPU, 0}, 1, {kDLUInt, 64, 1}, &length, {}, 0}};
  const std::string meta = meta_of(key);
  fl_publish_options options = FL_PUBLISH_OPTIONS_INIT;
  options.meta = meta.data();
  options.meta_size = meta.size();
  options.timestamp_ns = key;
  if (key % 2 == 0) {
    fill(words.data());
    return fl_writer_write(writer, &array, 1, &options, timeout_ns, nullptr);
  }
  fl_draft* draft;
  if (key % 5 == 0) {
    if (const fl_status status = fl_writer_loan(writer, &array, 1, timeout_ns, &draft))
      return status;
    fl_draft_discard(draft, nullptr);
  }
  if (const fl_status status = fl_writer_loan(writer, &array, 1, timeout_ns, &draft)) return status;
  fill(fl_draft_array(draft, 0)->tensor.data);
  return fl_draft_publish(draft, &options, nullptr);
}

// Returns its key.
uint64_t check(const fl_frame* frame) {
  const fl_frame_info& info = *fl_frame_get_info(frame);
  const uint64_t key = info.timestamp_ns;
  const DLTensor* const tensor = fl_frame_find(frame, "words");
  require(tensor && tensor->ndim == 1 && tensor->shape[0] == words_of(key), "wrong layout");
  require(std::string_view(static_cast<const char*>(info.meta), info.meta_size) == meta_of(key),
          "wrong meta");
  bool is_whole = true;
  for (int64_t i = 0; i < tensor->shape[0]; ++i) {
    is_whole &= static_cast<const uint64_t*>(tensor->data)[i] == word_of(key, i);
  }
  require(is_whole || !fl_frame_is_valid(frame), "overwritten frame");
  return key;
}

uint64_t check_and_release(fl_frame* frame) {
  const uint64_t key = check(frame);
  fl_frame_release(frame, nullptr);
  return key;
}

fl_writer* open_writer(uint64_t max_bytes = 0) {
  fl_writer_options options = FL_WRITER_OPTIONS_INIT;
  options.max_bytes = max_bytes;
  fl_writer* writer;
  expect(fl_writer_open(address, &options, &writer));
  return writer;
}

fl_reader* open_reader(fl_mode mode, uint32_t flags = 0) {
  fl_reader_options options = FL_READER_OPTIONS_INIT;
  options.mode = mode;
  options.flags = flags;
  options.depth = 16;
  options.max_held = 16;
  options.connect_timeout_ns = kPatienceNs;
  fl_reader* reader;
  expect(fl_reader_open(address, &options, &reader));
  return reader;
}

fl_reader_stats stats_of(fl_reader* reader) {
  fl_reader_stats stats = FL_READER_STATS_INIT;
  expect(fl_reader_get_stats(reader, &stats));
  return stats;
}

// Null at the end of the stream.
fl_frame* read_frame(fl_reader* reader) {
  fl_frame* frame;
  const fl_status status = fl_reader_read(reader, kPatienceNs, &frame);
  if (status != FL_END_OF_STREAM) expect(status);
  return frame;
}

// Checks and releases frames on a thread of its own.
class Releaser {
 public:
  Releaser() {
    thread_.start([this] {
      while (fl_frame* const frame = pop()) check_and_release(frame);
    });
  }
  ~Releaser() { push(nullptr); }

  void push(fl_frame* frame) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return frames_.size() < 3; });
    frames_.push_back(frame);
    changed_.notify_all();
  }

 private:
  fl_frame* pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !frames_.empty(); });
    fl_frame* const frame = frames_.front();
    frames_.pop_front();
    changed_.notify_all();
    return frame;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<fl_frame*> frames_;
  Threads thread_;
};

// Three threads write, three share a FIFO reader, two share a latest one, and one releases.
void share_ends() {
  constexpr uint64_t kFrames = 1500;
  fl_writer* const writer = open_writer();
  fl_reader *const fifo = open_reader(FL_FIFO, FL_NO_COPY), *const latest = open_reader(FL_LATEST);
  expect(fl_writer_wait_for_readers(writer, 2, kPatienceNs));
  std::vector<std::atomic<int>> times_read(kFrames);
  std::atomic<uint64_t> next_key{0};
  {
    Releaser releaser;
    Threads readers, writers;
    const auto read_all = [&] {
      while (fl_frame* const frame = read_frame(fifo)) {
        fl_frame_retain(frame);
        releaser.push(frame);
        ++times_read.at(check_and_release(frame));
      }
    };
    const auto read_newest = [&] {
      for (uint64_t last = 0; fl_frame* const frame = read_frame(latest); stats_of(fifo)) {
        const uint64_t seq = fl_frame_get_info(frame)->seq;
        require(std::exchange(last, seq) < seq, "repeated frame");
        check_and_release(frame);
      }
    };
    const auto write = [&] {
      for (uint64_t key; (key = next_key++) < kFrames;) {
        expect(write_frame(writer, key));
        fl_writer_stats stats = FL_WRITER_STATS_INIT;
        if (key % 50 == 0) expect(fl_writer_get_stats(writer, &stats));
      }
    };
    readers.start(read_all, 3);
    readers.start(read_newest, 2);
    writers.start(write, 3);
    writers.join();
    fl_writer_close(writer);
  }
  for (const auto& times : times_read) require(times == 1, "a frame was lost or repeated");
  for (fl_reader* const reader : {fifo, latest}) {
    const fl_reader_stats stats = stats_of(reader);
    require(stats.received + stats.dropped == kFrames && stats.held == 0, "miscounted frames");
    fl_reader_close(reader);
  }
}

// Readers join a capped lane, and leave with a frame that must outlive them.
void come_and_go() {
  fl_writer* const writer = open_writer(4 << 20);
  std::atomic<int> visitors{3}, seeds{0};
  Threads threads;
  const auto visit = [&] {
    std::mt19937 random(++seeds);
    fl_frame* kept = nullptr;
    for (int i = 0; i < (is_ivshmem() ? 10 : 40); ++i) {
      const uint32_t flags = random() % 8;
      const fl_mode mode = random() % 2 ? FL_FIFO : FL_LATEST;
      fl_reader* const reader = open_reader(mode, flags);
      for (uint64_t count = random() % 12, last = 0; count > 0; --count) {
        if (kept) check_and_release(kept);
        require((kept = read_frame(reader)), "the lane ended early");
        const fl_frame_info& info = *fl_frame_get_info(kept);
        require(last == 0 || info.seq == last + 1 + info.dropped, "miscounted drops");
        require(mode == FL_LATEST || info.dropped == 0, "missed frame");
        last = info.seq;
      }
      fl_reader_close(reader);
    }
    if (kept) check_and_release(kept);
    --visitors;
  };
  threads.start(visit, 3);
  std::atomic<uint64_t> next_key{0};
  const auto write = [&] {
    for (; visitors > 0; std::this_thread::yield()) expect(write_frame(writer, next_key++));
  };
  threads.start(write, 2);
  threads.join();
  fl_writer_close(writer);
}

// Writers close or fail, one after another, under readers that reconnect.
void restart() {
  constexpr uint64_t kWriters = 12, kFramesEach = 25, kLast = kWriters * kFramesEach - 1;
  fl_reader* const fifo = open_reader(FL_FIFO, FL_RECONNECT | FL_NO_WAIT);
  fl_reader* const latest = open_reader(FL_LATEST, FL_RECONNECT | FL_NO_WAIT);
  Threads threads;
  for (fl_reader* const reader : {fifo, latest}) {
    threads.start([=] {
      Releaser releaser;
      for (uint64_t due = 0; due <= kLast;) {
        fl_frame* const frame = read_frame(reader);
        require(frame, "a reader that reconnects saw an end");
        const uint64_t key = check(frame), dropped = fl_frame_get_info(frame)->dropped;
        require(key >= due, "repeated frame");
        // The next writer of a region overwrites what is unread.
        if (reader == fifo) require(key == due + (is_ivshmem() ? dropped : 0), "missed frame");
        due = key + 1;
        releaser.push(frame);
      }
    });
  }
  for (uint64_t key = 0, turn = 0; turn < kWriters; ++turn) {
    fl_writer* const writer = open_writer();
    for (uint64_t i = 0; i < kFramesEach; ++i) expect(write_frame(writer, key++));
    turn % 3 == 1 ? fl_writer_fail(writer, "on purpose") : fl_writer_close(writer);
  }
  threads.join();
  for (fl_reader* const reader : {fifo, latest}) {
    const fl_reader_stats stats = stats_of(reader);
    require(stats.received + stats.dropped == kLast + 1, "miscounted frames");
    fl_reader_close(reader);
  }
}

// One thread serves two readers with fl_wait, and one a third as an event loop. All the while,
// every call is interrupted.
void wait_and_interrupt() {
  constexpr uint64_t kFrames = 600;
  fl_writer* const writer = open_writer();
  fl_reader* const readers[] = {open_reader(FL_FIFO), open_reader(FL_FIFO), open_reader(FL_FIFO)};
  expect(fl_writer_wait_for_readers(writer, 3, kPatienceNs));
  Threads threads;
  fl_frame* none;
  uint8_t ready[2];
  threads.start([&] { expect(fl_reader_read(readers[2], FL_FOREVER, &none), FL_INTERRUPTED); });
  threads.start([&] { expect(fl_wait(readers, 2, FL_FOREVER, ready), FL_INTERRUPTED); });
  threads.start([&] { expect(fl_writer_wait_for_readers(writer, 4, FL_FOREVER), FL_INTERRUPTED); });
  fl_reader_interrupt(readers[1]);
  fl_reader_interrupt(readers[2]);
  fl_writer_interrupt(writer);
  threads.join();

  uint64_t due[3] = {};
  // False when there is no frame now.
  const auto read_now = [&](int index) {
    fl_frame* frame;
    const fl_status status = fl_reader_read(readers[index], 0, &frame);
    if (status == FL_TIMEOUT || status == FL_INTERRUPTED) return false;
    expect(status);
    require(check_and_release(frame) == due[index]++, "missed frame");
    return true;
  };
  std::atomic<int> running{3};
  threads.start([&] {
    while (due[0] < kFrames || due[1] < kFrames) {
      const fl_status status = fl_wait(readers, 2, kPatienceNs, ready);
      if (status == FL_INTERRUPTED) continue;
      expect(status);
      for (int i = 0; i < 2; ++i) require(!ready[i] || read_now(i), "it was not ready");
    }
    --running;
  });
  threads.start([&] {
    pollfd descriptor{fl_reader_fd(readers[2]), POLLIN, 0};
    while (due[2] < kFrames) {
      require(read_now(2) || poll(&descriptor, 1, kPatienceMs) == 1, "lost wake-up");
    }
    --running;
  });
  threads.start([&] {
    for (uint64_t key = 0; key < kFrames;) {
      if (const fl_status status = write_frame(writer, key); status != FL_INTERRUPTED) {
        expect(status);
        ++key;
      }
    }
    --running;
  });
  // The event loop is spared, since an interrupt would make up for a lost wake-up.
  for (; running > 0; poll(nullptr, 0, 1)) {
    fl_reader_interrupt(readers[0]);
    fl_writer_interrupt(writer);
  }
  threads.join();
  fl_writer_close(writer);
  for (fl_reader* const reader : readers) {
    fl_status status;
    while ((status = fl_reader_read(reader, kPatienceNs, &none)) == FL_INTERRUPTED) {
    }
    expect(status, FL_END_OF_STREAM);
    fl_reader_close(reader);
  }
}

// Two threads write. Two read one member, and others join the share, give frames back and leave.
void split_work() {
  constexpr uint64_t kFrames = 1500;
  const auto open_member = [] {
    fl_reader_options options = FL_READER_OPTIONS_INIT;
    options.share = "work";
    options.max_held = 16;
    fl_reader* reader;
    expect(fl_reader_open(address, &options, &reader));
    return reader;
  };
  fl_writer* const writer = open_writer();
  fl_reader *const steady = open_member(), *const recent = open_reader(FL_RECENT, FL_WRITABLE);
  expect(fl_writer_wait_for_readers(writer, 2, kPatienceNs));
  std::vector<std::atomic<int>> times_done(kFrames);
  std::atomic<uint64_t> next_key{0}, done{0}, given_back{0};
  {
    Releaser releaser;
    // Only a first attempt fails, so that no frame is given up.
    const auto work_on = [&](fl_frame* frame) {
      const uint64_t key = check(frame);
      if (key % 7 == 0 && fl_frame_get_info(frame)->attempt == 1) {
        ++given_back;
      } else {
        ++times_done.at(key);
        fl_frame_done(frame);
        ++done;
      }
      releaser.push(frame);
    };
    const auto work = [&] {
      while (fl_frame* const frame = read_frame(steady)) work_on(frame);
    };
    const auto visit = [&] {
      while (done < kFrames) {
        fl_reader* const reader = open_member();
        fl_frame* frame;
        for (int i = 0; i < 10 && fl_reader_read(reader, 1'000'000, &frame) == FL_OK; ++i) {
          fl_frame_retain(frame);
          work_on(frame);
          check_and_release(frame);
        }
        fl_reader_close(reader);
      }
    };
    const auto read_recent = [&] {
      while (fl_frame* const frame = read_frame(recent)) check_and_release(frame);
    };
    const auto write = [&] {
      for (uint64_t key; (key = next_key++) < kFrames;) expect(write_frame(writer, key));
    };
    Threads readers, until_done;
    readers.start(work, 2);
    readers.start(read_recent);
    until_done.start(visit, 2);
    until_done.start(write, 2);
    until_done.join();
    fl_writer_stats stats = FL_WRITER_STATS_INIT;
    expect(fl_writer_get_stats(writer, &stats));
    require(stats.undone + stats.given_up + stats.dropped == 0, "work is left");
    require(stats.retried == given_back, "a frame was retried without a failure");
    fl_writer_close(writer);
  }
  for (const auto& times : times_done) require(times == 1, "a frame was lost or done twice");
  fl_reader_close(steady);
  fl_reader_close(recent);
}

// Writers come and go on three threads, and two threads read their collector.
void collect() {
  constexpr uint64_t kWriters = 18, kFramesEach = 50;
  fl_reader_options options = FL_READER_OPTIONS_INIT;
  options.flags = FL_COLLECT;
  options.writers = kWriters;
  options.max_held = 16;
  fl_reader* collector;
  expect(fl_reader_open(address, &options, &collector));
  std::vector<std::atomic<int>> times_read(kWriters * kFramesEach);
  std::atomic<uint64_t> next_writer{0};
  {
    Releaser releaser;
    const auto read = [&] {
      for (; fl_frame* const frame = read_frame(collector); stats_of(collector)) {
        const fl_frame_info& info = *fl_frame_get_info(frame);
        const uint64_t key = check(frame);
        require(key == std::stoull(info.writer) * kFramesEach + info.seq - 1, "wrong writer");
        ++times_read.at(key);
        releaser.push(frame);
      }
    };
    const auto write = [&] {
      for (uint64_t index; (index = next_writer++) < kWriters;) {
        const std::string name = std::to_string(index);
        fl_writer_options sender = FL_WRITER_OPTIONS_INIT;
        sender.connect_as = name.c_str();
        fl_writer* writer;
        expect(fl_writer_open(address, &sender, &writer));
        for (uint64_t i = 0; i < kFramesEach; ++i) {
          expect(write_frame(writer, index * kFramesEach + i));
        }
        fl_writer_close(writer);
      }
    };
    Threads threads;
    threads.start(read, 2);
    threads.start(write, 3);
  }
  for (const auto& times : times_read) require(times == 1, "a frame was lost or repeated");
  const fl_reader_stats stats = stats_of(collector);
  require(stats.writers_ended == kWriters && stats.writers_failed == 0, "miscounted writers");
  fl_reader_close(collector);
}

}  // namespace

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> scenarios{
      {"share_ends", share_ends}, {"come_and_go", come_and_go},
      {"restart", restart},       {"wait_and_interrupt", wait_and_interrupt},
      {"split_work", split_work}, {"collect", collect}};
  address = arguments[2];
  setenv("FRAMELANE_SILENCE_S", "60", true);  // A busy machine must not cause an eviction.
  fl_set_log_handler([](const char* line) { require(false, line); });
  scenarios.at(arguments[1])();
}
