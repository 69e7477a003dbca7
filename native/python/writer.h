// The per-frame halves of framelane.Writer and framelane.Draft.
#pragma once

#include "python/writer_core.h"
#include "python/arrays.h"

namespace framelane {

struct WriterObject {
  PyObject ob_base;
  PyObject* core_object;
  WriterCore* core;
  PyObject* draft_type;
  PyObject* device;
  PyObject* on_drop;     // Ends the lane of a writer that nobody closed.
  PyObject* label;       // For traces.
  uint64_t skipped;      // See Record.
  int64_t published_ns;  // Of the last frame.
  void* context;         // Null for a host lane.
  bool is_in_cycle;      // The collector has found it.
  char drafts_only;      // The draft type has more to do on publishing, so write() must use it too.

  // Streams repeat their shape, so the last call's layout spares a call into Python.
  PyObject *loan_shape, *loan_dtype, *loan_layout;
  PyObject *write_dtype, *write_layout;

  template <class... Arguments>
  nb::object hook(const char* name, const Arguments&... arguments) {
    return call_hook(&ob_base, name, arguments...);
  }
};

// A slot that WriterCore::claim granted. The times are 0 unless a profile runs.
struct Claimed {
  Slot slot;
  int64_t asked_ns, drafted_ns;
};

// What goes out with a frame's arrays, checked and encoded.
struct Annotations {
  Annotations(WriterObject& writer, PyObject* meta, PyObject* timestamp_ns);

  nb::object encoded_meta;  // Empty without meta.
  bool has_timestamp = false;
  bool is_monotonic = true;
  int64_t timestamp_ns = 0;
};

// Holds a record's notes. Making room for them may run Python code, and publishing runs none.
class Publishing {
 public:
  Publishing(WriterObject& writer, const Layout& layout, const Annotations& annotations);
  Publishing(const Publishing&) = delete;
  ~Publishing();

  // Readers see the frame once the work now queued on `work` is over. Returns its seq.
  uint64_t publish(const Claimed& claimed, WriterCore::Filled filled, const GpuWork& work);

 private:
  WriterObject& writer_;
  const Layout& layout_;
  const Annotations& annotations_;
  Record record_;
  Slot notes_;
};

// Waits for a slot: for a new draft, or for a copy of the one in `original`.
Claimed claim(WriterObject& writer, nb::handle layout, PyObject* timeout, Slot original = {});

// Takes over the slot, also when it throws.
nb::object new_draft(WriterObject& writer, nb::handle layout, const Claimed& claimed, bool protect);

void bind_writer_core(nb::module_& module);

}  // namespace framelane
