#include "os/descriptor.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <memory>
#include <system_error>

namespace framelane {

void allow_descriptors() {
  constexpr rlim_t kWanted = 32768;
  rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= kWanted) return;
  limit.rlim_cur = std::min(kWanted, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}
namespace {

template <class Resource>
std::string soft_limit(Resource resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? "unlimited" : std::to_string(limit.rlim_cur);
}

std::string describe_shortage(int number, uint64_t bytes) {
  const std::string needed = bytes ? concat(bytes, " bytes are needed") : "more memory is needed";
  switch (number) {
    case EMFILE:
      return concat("this process has no file descriptors left (RLIMIT_NOFILE is ",
                    soft_limit(RLIMIT_NOFILE), "). Raise it with ulimit -n.");
    case ENFILE:
      return "the system has no file descriptors left. Raise fs.file-max.";
    case ENOMEM:
    case ENOSPC:
    case ENOBUFS:
      return concat(needed, ", but memory or address space has run out (RLIMIT_AS is ",
                    soft_limit(RLIMIT_AS), "). Raise it with ulimit -v, or hold less.");
    case EFBIG:
      return concat(needed, ", but RLIMIT_FSIZE is ", soft_limit(RLIMIT_FSIZE),
                    ", and it applies to shared memory too. Raise it with ulimit -f.");
    default:
      return {};
  }
}

}  // namespace

Error system_error(int number, const char* call, uint64_t bytes) {
  const std::string shortage = describe_shortage(number, bytes);
  Error error = shortage.empty() ? Error(ErrorKind::kSystem,
                                         std::generic_category().message(number), " in ", call)
                                 : Error(ErrorKind::kLimitExceeded, shortage);
  error.number = number;
  return error;
}

Descriptor Descriptor::open(const std::string& path, int flags, mode_t mode) {
  return Descriptor(checked(::open(path.c_str(), flags | O_CLOEXEC, mode), "open"));
}

Descriptor Descriptor::duplicate(int fd) {
  return Descriptor(checked(fcntl(fd, F_DUPFD_CLOEXEC, 0), "dup"));
}

void Descriptor::close() {
  if (fd_ >= 0) ::close(release());
}

struct stat Descriptor::status() const {
  struct stat result;
  checked(fstat(fd_, &result), "fstat");
  return result;
}

std::optional<std::string> read_file(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  char content[8192];
  const ssize_t size = file ? read(file.get(), content, sizeof content) : -1;
  return size < 0 ? std::nullopt : std::optional(std::string(content, size));
}

std::vector<std::string> list_folder(const std::string& path) {
  const auto close_folder = [](DIR* folder) { closedir(folder); };
  const std::unique_ptr<DIR, decltype(close_folder)> folder(opendir(path.c_str()), close_folder);
  if (!folder && (errno == EMFILE || errno == ENFILE)) throw system_error(errno, "opendir");
  std::vector<std::string> names;
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
    names.emplace_back(entry->d_name);
  }
  return names;
}

}  // namespace framelane
