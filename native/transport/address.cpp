#include "transport/address.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "os/descriptor.h"
#include "protocol/checksum.h"

namespace framelane {
namespace {

constexpr size_t kMaxStemSize = 200, kMaxFileNameSize = 240;
constexpr char kPciDevices[] = "/sys/bus/pci/devices/";

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// With no "." and no doubled or final slash. ".." stays, since a link may precede it.
std::string absolute(std::string_view path) {
  char current[PATH_MAX];
  if (path[0] != '/' && !getcwd(current, sizeof current)) {
    throw Error(ErrorKind::kInvalid, "the current folder is gone, so ", path, " leads nowhere");
  }
  const std::string whole = concat(path[0] == '/' ? "" : current, "/", path, "/");
  std::string result;
  for (size_t start = 0, end; (end = whole.find('/', start)) != whole.npos; start = end + 1) {
    const std::string part = whole.substr(start, end - start);
    if (!part.empty() && part != ".") result += "/" + part;
  }
  return result.empty() ? "/" : result;
}

bool is_path(std::string_view text) {
  return starts_with(text, "/") || starts_with(text, "./") || starts_with(text, "../");
}

bool is_pci_address(std::string_view text) {
  constexpr std::string_view kForm = "xxxx:xx:xx.x";
  return std::equal(text.begin(), text.end(), kForm.begin(), kForm.end(), [](char c, char wanted) {
    return wanted == 'x' ? (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f') : c == wanted;
  });
}

std::string find_device(std::string_view scheme, const std::string& wanted) {
  const std::vector<std::string> found = ivshmem_devices();
  if (wanted == "auto" && found.size() == 1) return found[0];
  if (std::count(found.begin(), found.end(), wanted) > 0) return wanted;
  if (found.empty()) {
    throw Error(ErrorKind::kDevice,
                "this machine has no ivshmem device (PCI 1af4:1110). Give the guest one with "
                "-device ivshmem-plain. On the host, name the backing file: \"",
                scheme, "/dev/shm/vm1\".");
  }
  std::string choices;
  for (const auto& one : found)
    choices += concat(choices.empty() ? "" : ", ", "\"", scheme, one, "\"");
  throw Error(ErrorKind::kDevice,
              wanted == "auto" ? "there are several ivshmem devices" : wanted + " is not ivshmem",
              ". Choose from ", choices);
}

std::string path_of_region(std::string_view scheme, std::string_view place) {
  if (is_path(place) && is_printable(place)) return absolute(place);
  std::string device(place);
  for (char& c : device) c = c >= 'A' && c <= 'F' ? c - 'A' + 'a' : c;
  if (place == "auto" || is_pci_address(device)) {
    return kPciDevices + find_device(scheme, device) + "/resource2";
  }
  throw Error(ErrorKind::kInvalid, "\"", scheme,
              "\" is followed by \"auto\", a PCI address such as \"0000:00:03.0\", or the path of "
              "a backing file, unlike '",
              printable(shortened(place, 80)), "'");
}

}  // namespace

Address parse_address(std::string_view text) {
  for (const auto& [scheme, kind] :
       {std::pair{"ivshmem:", Address::Kind::kIvshmem}, std::pair{"fmvk:", Address::Kind::kFmvk}}) {
    if (!starts_with(text, scheme)) continue;
    return {std::string(text), path_of_region(scheme, text.substr(std::strlen(scheme))), kind};
  }
  if (is_path(text)) return socket_at(text);
  require_name(text, "a lane's name");
  if (text.find_first_of("/:") != text.npos) {
    throw Error(ErrorKind::kInvalid, "a lane's name has no \"/\" or \":\", unlike '", text,
                "'. A socket path begins with \"/\".");
  }
  const std::string stem =
      text.size() > kMaxStemSize ? ":" + hexadecimal(checksum(text)) : std::string(text);
  return {std::string(text), concat(lane_folder(), "/", stem, kSocketSuffix),
          Address::Kind::kSocket};
}

Address socket_at(std::string_view text) {
  const std::string path = text.empty() || !is_printable(text) ? "/" : absolute(text);
  if (path == "/" || file_name_of(path).size() > kMaxFileNameSize) {
    throw Error(ErrorKind::kInvalid, "'", printable(shortened(text, 300)),
                "' cannot be the path of a socket");
  }
  return {std::string(text), path, Address::Kind::kSocket};
}

// Neither $XDG_RUNTIME_DIR nor $TMPDIR: cron and ssh would see other values than a shell.
std::string default_folder() { return concat("/tmp/framelane-", geteuid()); }

std::string lane_folder() {
  std::string folder = environment("FRAMELANE_DIR");
  if (folder == "~" || starts_with(folder, "~/")) folder.replace(0, 1, environment("HOME"));
  return folder.empty() ? default_folder() : absolute(folder);
}

std::vector<std::string> ivshmem_devices() {
  std::vector<std::string> found;
  for (const std::string& device : list_folder(kPciDevices)) {
    if (read_file(kPciDevices + device + "/vendor") == "0x1af4\n" &&
        read_file(kPciDevices + device + "/device") == "0x1110\n") {
      found.push_back(device);
    }
  }
  std::sort(found.begin(), found.end());
  return found;
}

std::string folder_of(const std::string& path) {
  return path.substr(0, std::max<size_t>(path.rfind('/'), 1));
}

std::string file_name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

}  // namespace framelane
