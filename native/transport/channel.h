// A connected socket that carries whole messages with their descriptors, and never blocks.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "os/descriptor.h"
#include "protocol/messages.h"
#include "transport/access.h"

namespace framelane {

// The peer has gone, and all that it sent has been received.
struct HungUp : std::exception {};

struct Received {
  Message message;
  std::vector<Descriptor> files;

  template <class Body>
  const Body* as() const {
    return std::get_if<Body>(&message);
  }
};

Descriptor new_socket();
// These two take a path of any length, and return 0 or an errno.
int connect_to(int socket, const std::string& path);
int bind_to(int socket, const std::string& path);

class Channel {
 public:
  Channel() = default;
  // Throws kProtocol unless it is a socket of our kind.
  explicit Channel(Descriptor socket);

  // None while nobody is listening. Throws if the listener or its folder is not to be trusted.
  static std::optional<Channel> connect(const std::string& path);
  // None while nobody is there.
  static std::optional<Channel> accept(int listening_socket);
  // One end, and the descriptor of the other.
  static std::pair<Channel, Descriptor> create_pair();

  explicit operator bool() const { return bool(socket_); }
  int fd() const { return socket_.get(); }
  const Peer& peer() const { return peer_; }

  // False when there is no room now. A peer that has gone shows in receive().
  bool send(const Message& message, const std::vector<int>& fds = {}) const;
  // None when nothing is waiting. Throws HungUp, kProtocol or kLimitExceeded.
  std::optional<Received> receive(size_t max_size = kMaxMessageSize) const;
  // Tells the peer why it is being dropped.
  void refuse(const Error& error) const { send(refusal_for(error)); }
  void close() { socket_.close(); }

 private:
  Descriptor socket_;
  Peer peer_{};
};

// How many descriptors may wait in the sockets of this user at once.
uint64_t max_descriptors_in_flight();

}  // namespace framelane
