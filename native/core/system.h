// Thin wrappers over the kernel: the clock, forks, mappings and wake-up descriptors.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <functional>
#include <mutex>

namespace framelane {

inline int64_t now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
}

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Grows by one in the child of every fork.
extern uint32_t fork_count;
// Grows by one before every fork. If it has changed, a child may have the views that we had then.
extern std::atomic<uint32_t> forks_begun;

// Tells whether its owner was made in a parent process, whose locks and pages are not ours.
class Birth {
 public:
  bool inherited() const { return count_ != fork_count; }

 private:
  uint32_t count_ = fork_count;
};

// Starts a detached thread that takes no signals, so that Ctrl-C reaches a thread that can act.
void start_thread(const char* name, std::function<void()> body);

// A shared mapping of a file, from any offset. It keeps no descriptor.
class Mapping {
 public:
  Mapping(int fd, size_t size, uint64_t offset, bool writable, bool populate = false);
  // The same pages at another address.
  explicit Mapping(const Mapping* original);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  template <class T>
  T* as() const {
    return static_cast<T*>(address_);
  }

  // Lets go of the file and leaves zeros in its place, so that late users touch nothing shared.
  void discard();

 private:
  void* first_page() const { return static_cast<char*>(address_) - lead_; }

  void* address_;
  size_t lead_;  // From the start of the first page.
  size_t size_;
};

// Makes `epoll_fd` readable on each ring. The epoll's owner gets no hold on the bell, so it has no
// way to make a ring block.
void connect_bell(int bell_fd, int epoll_fd);

// An eventfd that an edge-triggered epoll watches. Nobody reads it.
class Bell {
 public:
  Bell();
  explicit Bell(int fd_to_duplicate);  // -1 makes a bell that is silent.
  Bell(const Bell&) = delete;
  ~Bell() { close(); }

  void connect(int epoll_fd) { connect_bell(fd_, epoll_fd); }
  void ring();
  void close();

 private:
  Birth birth_;
  std::mutex mutex_;
  int fd_;
};

// Throws errno as a std::system_error when `result` is negative.
int checked(int result, const char* call);

}  // namespace framelane
