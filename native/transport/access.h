// Who may meet whom: the same user, and the members of a group that the listener names.
#pragma once

#include <sys/stat.h>

#include <optional>
#include <string>

#include "protocol/error.h"

namespace framelane {

using Group = std::optional<gid_t>;

struct Peer {
  pid_t pid;  // 0 when it is in a PID namespace that we cannot see. For display only.
  uid_t uid;
  gid_t gid;
};

Peer peer_of(int socket);
bool is_admitted(int socket, Group group);

gid_t group_named(const std::string& name);

// None if there is no such file, or it cannot be reached.
std::optional<struct stat> status_of(const std::string& path);
// Whether the file gives `permission` to a group that we are in.
bool is_shared_with_us(const std::optional<struct stat>& status, mode_t permission);

// Makes the folder that a listener needs, or checks the one that is there.
void prepare_folder(const std::string& folder, Group group);
// It appears with its permissions set, or a member who is waiting would be turned away.
void make_shared_folder(const std::string& folder, gid_t group, mode_t mode);
void share(const std::string& path, gid_t group, mode_t mode);

// Before connecting. False while there is no folder.
bool check_folder_of(const std::string& path);
Error not_admitted(const std::string& path);

}  // namespace framelane
