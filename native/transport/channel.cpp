#include "transport/channel.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <memory>
#include <system_error>

#include "os/link_thread.h"
#include "transport/address.h"

namespace framelane {
namespace {

constexpr size_t kMaxDescriptors = 4;
constexpr int kSocketType = SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC;

struct Rights {
  alignas(cmsghdr) char bytes[CMSG_SPACE(sizeof(int) * kMaxDescriptors)];
};

bool fits_an_address(const std::string& path) {
  return path.size() < sizeof(sockaddr_un::sun_path);
}

template <class Call>
int call_with_address(Call call, int socket, const std::string& path) {
  if (!fits_an_address(path)) return ENAMETOOLONG;
  sockaddr_un address{AF_UNIX, {}};
  path.copy(address.sun_path, path.size());
  return call(socket, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 ? 0 : errno;
}

// A long path is reached through a descriptor of its start.
template <class Call>
int call_through(Call call, int socket, const std::string& start, const std::string& rest) {
  const Descriptor link(open(start.c_str(), O_PATH | O_CLOEXEC));
  return link ? call_with_address(call, socket, concat("/proc/self/fd/", link.get(), rest)) : errno;
}

int option_of(int socket, int name) {
  int value = -1;
  socklen_t size = sizeof value;
  getsockopt(socket, SOL_SOCKET, name, &value, &size);
  return value;
}

// Returns 0 or an errno.
int send_packet(int socket, const msghdr& packet) {
  const auto send = [&] {
    return sendmsg(socket, &packet, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? errno : 0;
  };
  if (const int failure = send(); failure != ETOOMANYREFS) return failure;
  // The kernel caps a user's descriptors in flight by the sender's soft limit for open ones.
  const LinkLock one_at_a_time;
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  const int failure = send();
  setrlimit(RLIMIT_NOFILE, &limit);
  return failure;
}

}  // namespace

uint64_t max_descriptors_in_flight() {
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_max;
}

Descriptor new_socket() { return Descriptor(checked(socket(AF_UNIX, kSocketType, 0), "socket")); }

int connect_to(int socket, const std::string& path) {
  return fits_an_address(path) ? call_with_address(::connect, socket, path)
                               : call_through(::connect, socket, path, "");
}

int bind_to(int socket, const std::string& path) {
  return fits_an_address(path)
             ? call_with_address(::bind, socket, path)
             : call_through(::bind, socket, folder_of(path), "/" + file_name_of(path));
}

Channel::Channel(Descriptor socket) : socket_(std::move(socket)) {
  if (option_of(fd(), SO_DOMAIN) != AF_UNIX || option_of(fd(), SO_TYPE) != SOCK_SEQPACKET) {
    throw Error(ErrorKind::kProtocol,
                "the peer sent a descriptor that is the wrong kind of socket");
  }
  peer_ = peer_of(fd());
}

std::optional<Channel> Channel::connect(const std::string& path) try {
  if (!check_folder_of(path)) return std::nullopt;
  // Far cheaper than a socket, for a reader who looks again and again.
  if (!status_of(path) && errno == ENOENT) return std::nullopt;
  Descriptor socket = new_socket();
  if (const int failure = connect_to(socket.get(), path)) throw system_error(failure, "connect");
  Channel channel(std::move(socket));
  if (channel.peer().uid == geteuid()) return channel;
  // Another user's socket is trusted only when it is shared with a group that we are in.
  const auto status = status_of(path);
  if (!status) return std::nullopt;
  if (!is_shared_with_us(status, S_IWGRP)) throw not_admitted(path);
  return channel;
} catch (const Error& error) {
  if (error.kind != ErrorKind::kSystem) throw;
  switch (error.number) {
    case ENOENT:
    case ECONNREFUSED:
    case EAGAIN:
      return std::nullopt;
    case EACCES:
    case EPERM:
      throw not_admitted(path);
    case EPROTOTYPE:
      throw Error(ErrorKind::kProtocol, path, " is another program's socket");
    default:
      throw Error(ErrorKind::kInvalid, "cannot reach ", path, ": ",
                  std::generic_category().message(error.number));
  }
}

std::optional<Channel> Channel::accept(int listening_socket) {
  const int fd = accept4(listening_socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  // EINVAL is from one that has been shut down.
  if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED || errno == EINVAL)) return std::nullopt;
  return Channel(Descriptor(checked(fd, "accept")));
}

std::pair<Channel, Descriptor> Channel::create_pair() {
  int fds[2];
  checked(socketpair(AF_UNIX, kSocketType, 0, fds), "socketpair");
  return {Channel(Descriptor(fds[0])), Descriptor(fds[1])};
}

bool Channel::send(const Message& message, const std::vector<int>& fds) const {
  if (fds.size() > kMaxDescriptors) throw Error(ErrorKind::kInvalid, "too many descriptors");
  std::string bytes = encode(message);
  iovec content{bytes.data(), bytes.size()};
  Rights rights{};
  msghdr packet{};
  packet.msg_iov = &content;
  packet.msg_iovlen = 1;
  if (!fds.empty()) {
    const size_t size = sizeof(int) * fds.size();
    packet.msg_control = rights.bytes;
    packet.msg_controllen = CMSG_SPACE(size);
    cmsghdr* const header = CMSG_FIRSTHDR(&packet);
    header->cmsg_len = CMSG_LEN(size);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), fds.data(), size);
  }
  const int failure = send_packet(fd(), packet);
  if (failure == EAGAIN || failure == ETOOMANYREFS || failure == ENOBUFS || failure == ENOMEM) {
    return false;
  }
  if (failure == 0 || failure == EPIPE || failure == ECONNRESET || failure == ENOTCONN) return true;
  throw system_error(failure, "sendmsg");
}

std::optional<Received> Channel::receive(size_t max_size) const {
  const std::unique_ptr<char[]> bytes(new char[max_size]);
  iovec content{bytes.get(), max_size};
  Rights rights;
  msghdr packet{};
  packet.msg_iov = &content;
  packet.msg_iovlen = 1;
  packet.msg_control = rights.bytes;
  packet.msg_controllen = CMSG_LEN(sizeof(int) * kMaxDescriptors);
  const ssize_t size = recvmsg(fd(), &packet, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0 && errno == EAGAIN) return std::nullopt;
  // It is reported once, ahead of the messages that are still queued.
  if (size < 0 && errno == ECONNRESET) return receive(max_size);
  if (size < 0) throw HungUp();
  std::vector<Descriptor> files;
  for (cmsghdr* header = CMSG_FIRSTHDR(&packet); header; header = CMSG_NXTHDR(&packet, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
      int received;
      std::memcpy(&received, CMSG_DATA(header) + at, sizeof received);
      files.emplace_back(received);
    }
  }
  if (packet.msg_flags & MSG_CTRUNC && files.size() < kMaxDescriptors) {
    throw system_error(EMFILE, "recvmsg");
  }
  if (packet.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) {
    throw Error(ErrorKind::kProtocol, "the peer sent an oversized message");
  }
  if (size == 0) throw HungUp();
  return Received{decode({bytes.get(), static_cast<size_t>(size)}), std::move(files)};
}

}  // namespace framelane
