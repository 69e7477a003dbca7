// The link thread: one for each process, which serves every socket, timer and heartbeat.
//
// All that is off the per-frame path is guarded by the link lock. The link thread holds it for each
// action, and any other thread may take it. It comes before the lock of a writer or reader. Nothing
// waits for a peer, the GPU or an interpreter while holding it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "os/thread.h"

namespace framelane {

class LinkLock {
 public:
  LinkLock();
  LinkLock(const LinkLock&) = delete;
  ~LinkLock();
};

// The rest needs the link lock.

// Starts the thread, so that nothing below can fail for lack of it.
void require_link_thread();

// Calls an action whenever a descriptor is readable. It must stop before that is closed.
class Watch {
 public:
  Watch() = default;
  Watch(const Watch&) = delete;
  ~Watch() { stop(); }

  void start(int fd, std::function<void()> on_readable);
  void stop();
  bool is_running() const { return id_ != 0; }

 private:
  int fd_ = -1;
  uint64_t id_ = 0;
};

// Calls an action once.
class Timer {
 public:
  Timer() = default;
  Timer(const Timer&) = delete;
  ~Timer() { stop(); }

  void start(int64_t delay_ns, std::function<void()> action);
  void stop();
  bool is_running() const { return key_.second != 0; }

 private:
  std::pair<int64_t, uint64_t> key_{0, 0};
};

// Like a Timer that nobody can stop.
void call_later(int64_t delay_ns, std::function<void()> action);

// Something open that a fork must not keep: its sockets would hide its parent's death.
class Resident {
 public:
  virtual ~Resident() = default;

  // Held across a fork, so that the child finds no change half made.
  virtual SpinLock* lock_for_forks() { return nullptr; }
  // In the child: drops every descriptor, and leaves the parent undisturbed.
  virtual void abandon() = 0;
  virtual void leave_at_exit() {}
};

void add_resident(std::shared_ptr<Resident> resident);
void remove_resident(const Resident* resident);
std::vector<std::shared_ptr<Resident>> residents();

// A line about a peer that was dropped, or the like. By default it goes to stderr. The handler may
// be called with the link lock held. These two need no lock.
void set_log_handler(void (*handler)(const std::string& line));
void log_warning(const std::string& line);

}  // namespace framelane
