#include "os/headroom.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "os/descriptor.h"

namespace framelane {
namespace {

constexpr int64_t kReserve = 16 << 20;  // Taking the last page would only move the failure.

struct Controller {
  const char *root, *limit, *usage, *prefix;
};
constexpr Controller kCgroupV2{"/sys/fs/cgroup", "/memory.max", "/memory.current", ""};
constexpr Controller kCgroupV1{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
                               "/memory.usage_in_bytes", "total_"};

// The number behind `key` at the start of a line. None also for a limit of "max".
std::optional<int64_t> number_in(const std::string& path, const std::string& key = "") {
  const std::string text = "\n" + read_file(path).value_or("");
  const size_t at = text.find("\n" + key);
  if (at == std::string::npos) return std::nullopt;
  const char* const start = text.c_str() + at + 1 + key.size();
  char* end;
  const int64_t number = std::strtoll(start, &end, 10);
  return end == start ? std::nullopt : std::optional(number);
}

void add_cgroup(const Controller& controller, const std::string& folder, int64_t wanted,
                std::vector<Headroom>& found) {
  const auto limit = number_in(folder + controller.limit);
  const auto usage = limit ? number_in(folder + controller.usage) : std::nullopt;
  if (!usage) return;
  int64_t free = *limit - *usage;
  if (free < wanted) {
    for (const char* pages : {"active_file ", "inactive_file "}) {
      const int64_t cached =
          number_in(folder + "/memory.stat", concat(controller.prefix, pages)).value_or(0);
      if (__builtin_add_overflow(free, cached, &free)) free = INT64_MAX;
    }
  }
  found.push_back({free, concat("under the cgroup limit of ", *limit, " bytes")});
}

}  // namespace

// A sandbox may hide any of these files. The kernel's own refusal is then the only check.
std::vector<Headroom> headrooms(int64_t wanted) {
  std::vector<Headroom> found;
  if (const auto kib = number_in("/proc/meminfo", "MemAvailable:")) {
    found.push_back({*kib * 1024, "on this machine"});
  }
  std::istringstream lines(read_file("/proc/self/cgroup").value_or(""));
  for (std::string id, names, path; std::getline(lines, id, ':') &&
                                    std::getline(lines, names, ':') && std::getline(lines, path);) {
    if (!names.empty() && concat(",", names, ",").find(",memory,") == std::string::npos) continue;
    const Controller& controller = names.empty() ? kCgroupV2 : kCgroupV1;
    // Limits are inherited, and a container sees its own cgroup as the root.
    for (; path.size() > 1 && path[0] == '/'; path.resize(path.rfind('/'))) {
      add_cgroup(controller, controller.root + path, wanted, found);
    }
    add_cgroup(controller, controller.root, wanted, found);
  }
  return found;
}

void require_headroom(uint64_t size) {
  const int64_t wanted = std::min<uint64_t>(size, INT64_MAX - kReserve) + kReserve;
  for (const Headroom& headroom : headrooms(wanted)) {
    if (wanted <= headroom.bytes) continue;
    throw Error(ErrorKind::kLimitExceeded, size, " bytes of memory are needed, but only ",
                std::max<int64_t>(headroom.bytes - kReserve, 0), " are left ", headroom.place,
                ". Use smaller frames, or hold fewer.");
  }
}

}  // namespace framelane
