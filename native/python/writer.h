// The per-frame halves of framelane.Writer and framelane.Draft.
#pragma once

#include "lane/writer.h"
#include "python/arrays.h"

namespace framelane {

struct WriterObject {
  PyObject ob_base;
  PyObject* core_object;
  Writer* core;
  PyObject* draft_type;
  PyObject* device;
  PyObject* on_drop;     // Ends the lane of a writer that nobody closed.
  PyObject* label;       // For traces.
  uint64_t skipped;      // See Record.
  int64_t published_ns;  // Of the last frame.
  void* context;         // Null for a host lane.
  bool is_in_cycle;      // The collector has found it.
  char has_left_with;    // A traceback that still has it may be that of a GeneratorExit.
  char drafts_only;      // The draft type has more to do on publishing, so write() must use it too.

  // Streams repeat their shape, so the last call's layout spares a call into Python.
  PyObject *loan_shape, *loan_dtype, *loan_layout;
  PyObject* write_layout;

  template <class... Arguments>
  nb::object hook(const char* name, const Arguments&... arguments) {
    return call_hook(&ob_base, name, arguments...);
  }
};

WriterObject& as_writer(PyObject* self);
nb::object checked_layout(nb::object layout);

// A slot that the core has lent. The times are 0 unless a profile runs.
struct Loan {
  Slot slot;
  int64_t asked_ns, drafted_ns;
};

Loan loan_slot(WriterObject& writer, const Layout& layout, PyObject* timeout);

// What goes out with a frame's arrays, checked and encoded.
struct Annotations {
  Annotations(WriterObject& writer, PyObject* meta, PyObject* timestamp_ns);

  std::string_view meta() const {
    if (!encoded_meta.is_valid()) return {};
    return {PyBytes_AS_STRING(encoded_meta.ptr()), size_t(PyBytes_GET_SIZE(encoded_meta.ptr()))};
  }

  nb::object encoded_meta;  // Empty without meta.
  std::optional<int64_t> timestamp_ns;
  bool is_monotonic = true;
};

// Writer::publish, and a profile's note of it. It runs no Python code.
uint64_t publish_frame(WriterObject& writer, Outgoing& frame, const Annotations& annotations,
                       const Loan& loan, Writer::Filled filled, const GpuWork& work,
                       bool then_release);

// Writer.loan, which is in draft.cpp.
PyObject* loan_draft(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords);

}  // namespace framelane
