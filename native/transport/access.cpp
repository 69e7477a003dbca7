#include "transport/access.h"

#include <grp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "os/descriptor.h"
#include "transport/address.h"

namespace framelane {
namespace {

bool contains(const std::vector<gid_t>& groups, gid_t group) {
  return std::count(groups.begin(), groups.end(), group) > 0;
}

std::vector<gid_t> groups_of_peer(int socket) {
  constexpr int kPeerGroups = 59;  // An old libc has no name for it.
  socklen_t size = 0;
  getsockopt(socket, SOL_SOCKET, kPeerGroups, nullptr, &size);  // It fails, and gives the size.
  std::vector<gid_t> groups(size / sizeof(gid_t));
  if (getsockopt(socket, SOL_SOCKET, kPeerGroups, groups.data(), &size) != 0) groups.clear();
  return groups;
}

std::vector<gid_t> own_groups() {
  std::vector<gid_t> groups(std::max(getgroups(0, nullptr), 0));
  groups.resize(std::max(getgroups(groups.size(), groups.data()), 0));
  groups.push_back(getegid());
  return groups;
}

Error foreign_folder(const std::string& folder, const struct stat& status) {
  return Error(ErrorKind::kAccessDenied, "the lane folder ", folder, " belongs to user ",
               status.st_uid, ", and this is user ", geteuid(),
               ". Set FRAMELANE_DIR to a folder of your own, or of a group that you are in and "
               "that the writer names with group=.");
}

// None for a folder of this user or of root.
std::optional<struct stat> status_unless_ours(const std::string& folder) {
  struct stat status;
  if (folder != default_folder()) {
    checked(stat(folder.c_str(), &status), "stat");
    return status.st_uid == 0 || status.st_uid == geteuid() ? std::nullopt : std::optional(status);
  }
  checked(lstat(folder.c_str(), &status), "lstat");  // Anybody can plant a link or folder in /tmp.
  if (status.st_uid != geteuid()) throw foreign_folder(folder, status);
  return std::nullopt;
}

void make_folders(const std::string& folder, mode_t mode) {
  if (status_of(folder)) return;
  make_folders(folder_of(folder), 0777);
  if (mkdir(folder.c_str(), mode) != 0 && errno != EEXIST) throw system_error(errno, "mkdir");
}

}  // namespace

Peer peer_of(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  checked(getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size), "getsockopt");
  return {credentials.pid, credentials.uid, credentials.gid};
}

bool is_admitted(int socket, Group group) {
  const Peer peer = peer_of(socket);
  return peer.uid == geteuid() ||
         (group && (peer.gid == *group || contains(groups_of_peer(socket), *group)));
}

gid_t group_named(const std::string& name) {
  group entry, *found = nullptr;
  std::vector<char> members(4096);
  while (getgrnam_r(name.c_str(), &entry, members.data(), members.size(), &found) == ERANGE) {
    members.resize(2 * members.size());
  }
  if (!found || name.find('\0') != name.npos) {
    throw Error(ErrorKind::kInvalid, "there is no Unix group '", printable(name), "'");
  }
  return found->gr_gid;
}

std::optional<struct stat> status_of(const std::string& path) {
  struct stat status;
  return stat(path.c_str(), &status) == 0 ? std::optional(status) : std::nullopt;
}

bool is_shared_with_us(const std::optional<struct stat>& status, mode_t permission) {
  return status && (status->st_mode & permission) && contains(own_groups(), status->st_gid);
}

void prepare_folder(const std::string& folder, Group group) {
  if (group && folder == default_folder()) {
    throw Error(ErrorKind::kInvalid,
                "the default lane folder is private, so a group could not enter it. Set "
                "FRAMELANE_DIR to a shared folder, or give the path of a socket.");
  }
  if (group) make_shared_folder(folder, *group, 0750);
  make_folders(folder, 0700);
  const auto status = status_unless_ours(folder);
  if (status && status->st_gid != group) throw foreign_folder(folder, *status);
}

void make_shared_folder(const std::string& folder, gid_t group, mode_t mode) {
  if (status_of(folder)) return;
  make_folders(folder_of(folder), 0777);
  std::string unready = folder_of(folder) + "/.framelane-XXXXXX";
  checked(mkdtemp(unready.data()) ? 0 : -1, "mkdtemp");
  try {
    share(unready, group, mode);
  } catch (const Error&) {
    rmdir(unready.c_str());
    throw;
  }
  // It fails if another listener was first.
  if (std::rename(unready.c_str(), folder.c_str()) != 0) rmdir(unready.c_str());
}

void share(const std::string& path, gid_t group, mode_t mode) {
  if (lchown(path.c_str(), -1, group) != 0) {
    if (errno != EPERM) throw system_error(errno, "chown");
    throw Error(ErrorKind::kAccessDenied, "user ", geteuid(), " is not a member of group ", group);
  }
  checked(chmod(path.c_str(), mode), "chmod");
}

bool check_folder_of(const std::string& path) {
  const std::string folder = folder_of(path);
  if (!status_of(folder) && errno == ENOENT) return false;
  const auto status = status_unless_ours(folder);
  if (status && !is_shared_with_us(status, S_IXGRP) &&
      !is_shared_with_us(status_of(path), S_IWGRP)) {
    throw foreign_folder(folder, *status);
  }
  return true;
}

Error not_admitted(const std::string& path) {
  return Error(
      ErrorKind::kAccessDenied, path, " does not admit user ", geteuid(),
      ". Run both ends as one user, or have the writer pass group= with a group of yours.");
}

}  // namespace framelane
