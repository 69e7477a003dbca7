// The module, and what turns the core's errors and waits into Python's.
#include "lane/writer.h"
#include "python/support.h"
#include "transport/channel.h"

namespace framelane {
namespace {

// By ErrorKind. They are never freed.
std::array<PyObject*, size_t(ErrorKind::kSystem) + 1> error_types;

nb::handle garbage;  // The module framelane.lane.garbage.

void load_error_types() {
  const nb::module_ errors = nb::module_::import_("framelane.errors");
  error_types.fill(PyExc_OSError);
  error_types[size_t(ErrorKind::kInvalid)] = PyExc_ValueError;
  size_t kind = size_t(ErrorKind::kTimeout);
  for (const char* name : {"Timeout", "EndOfStream", "PeerDied", "Closed", "NameInUse",
                           "AccessDenied", "LimitExceeded", "DeviceError", "ProtocolError"}) {
    error_types[kind++] = nb::getattr(errors, name).release().ptr();
  }
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_error(exception_for(error));
  } catch (const HungUp&) {
    PyErr_SetString(PyExc_EOFError, "the peer has hung up");
  }
}

struct PythonCaller final : Caller {
  void run_slowly(const std::function<void()>& work) override { without_gil(std::cref(work)); }

  void check_interrupt() override {
    if (kIsFreeThreaded) call_hook(garbage, "free_dropped");  // It may hold the slot awaited.
    const Unlocked unlocked{};
    if (PyErr_CheckSignals() < 0) throw nb::python_error();
  }

  // The young generations come first, since they cost least.
  bool collect_garbage(int generation) override {
    if (generation < 3) call_hook(garbage, "collect", generation);
    return generation < 3;
  }
} caller;

}  // namespace

Caller& python_caller() { return caller; }

int64_t seconds_to_ns(PyObject* timeout) {
  const double seconds = PyFloat_AsDouble(timeout);
  if (seconds == -1 && PyErr_Occurred()) {
    raise(PyExc_TypeError, "timeout must be a number of seconds, or None");
  }
  if (!(seconds >= 0)) raise(PyExc_ValueError, "timeout must be 0 or more seconds, or None");
  return seconds < 1e9 ? static_cast<int64_t>(seconds * 1e9) : kForever;
}

nb::object as_text(std::string_view text) {
  return owned(PyUnicode_DecodeUTF8(text.data(), text.size(), "backslashreplace"));
}

namespace {

// The interpreter takes its fastest path only where a method belongs to the very type of `self`.
// So a subclass gets the inherited ones as its own, and also the deallocator, if it adds no state.
nb::type_object specialize(nb::type_object subclass) {
  auto* const type = reinterpret_cast<PyTypeObject*>(subclass.ptr());
  PyTypeObject* base = type;
  while (!base->tp_methods) base = base->tp_base;
  const auto adopt = [&](const char* name, PyTypeObject& kind, auto make, auto* definition) {
    if (Py_TYPE(nb::getattr(subclass, name).ptr()) != &kind) return;  // It is overridden.
    nb::setattr(subclass, name, owned(make(type, definition)));
  };
  for (PyMethodDef* method = base->tp_methods; method->ml_name; ++method) {
    adopt(method->ml_name, PyMethodDescr_Type, PyDescr_NewMethod, method);
  }
  for (PyGetSetDef* property = base->tp_getset; property && property->name; ++property) {
    adopt(property->name, PyGetSetDescr_Type, PyDescr_NewGetSet, property);
  }
  const bool adds_state = type->tp_basicsize != base->tp_basicsize || type->tp_dictoffset != 0 ||
                          type->tp_weaklistoffset != 0 || type->tp_finalize;
  if (!adds_state) type->tp_dealloc = base->tp_dealloc;
  return subclass;
}

}  // namespace

// Without memory for it, the MemoryError stands in.
nb::object exception_for(const Error& error) try {
  const nb::handle type = error_types[size_t(error.kind)];
  const nb::object message = as_text(error.what());
  return error.kind == ErrorKind::kSystem ? call(type, error.number, message) : call(type, message);
} catch (const nb::python_error& failure) {
  return nb::borrow(failure.value());
}

}  // namespace framelane

NB_MODULE(_native, bare_module) {
  using namespace framelane;
  Module module(bare_module);
  // Views may outlive the interpreter by design.
  nb::set_leak_warnings(false);
  load_error_types();
  garbage = nb::module_::import_("framelane.lane.garbage").release();
  nb::register_exception_translator(translate);

  module.def("specialize", specialize);
  module.attr("IS_FREE_THREADED") = kIsFreeThreaded;
  module.attr("ALIGNMENT") = kSlotAlignment;
  module.attr("MAX_NOTE_SIZE") = kMaxNoteSize;
  module.attr("MAX_ARRAYS") = kMaxArrays;
  module.attr("MAX_DIMENSIONS") = kMaxDimensions;
  module.attr("MAX_READERS") = kMaxReaders;
  module.attr("MAX_HELD") = kMaxHeld;
  module.attr("MAX_NAME_LENGTH") = kMaxNameLength;

  for (const auto bind : {bind_arrays, bind_callbacks, bind_cdr_scalars, bind_cores, bind_dlpack,
                          bind_draft, bind_gpu, bind_lease, bind_memory, bind_pc_samples,
                          bind_reader, bind_referrers, bind_sampler, bind_scratch, bind_trace,
                          bind_transport, bind_view, bind_wait, bind_writer}) {
    bind(module);
  }
}
