// The per-frame half of framelane.Frame.
#pragma once

#include "python/arrays.h"

namespace framelane {

struct FrameObject {
  PyObject ob_base;
  PyObject* lease;  // Null once released.
  PyObject* layout;
  PyObject* encoded_meta;  // Null without meta.
  PyObject* device;
  bool on_host;
  bool is_monotonic;  // Its timestamp is a time on our monotonic clock.
  uint64_t seq, epoch, dropped;
  int64_t timestamp_ns, published_ns;
};

}  // namespace framelane
