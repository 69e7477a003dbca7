// How much memory the machine and this process's cgroups still have to give.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace framelane {

struct Headroom {
  int64_t bytes;
  std::string place;  // As in "5 bytes are left on this machine".
};

// The page cache is counted as free only where less than `wanted` is left without it.
std::vector<Headroom> headrooms(int64_t wanted);

// Refuses an allocation that would wake the out-of-memory killer.
void require_headroom(uint64_t size);

}  // namespace framelane
