// The events of a profile, kept in a bounded buffer that the GIL guards.
#pragma once

#include "os/thread.h"
#include "python/support.h"

namespace framelane::trace {

enum Kind : uint8_t { kPublished = 0, kTaken = 1, kReleased = 2, kBatch = 3 };

using Values = std::array<int64_t, 6>;

extern bool is_on;

// The time while a profile runs, and otherwise 0.
inline int64_t stamp() { return is_on ? now_ns() : 0; }

// `label` says whose event it is, and None that it is nobody's business. Runs no Python code.
void record(Kind kind, PyObject* label, const Values& values);

}  // namespace framelane::trace
