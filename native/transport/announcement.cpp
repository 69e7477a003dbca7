#include "transport/announcement.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <set>

#include "protocol/checksum.h"

namespace framelane {
namespace {

// Each writer in the backlog keeps memory and descriptors alive.
constexpr int kBacklog = 16;
constexpr char kSuffix[] = ".wait";
// Members of a lane's group may not write to its folder, so the writer makes this one for them.
constexpr char kGroupFolder[] = "/.waiting";

struct Place {
  std::string folder;
  std::string prefix;  // Of the files for one lane.
};

std::string prefix_for(const std::string& key) { return "." + hexadecimal(checksum(key)) + "."; }

// The part that does not exist yet is taken as it is.
std::string resolved(const std::string& path) {
  char real[PATH_MAX];
  if (realpath(path.c_str(), real)) return real[1] ? real : "";
  return path == "/" ? "" : resolved(folder_of(path)) + "/" + file_name_of(path);
}

// Containers see one folder under different paths, so only the file's name counts.
Place beside(const Address& lane, const char* subfolder = "") {
  return {folder_of(lane.path) + subfolder, prefix_for(file_name_of(lane.path))};
}

Place fallback(const Address& lane) {
  return {default_folder(),
          prefix_for(resolved(folder_of(lane.path)) + "/" + file_name_of(lane.path))};
}

std::optional<WaitingReader> contact(const std::string& path, Group group) {
  Descriptor file(open((path + kLockSuffix).c_str(), O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat socket_status;
  if (!file || lstat(path.c_str(), &socket_status) != 0 || !S_ISSOCK(socket_status.st_mode)) {
    return std::nullopt;
  }
  char content[1024];
  const ssize_t size = pread(file.get(), content, sizeof content, 0);
  if (size < 8 || file.status().st_uid != socket_status.st_uid) return std::nullopt;
  const Message message = decode({content + 8, static_cast<size_t>(size - 8)});
  if (!std::holds_alternative<Join>(message)) return std::nullopt;
  WaitingReader reader{std::get<Join>(message), {}, {}, 0};
  Descriptor socket = new_socket();
  const int failure = connect_to(socket.get(), path);
  if (failure == 0 && is_admitted(socket.get(), group)) {
    reader.channel = Channel(std::move(socket));
  } else if (failure == EAGAIN &&
             (socket_status.st_uid == geteuid() || socket_status.st_gid == group)) {
    std::memcpy(&reader.missed_before, content, 8);
    reader.file = std::move(file);
  } else {
    return std::nullopt;
  }
  return reader;
}

// A program that opens a thousand lanes should not probe a thousand files for each.
bool is_sweep_due(const std::string& folder) {
  static uint64_t last_folder = 0;
  static int64_t last_ns = 0;
  const bool is_due = checksum(folder) != last_folder || now_ns() - last_ns > kSecond;
  if (is_due) last_folder = checksum(folder), last_ns = now_ns();
  return is_due;
}

bool is_default_folder_ours() try {
  return check_folder_of(default_folder() + "/lane");
} catch (const Error&) {
  return false;
}

}  // namespace

std::unique_ptr<Announcement> Announcement::make(const Address& lane, const Join& join,
                                                 bool only_beside) {
  const auto try_at = [&](const Place& place, bool is_fallback) -> std::unique_ptr<Announcement> {
    try {
      // No other folder is made, since the writer may need it with another owner or group.
      if (place.folder == default_folder()) prepare_folder(place.folder, std::nullopt);
      if (faccessat(AT_FDCWD, place.folder.c_str(), W_OK, AT_EACCESS) != 0) return nullptr;
      const auto folder = status_of(place.folder);
      const Group group = is_shared_with_us(folder, S_IWGRP) ? Group(folder->st_gid) : std::nullopt;
      const auto path = concat(place.folder, "/", place.prefix, hexadecimal(join.token), kSuffix);
      return std::make_unique<Announcement>(lane, path, group, join, is_fallback);
    } catch (const Error&) {
      return nullptr;
    }
  };
  if (auto made = try_at(beside(lane), false)) return made;
  if (auto made = try_at(beside(lane, kGroupFolder), false)) return made;
  return only_beside ? nullptr : try_at(fallback(lane), true);
}

Announcement::Announcement(const Address& lane, const std::string& path, Group group,
                           const Join& join, bool is_fallback)
    : is_fallback(is_fallback),
      lane_path_(lane.path),
      listener_(socket_at(path), group, kBacklog, std::string(8, '\0') + encode(join)) {}

void Announcement::refuse_more() { shutdown(fd(), SHUT_RD); }

std::optional<Channel> Announcement::accept() {
  while (std::optional<Channel> writer = Channel::accept(fd())) {
    const uid_t user = writer->peer().uid;
    if (user == geteuid()) return writer;
    // As for a reader that connects. But a short-lived writer's socket may be gone by now.
    const auto folder = status_of(folder_of(lane_path_)), socket = status_of(lane_path_);
    const bool owns_lane = (folder && folder->st_uid == user) ||
                           (is_shared_with_us(socket, S_IWGRP) && socket->st_uid == user);
    if (!is_fallback && owns_lane) return writer;
  }
  return std::nullopt;
}

uint64_t Announcement::take_missed_frames() {
  uint64_t total = 0;
  if (pread(listener_.lock_fd(), &total, sizeof total, 0) != sizeof total || total < missed_)
    return 0;
  return total - std::exchange(missed_, total);
}

void WaitingReader::count_missed(uint64_t frames) const {
  const uint64_t total = missed_before + frames;
  [[maybe_unused]] const ssize_t written = pwrite(file.get(), &total, sizeof total, 0);
}

std::vector<WaitingReader> find_waiting_readers(const Address& lane, Group group) {
  std::vector<Place> places{beside(lane)};
  if (group) {
    places.push_back(beside(lane, kGroupFolder));
    try {
      make_shared_folder(places.back().folder, *group, S_ISVTX | 0770);
    } catch (const Error&) {  // Members then find the lane by looking, and count what they miss.
    }
  }
  const bool sweeps = is_sweep_due(places[0].folder);
  // The fallback comes first, since a reader gives it up only once it has a better place.
  if (places[0].folder != default_folder() && is_default_folder_ours()) {
    places.insert(places.begin(), fallback(lane));
  }
  std::vector<WaitingReader> found;
  std::set<std::string> tokens;  // A reader that is moving is in two places.
  for (const Place& place : places) {
    const std::vector<std::string> names = list_folder(place.folder);
    if (sweeps) sweep(place.folder, names);
    for (const std::string& name : names) {
      if (!starts_with(name, place.prefix) || !ends_with(name, kSuffix)) continue;
      try {
        if (tokens.count(name.substr(place.prefix.size()))) continue;
        if (auto reader = contact(place.folder + "/" + name, group)) {
          found.push_back(std::move(*reader));
          tokens.insert(name.substr(place.prefix.size()));
        }
      } catch (const Error&) {  // It learns what is wrong when it connects by itself.
      }
    }
  }
  return found;
}

void sweep_lane_folder() {
  const std::string folder = lane_folder();
  sweep(folder, list_folder(folder));
}

}  // namespace framelane
