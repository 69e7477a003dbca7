#include "transport/listener.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <system_error>

#include "protocol/checksum.h"

namespace framelane {
namespace {

// A peer that was only paused loses nothing by these limits: it connects again.
constexpr int64_t kPatienceNs = 2 * kSecond;
constexpr size_t kMaxNewcomers = 64;
constexpr size_t kMaxFollowers = 16;

constexpr int64_t kPauseNs = 100 * kMillisecond;
constexpr int64_t kShortageNs = 500 * kMillisecond;  // One who is still kept out renews it sooner.

bool is_same(const std::string& path, const struct stat& known) {
  struct stat status;
  return lstat(path.c_str(), &status) == 0 && is_same_file(status, known);
}

void unlink_socket(const std::string& path) {
  struct stat status;
  if (lstat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode)) unlink(path.c_str());
}

std::string unready_path(const std::string& path) {
  return concat(folder_of(path), "/.", hexadecimal(checksum(file_name_of(path))), ".new");
}

Error in_use(const Address& address) {
  return Error(ErrorKind::kNameInUse, address.quoted(),
               " belongs to a live process. Stop it, or choose another name.");
}

// For failures to make files.
[[noreturn]] void explain(const Error& error, const std::string& path) {
  if (error.kind != ErrorKind::kSystem) throw;
  if (error.number == EACCES || error.number == EPERM) {
    throw Error(ErrorKind::kAccessDenied, "user ", geteuid(), " may not create ", path,
                ". Set FRAMELANE_DIR to a folder of your own.");
  }
  throw Error(ErrorKind::kInvalid, "cannot create ", path, ": ",
              std::generic_category().message(error.number));
}

const Address& with_folder(const Address& address, Group group) {
  try {
    prepare_folder(folder_of(address.path), group);
  } catch (const Error& error) {
    explain(error, address.path);
  }
  return address;
}

}  // namespace

Listener::Listener(const Address& address, Group group, int backlog, std::string_view content)
    : address_(address), lock_path_(address.path + kLockSuffix), socket_(new_socket()) {
  try {
    take_lock(group, content);
    require_vacant();
    listen(group, backlog);
  } catch (const Error& error) {
    close();
    explain(error, address.path);
  }
}

void Listener::take_lock(Group group, std::string_view content) {
  const int flags = (content.empty() ? O_RDONLY : O_RDWR) | O_CREAT | O_NOFOLLOW | O_NONBLOCK;
  while (!lock_) {
    Descriptor lock = Descriptor::open(lock_path_, flags, S_ISVTX | 0600);
    if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK) throw system_error(errno, "flock");
      lock.close();
      require_vacant();
      throw OwnerInTransit(in_use(address_));
    }
    // The last owner may have unlinked this file between our open and our lock.
    if (is_same(lock_path_, lock.status())) lock_ = std::move(lock);
  }
  if (!content.empty()) checked(pwrite(lock_.get(), content.data(), content.size(), 0), "write");
  if (lock_.status().st_uid != geteuid()) return;
  fchmod(lock_.get(), S_ISVTX | 0600);
  if (group) share(lock_path_, *group, S_ISVTX | (content.empty() ? 0640 : 0660));
}

void Listener::require_vacant() const {
  struct stat status;
  if (lstat(address_.path.c_str(), &status) != 0) return;
  if (!S_ISSOCK(status.st_mode)) {
    throw Error(ErrorKind::kNameInUse, address_.path,
                " exists and is not a socket. Choose another path.");
  }
  const Descriptor probe = new_socket();
  const int failure = connect_to(probe.get(), address_.path);
  if (failure == ENOENT || failure == ECONNREFUSED) return;
  if (failure == EACCES || failure == EMFILE) throw system_error(failure, "connect");
  if (failure == 0 && peer_of(probe.get()).pid == getpid()) {
    throw Error(ErrorKind::kNameInUse, address_.quoted(),
                " is already open in this process. Close that one first.");
  }
  throw in_use(address_);  // Alive, though perhaps busy or of another kind.
}

// The socket appears under its name only when it is ready, with its permissions set.
void Listener::listen(Group group, int backlog) {
  const std::string unready = unready_path(address_.path);
  unlink(unready.c_str());
  if (const int failure = bind_to(fd(), unready)) throw system_error(failure, "bind");
  if (group) {
    share(unready, *group, S_ISVTX | 0660);
  } else {
    checked(chmod(unready.c_str(), S_ISVTX | 0600), "chmod");
  }
  checked(::listen(fd(), backlog), "listen");
  serving_ = status_of(unready);
  checked(std::rename(unready.c_str(), address_.path.c_str()), "rename");
}

bool Listener::is_in_place() const { return serving_ && is_same(address_.path, *serving_); }

// The files go while the lock is still held, so that a successor's are never the ones removed.
void Listener::close() {
  if (lock_ && !birth_.inherited()) {
    unlink(is_in_place() ? address_.path.c_str() : unready_path(address_.path).c_str());
    struct stat status;
    if (fstat(lock_.get(), &status) == 0 && is_same(lock_path_, status)) unlink(lock_path_.c_str());
  }
  socket_.close();
  lock_.close();
}

