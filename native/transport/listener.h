// Sole ownership of an address, and the letting in of those who connect to it.
#pragma once

#include <functional>
#include <list>

#include "os/link_thread.h"
#include "os/waiter.h"
#include "transport/address.h"
#include "transport/channel.h"
#include "transport/profilers.h"

namespace framelane {

inline constexpr char kLockSuffix[] = ".lock";

// The address is locked but not served: its owner is just starting, or just dying.
struct OwnerInTransit : Error {
  explicit OwnerInTransit(const Error& error) : Error(error) {}
};

// A lock file beside the socket decides who owns the address. The kernel unlocks it when its owner
// dies. Both have the sticky bit, which cleaners of /tmp respect, and by which we know our own.
class Listener {
 public:
  // The lock file gets `content`, and the group may then write to it too.
  Listener(const Address& address, Group group, int backlog, std::string_view content = {});
  Listener(const Listener&) = delete;
  ~Listener() { close(); }

  int fd() const { return socket_.get(); }
  int lock_fd() const { return lock_.get(); }
  bool is_in_place() const;

 private:
  void take_lock(Group group, std::string_view content);
  void require_vacant() const;
  void listen(Group group, int backlog);
  void close();

  Birth birth_;
  const Address address_;
  const std::string lock_path_;
  Descriptor socket_, lock_;
  std::optional<struct stat> serving_;
};

// Removes the files of listeners that have died. `names` are those in the folder.
void sweep(const std::string& folder, const std::vector<std::string>& names);

// Calls `open`, with the link lock, again and again while the address's last owner is leaving.
void outlast_handover(Caller& caller, const std::function<void()>& open);

void tell_of_clean_close(const std::vector<Channel>& followers) noexcept;

// Accepts connections, checks who they are, and waits for their first message.
// It needs the link lock.
class Acceptor {
 public:
  struct Owner {
    // It moves the channel away to keep it. It may throw kProtocol or kLimitExceeded.
    std::function<void(Channel&, Received&)> greet;
    std::function<void()> on_shortage;
    std::function<void(const Profiler&)> on_profiler;
  };

  Acceptor(const Address& address, Group group, Owner owner);
  ~Acceptor();

  // Those who asked how its owner ends. Unless they are taken, they hear that it closed.
  std::vector<Channel> take_followers() { return std::exchange(followers_, {}); }

  // Why newcomers cannot be let in at present.
  const std::optional<std::string>& shortage() const { return shortage_; }

 private:
  struct Newcomer {
    Channel channel;
    Watch watch;
    Timer patience;
  };
  using Place = std::list<Newcomer>::iterator;

  void resume();
  void accept();
  void hear(Place newcomer);
  void admit_follower(Channel& channel);
  void give_up_on(Place newcomer);
  void note_shortage(const Error& error);

  Birth birth_;
  const std::string title_;
  const Group group_;
  const Owner owner_;
  Listener listener_;
  Watch watch_;
  Timer pause_, relief_;
  std::list<Newcomer> newcomers_;
  std::vector<Channel> followers_;
  std::optional<std::string> shortage_;
};

}  // namespace framelane
