// File descriptors, and what the failure of a system call means.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "protocol/error.h"

namespace framelane {

// Raises the soft limit on descriptors, for an end with many peers. Each takes up to a dozen, and
// the usual limit is 1,024.
void allow_descriptors();

// A shortage is kLimitExceeded and names its limit. The rest is kSystem. `bytes` is what the call
// asked for, or 0.
Error system_error(int number, const char* call, uint64_t bytes = 0);

template <class Result>
Result checked(Result result, const char* call, uint64_t bytes = 0) {
  if (result < 0) throw system_error(errno, call, bytes);
  return result;
}

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() { close(); }

  static Descriptor open(const std::string& path, int flags, mode_t mode = 0);
  static Descriptor duplicate(int fd);

  explicit operator bool() const { return fd_ >= 0; }
  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  void close();
  struct stat status() const;

 private:
  int fd_ = -1;
};

inline bool is_same_file(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

// The start of a small file, such as those in /proc. None if it cannot be read.
std::optional<std::string> read_file(const std::string& path);

// None if the folder cannot be read.
std::vector<std::string> list_folder(const std::string& path);

}  // namespace framelane