void sweep(const std::string& folder, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (!ends_with(name, kLockSuffix)) continue;
    const std::string lock_path = folder + "/" + name;
    struct stat status;
    if (lstat(lock_path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) ||
        !(status.st_mode & S_ISVTX) || status.st_uid != geteuid()) {
      continue;
    }
    const LinkLock no_fork_meanwhile;
    const Descriptor lock(open(lock_path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    if (!lock || flock(lock.get(), LOCK_EX | LOCK_NB) != 0) continue;
    if (!is_same(lock_path, lock.status())) continue;
    const std::string path = lock_path.substr(0, lock_path.size() - std::strlen(kLockSuffix));
    // Another program may have put a socket of its own there since.
    if (const auto socket = status_of(path); socket && socket->st_mode & S_ISVTX)
      unlink_socket(path);
    unlink_socket(unready_path(path));
    unlink(lock_path.c_str());
  }
}

void outlast_handover(Caller& caller, const std::function<void()>& open) {
  for (const int64_t deadline = now_ns() + kSecond;;) {
    try {
      const LinkLock link;
      return open();
    } catch (const OwnerInTransit&) {
      if (now_ns() > deadline) throw;
    }
    run_slowly(caller, [] { sleep_ns(5 * kMillisecond); });
    caller.check_interrupt();
  }
}

Acceptor::Acceptor(const Address& address, Group group, Owner owner)
    : title_(address.quoted()),
      group_(group),
      owner_(std::move(owner)),
      listener_(with_folder(address, group), group, 4096) {
  resume();
}

Acceptor::~Acceptor() {
  if (!birth_.inherited()) tell_of_clean_close(followers_);
}

void tell_of_clean_close(const std::vector<Channel>& followers) noexcept {
  for (const Channel& follower : followers) {
    try {
      follower.send(OwnerState{kClosed});
    } catch (const std::exception&) {  // No follower is worth a failed close.
    }
  }
}

void Acceptor::resume() {
  watch_.start(listener_.fd(), [this] { accept(); });
}

void Acceptor::accept() {
  std::optional<Channel> channel;
  try {
    if (!(channel = Channel::accept(listener_.fd()))) return;
  } catch (const Error& error) {
    watch_.stop();
    pause_.start(kPauseNs, [this] { resume(); });
    return note_shortage(error);
  }
  if (const uid_t user = channel->peer().uid; !is_admitted(channel->fd(), group_)) {
    log_warning(concat(title_, " turned away user ", user));
    return channel->refuse(Error(ErrorKind::kAccessDenied, "user ", user,
                                 " is not admitted. Run both ends as one user, or have the writer "
                                 "pass group= with a group of yours."));
  }
  if (newcomers_.size() >= kMaxNewcomers) give_up_on(newcomers_.begin());
  const Place newcomer = newcomers_.emplace(newcomers_.end());
  newcomer->channel = std::move(*channel);
  newcomer->patience.start(kPatienceNs, [this, newcomer] { give_up_on(newcomer); });
  newcomer->watch.start(newcomer->channel.fd(), [this, newcomer] { hear(newcomer); });
  hear(newcomer);
}

void Acceptor::hear(Place newcomer) {
  Channel& channel = newcomer->channel;
  try {
    std::optional<Received> first = channel.receive();
    if (!first) return;
    newcomer->watch.stop();
    if (first->as<Sample>()) {
      const Profiler& profiler = admit_profiler(channel, *first);
      if (owner_.on_profiler) owner_.on_profiler(profiler);
      first->message = Inquiry{};
    }
    if (const auto* inquiry = first->as<Inquiry>(); inquiry && inquiry->flags & Inquiry::kFollows) {
      admit_follower(channel);
    } else {
      owner_.greet(channel, *first);
    }
    if (!channel) shortage_.reset();
  } catch (const HungUp&) {
  } catch (const Error& error) {
    if (error.kind == ErrorKind::kProtocol || error.kind == ErrorKind::kAccessDenied) {
      log_warning(concat(title_, " dropped pid ", channel.peer().pid, ": ", error.what()));
      if (channel) channel.refuse(error);
    } else {
      note_shortage(error);  // It is ours, so the peer is left to connect again.
    }
  }
  newcomers_.erase(newcomer);
}

void Acceptor::admit_follower(Channel& channel) {
  // A follower sends nothing more, so whatever there is to read is its end.
  const auto has_left = [](const Channel& follower) {
    pollfd news{follower.fd(), POLLIN, 0};
    return poll(&news, 1, 0) > 0;
  };
  followers_.erase(std::remove_if(followers_.begin(), followers_.end(), has_left),
                   followers_.end());
  if (followers_.size() < kMaxFollowers && channel.send(OwnerState{kOpen})) {
    followers_.push_back(std::move(channel));
  }
}

void Acceptor::give_up_on(Place newcomer) {
  log_warning(concat(title_, " dropped pid ", newcomer->channel.peer().pid,
                     ": it stalled in the handshake"));
  newcomers_.erase(newcomer);
}

void Acceptor::note_shortage(const Error& error) {
  if (!shortage_) log_warning(concat(title_, " cannot let a newcomer in: ", error.what()));
  shortage_ = error.what();
  relief_.start(kShortageNs, [this] { shortage_.reset(); });
  if (owner_.on_shortage) owner_.on_shortage();
}

}  // namespace framelane
