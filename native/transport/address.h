// Addresses: a name in the lane folder, the path of a socket, or a region shared with a VM.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace framelane {

inline constexpr char kSocketSuffix[] = ".sock";

struct Address {
  enum class Kind { kSocket, kIvshmem, kFmvk };

  std::string name;  // As the user gave it.
  std::string path;  // Absolute. Of a socket, a backing file, or a PCI device's memory.
  Kind kind;

  std::string quoted() const { return '"' + name + '"'; }
};

// Throws kInvalid, or kDevice for a PCI device that is not there.
Address parse_address(std::string_view text);
// For text that is known to be a path, whatever it begins with.
Address socket_at(std::string_view path);

std::string default_folder();
std::string lane_folder();

// The PCI addresses of this guest's ivshmem devices.
std::vector<std::string> ivshmem_devices();

std::string folder_of(const std::string& path);
std::string file_name_of(const std::string& path);

}  // namespace framelane
