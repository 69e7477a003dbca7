#include "python/referrers.h"

#include <unwind.h>

#include <algorithm>

#if PY_VERSION_HEX < 0x030c0000
// Python 3.11 has no call that reads variables without keeping their values alive.
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

namespace framelane {
namespace {

PyObject* self_name;

// Calls `visit(name, value)` for each variable that is set, until it returns true.
template <class Visit>
void for_each_variable(PyFrameObject* frame, Visit visit) {
#if PY_VERSION_HEX < 0x030c0000
  const _PyInterpreterFrame& data = *frame->f_frame;
  for (int i = 0; i < data.f_code->co_nlocalsplus; ++i) {
    PyObject* name = PyTuple_GET_ITEM(data.f_code->co_localsplusnames, i);
    if (data.localsplus[i] && visit(name, data.localsplus[i])) return;
  }
#else
  const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const nb::object names =
      nb::borrow(reinterpret_cast<PyCodeObject*>(code.ptr())->co_localsplusnames);
  // Without a GIL, another thread may use the variables of a closure at any moment.
  const auto is_in_closure = [code = reinterpret_cast<PyCodeObject*>(code.ptr())](nb::handle name) {
    return PySequence_Contains(owned(PyCode_GetCellvars(code)).ptr(), name.ptr()) ||
           PySequence_Contains(owned(PyCode_GetFreevars(code)).ptr(), name.ptr());
  };
  for (const nb::handle name : names) {
    if (kIsFreeThreaded && is_in_closure(name)) continue;
    PyObject* value = PyFrame_GetVar(frame, name.ptr());
    if (!value) {
      PyErr_Clear();
      continue;
    }
    Py_DECREF(value);  // The variable keeps it.
    if (visit(name.ptr(), value)) return;
  }
#endif
}

// Breadth first. It runs no Python code, so what it has found stays alive.
class Search {
 public:
  Search(PyObject* target, Py_ssize_t count, size_t budget)
      : target_(target), missing_(count), budget_(budget) {}

  bool has_found_all() const { return missing_ <= 0; }
  bool is_over() const { return has_found_all() || budget_ == 0; }

  // Other objects are left closed, since one that refers to an array may have its address too.
  bool look_at(PyObject* object) {
    --budget_;
    if (object == target_) {
      --missing_;
    } else if (PyList_CheckExact(object) || PyTuple_CheckExact(object) ||
               PyDict_CheckExact(object) || PyCell_Check(object)) {
      open_later(object);
    }
    return is_over();
  }

  void open_later(PyObject* container) {
    if (!is_private(container)) return;
    const auto end = containers_.begin() + known_;
    if (known_ < containers_.size() && std::find(containers_.begin(), end, container) == end) {
      containers_[known_++] = container;
    }
  }

  void open_containers() {
    const visitproc visit = [](PyObject* object, void* search) -> int {
      return static_cast<Search*>(search)->look_at(object);
    };
    for (size_t i = 0; i < known_ && !is_over(); ++i) {
      if (PyObject_IS_GC(containers_[i])) {
        Py_TYPE(containers_[i])->tp_traverse(containers_[i], visit, this);
      }
    }
  }

 private:
  PyObject* target_;
  Py_ssize_t missing_;
  size_t budget_;
  std::array<PyObject*, 64> containers_;
  size_t known_ = 0;
};

// A function on the C stack. Python offers no way to ask about an object that is being freed, but
// its deallocator is then among our callers.
struct NativeCaller {
  uintptr_t start;

  template <class Function>
  bool is(Function function) const {
    return start == reinterpret_cast<uintptr_t>(function);
  }

  bool is_method(const PyTypeObject& type, std::string_view name) const {
    const PyMethodDef* method = type.tp_methods;
    while (method->ml_name && method->ml_name != name) ++method;
    return is(method->ml_meth);
  }

  // A traceback keeps the variables of the functions that its exception ended. In a cycle, the
  // collector may clear such a function's frame first.
  bool frees_traceback() const {
    return is(PyTraceBack_Type.tp_dealloc) || is(PyTraceBack_Type.tp_clear) ||
           is(PyFrame_Type.tp_clear);
  }
};

// From the innermost outward.
template <class Visit>
void for_each_caller(Visit visit) {
  const auto step = [](_Unwind_Context* caller, void* visit) {
    (*static_cast<Visit*>(visit))(NativeCaller{_Unwind_GetRegionStart(caller)});
    return _URC_NO_REASON;
  };
  _Unwind_Backtrace(step, &visit);
}

// Like is_dropped_with_traceback(), but that of an outer generator's GeneratorExit does not count.
bool is_dropped_with_error(nb::type_object aclose_type) {
  const auto& aclose = *reinterpret_cast<PyTypeObject*>(aclose_type.ptr());
  bool found = false;
  for_each_caller([&](NativeCaller caller) {
    const bool closes = caller.is(PyGen_Type.tp_finalize) ||
                        caller.is_method(PyGen_Type, "close") || caller.is(aclose.tp_iternext) ||
                        caller.is_method(aclose, "send");
    found = caller.frees_traceback() || (found && !closes);
  });
  return found;
}

}  // namespace

bool is_kept_by_variables(PyObject* object, Py_ssize_t count, size_t budget) {
  PyFrameObject* frame = PyEval_GetFrame();
  if (!frame) return false;
  bool is_in_variable = false;
  Search search(object, count, budget);
  for_each_variable(frame, [&](PyObject* name, PyObject* value) {
    // Since Python 3.14 variables may borrow one reference of the caller's between them.
    if (PY_VERSION_HEX >= 0x030e0000 && value == object && std::exchange(is_in_variable, true)) {
      return false;
    }
    if (name == self_name) search.open_later(value);
    return search.look_at(value);
  });
  search.open_later(PyEval_GetGlobals());
  search.open_containers();
  return search.has_found_all();
}

void bind_referrers(Module& module) {
  self_name = PyUnicode_InternFromString("self");
  module.def("is_dropped_with_error", is_dropped_with_error);
  module.def("generator_of", [](nb::handle frame) {
    if (!PyFrame_Check(frame.ptr())) throw nb::type_error();
    return owned(PyFrame_GetGenerator(reinterpret_cast<PyFrameObject*>(frame.ptr())));
  });
}

bool is_dropped_with_traceback() {
  bool found = false;
  for_each_caller([&](NativeCaller caller) { found |= caller.frees_traceback(); });
  return found;
}

}  // namespace framelane
