// The connecting side of a handshake. All of this needs the link lock.
#pragma once

#include <functional>

#include "os/link_thread.h"
#include "transport/channel.h"

namespace framelane {

// Sends a greeting over one channel, and waits for the answer.
class Handshake {
 public:
  struct Owner {
    Message greeting;
    std::vector<int> fds;
    std::function<void(Channel, Received)> on_answer;  // What it throws is a failure.
    std::function<void(const Error&)> on_failure;
  };

  Handshake(Owner owner, std::function<void()> on_hang_up)
      : owner(std::move(owner)), on_hang_up_(std::move(on_hang_up)) {}

  void start(Channel channel);
  // Takes the answer now, if it is there.
  void poll();
  void stop();
  bool is_running() const { return bool(channel_); }

  const Owner owner;

 private:
  const std::function<void()> on_hang_up_;
  Channel channel_;
  Watch watch_;
};

// Looks for a listener until one answers.
class Connector {
 public:
  // `on_nobody` is called whenever there is none.
  Connector(std::string path, Handshake::Owner owner, std::function<void()> on_nobody = {});

  void start();
  // Also after an answer that led nowhere.
  void retry_later();
  // Takes the answer now, if it is there.
  void poll() { handshake_.poll(); }
  void stop();

  bool is_looking() const { return handshake_.is_running() || retry_.is_running(); }
  bool finds_nobody() const { return finds_nobody_; }
  // `role` is what listens.
  std::string explain_wait(const std::string& role) const;

 private:
  void try_once();

  const std::string path_;
  const std::function<void()> on_nobody_;
  Handshake handshake_;
  Timer retry_;
  int64_t since_ns_ = 0;
  bool finds_nobody_ = false;
};

}  // namespace framelane
