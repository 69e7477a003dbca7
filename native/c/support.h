// What the two halves of the C binding share.
#pragma once

#pragma GCC visibility push(default)
#include "include/framelane.h"
#pragma GCC visibility pop

#include <algorithm>
#include <cstring>
#include <vector>

#include "cuda/gpu.h"
#include "cuda/use.h"
#include "os/waiter.h"
#include "protocol/arrays.h"

namespace framelane {

// Also keeps the message for fl_last_error.
fl_status fail(const Error& error);
// For a catch block.
fl_status fail_with_current_exception();

// No exception leaves the library.
template <class Body>
fl_status guarded(Body body) {
  try {
    return body();
  } catch (const std::exception&) {
    return fail_with_current_exception();
  }
}

inline void require(const void* argument, const char* name) {
  if (!argument) throw Error(ErrorKind::kInvalid, name, " must not be NULL");
}

inline int64_t as_timeout(int64_t timeout_ns) {
  if (timeout_ns < FL_FOREVER)
    throw Error(ErrorKind::kInvalid, "a timeout is 0 or more, or FL_FOREVER");
  return timeout_ns == FL_FOREVER ? kForever : timeout_ns;
}

// The caller's struct may be of an older or a newer header. Members that it lacks keep their
// defaults.
void copy_options(void* ours, size_t our_size, const void* theirs);

template <class Options>
Options with_defaults(Options defaults, const Options* given) {
  if (given && given->size == sizeof defaults) return *given;
  if (given) copy_options(&defaults, sizeof defaults, given);
  return defaults;
}

template <class Stats>
fl_status copy_stats(Stats ours, Stats* theirs) {
  require(theirs, "stats");
  if (theirs->size < sizeof(size_t))
    throw Error(ErrorKind::kInvalid, "stats must begin with their size");
  ours.size = std::min(theirs->size, sizeof ours);
  std::memcpy(theirs, &ours, ours.size);
  return FL_OK;
}

struct InterruptibleCaller final : Caller {
  void check_interrupt() override {
    if (is_interrupted.exchange(false))
      throw Error(ErrorKind::kInterrupted, "the call was interrupted");
  }
  std::atomic<bool> is_interrupted{false};
};

// The arrays of a draft or frame. They refer to the layout.
class Arrays {
 public:
  void describe(const Layout& layout, uint8_t* data, const Gpu* gpu);
  const fl_array* at(size_t index) const {
    return index >= count_ ? nullptr : index == 0 ? &first_ : &others_[index - 1];
  }

 private:
  size_t count_ = 0;
  fl_array first_;  // Most frames have no other, and so need no allocation.
  std::vector<fl_array> others_;
};

// What to wait for when the user names `stream`, or none, for memory on `gpu` or the host.
GpuWork work_on(void* stream, const Gpu* gpu);

}  // namespace framelane
