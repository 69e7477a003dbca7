#pragma once

#include <cstdio>
#include <cstdlib>

namespace framelane::test {

inline void require(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", otherwise);
  std::_Exit(1);
}

}  // namespace framelane::test
