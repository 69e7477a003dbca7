// The per-frame half of framelane.Reader.
#pragma once

#include "cuda/early_switch.h"
#include "lane/wait_set.h"
#include "python/support.h"

namespace framelane {

struct ReaderObject {
  PyObject ob_base;
  PyObject* core_object;
  Reader* core;
  PyObject* frame_type;
  PyObject* lane;
  PyObject* label;   // For traces,
  int64_t asked_ns;  // as is the time since which a frame is wanted.
  // Streams repeat their shape, so the last frame's layout spares a call into Python.
  PyObject* layout;
  uint64_t layout_id;
  const Gpu* target;  // Where frames are wanted, if `has_target`.
  bool has_target;
  char always_moves;    // Even those that are there already.
  char is_polled;       // Frames come from the reader's _poll(), and not from the core.
  uint64_t turn;        // When wait() last put it first.
  LastLook* last_look;  // Null until wait() first sees it.
  EarlySwitch early_switch;
};

// What write() needs of a Frame.
struct FrameParts {
  nb::object lease, layout, encoded_meta;  // The last is empty without meta.
  int64_t timestamp_ns;
  bool is_monotonic;
};

// Nothing unless `object` is a Frame on a GPU, is not released, and still has its writer's meta.
std::optional<FrameParts> as_gpu_frame(PyObject* object);

ReaderObject& as_reader(PyObject* object);
void note_asking(ReaderObject& reader);

}  // namespace framelane
