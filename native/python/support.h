// Helpers for the types that are written against CPython directly.
//
// Calls made once per frame use CPython's own conventions, which cost a third of a binding
// library's. Everything else is bound with nanobind. What needs Python, such as encoding meta, is
// in the underscore methods of the Python subclasses.
#pragma once

#include <nanobind/nanobind.h>
#include <structmember.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <exception>

#include "cuda/gpu.h"
#include "os/waiter.h"
#include "python/free_threading.h"

namespace framelane {

void bind_arrays(Module& module);
void bind_callbacks(Module& module);
void bind_cdr_scalars(Module& module);
void bind_cores(Module& module);
void bind_dlpack(Module& module);
void bind_draft(Module& module);
void bind_gpu(Module& module);
void bind_lease(Module& module);
void bind_memory(Module& module);
void bind_pc_samples(Module& module);
void bind_reader(Module& module);
void bind_referrers(Module& module);
void bind_sampler(Module& module);
void bind_scratch(Module& module);
void bind_trace(Module& module);
void bind_transport(Module& module);
void bind_view(Module& module);
void bind_wait(Module& module);
void bind_writer(Module& module);

// The Python exception that stands for `error`.
nb::object exception_for(const Error& error);

// Text that may hold a path, and so any bytes.
nb::object as_text(std::string_view text);

// Python passes addresses and handles as numbers.
inline void* as_pointer(uintptr_t number) { return reinterpret_cast<void*>(number); }

// An ordinal of -1 is the host.
const Gpu* gpu_at(int ordinal);
// The Python Gpu, or None.
nb::object gpu_object(const Gpu* gpu);
// "cpu" or "cuda:N". It is borrowed, and lasts.
PyObject* device_object(const Gpu* gpu);

[[noreturn]] inline void raise(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw nb::python_error();
}

inline void set_error(const nb::object& error) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
}

[[noreturn]] inline void raise(const nb::object& error) {
  set_error(error);
  throw nb::python_error();
}

// Takes over the result of a CPython call that returns a new reference.
inline nb::object owned(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline PyObject* or_none(PyObject* object) { return object ? object : Py_None; }

inline bool interpreter_is_running() {
#if PY_VERSION_HEX >= 0x030d0000
  return Py_IsInitialized() && !Py_IsFinalizing();
#else
  return Py_IsInitialized() && !_Py_IsFinalizing();
#endif
}

// Runs the body of a CPython slot. An empty result stands for an error that is already set.
template <class Body>
PyObject* guarded(Body body) {
  const BindingLock lock{};
  try {
    return body().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const Error& error) {
    set_error(exception_for(error));
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Makes a CPython call that may wait for the GIL. An exiting interpreter ends a daemon thread there
// by unwinding it, which would drop our references without the GIL. The thread is parked instead.
template <class Call>
auto parking_at_exit(Call call) {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

// What `body` throws comes out once the GIL is back. Parking inside a handler would abort.
template <class Body>
void without_gil(Body body) {
  PyThreadState* thread = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    body();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  parking_at_exit([&] { PyEval_RestoreThread(thread); });
  if (failure) std::rethrow_exception(failure);
}

inline nb::object call_packed(PyObject* function, PyObject* arguments) {
  return owned(parking_at_exit([&] {
    const Unlocked unlocked{};
    return PyObject_CallObject(function, arguments);
  }));
}

template <class... Arguments>
nb::object call(nb::handle function, const Arguments&... arguments) {
  const nb::tuple packed = nb::make_tuple(arguments...);
  return call_packed(function.ptr(), packed.ptr());
}

// Calls the method of a Python subclass.
template <class... Arguments>
nb::object call_hook(nb::handle self, const char* name, const Arguments&... arguments) {
  return call(nb::getattr(self, name), arguments...);
}

// Frees the GIL for slow work, answers Ctrl-C, and runs the collector.
Caller& python_caller();

// Of a number of seconds, or None.
int64_t seconds_to_ns(PyObject* timeout);
inline int64_t as_timeout(PyObject* timeout) {
  return timeout == Py_None ? kForever : seconds_to_ns(timeout);
}

// Sorts the arguments of a METH_FASTCALL | METH_KEYWORDS call. Those not given are None.
template <size_t Count>
struct Signature {
  const char* function;
  std::array<const char*, Count> names;
  size_t required;
  size_t positional;

  std::array<PyObject*, Count> parse(PyObject* const* args, size_t given,
                                     PyObject* keywords) const {
    std::array<PyObject*, Count> values{};
    if (given > positional) fail("%s() got too many positional arguments", "");
    for (size_t i = 0; i < given; ++i) values[i] = args[i];
    for (Py_ssize_t k = 0; keywords && k < PyTuple_GET_SIZE(keywords); ++k) {
      const char* name = PyUnicode_AsUTF8(PyTuple_GET_ITEM(keywords, k));
      if (!name) throw nb::python_error();
      size_t i = 0;
      while (i < Count && std::strcmp(names[i], name) != 0) ++i;
      if (i == Count) fail("%s() got an unexpected keyword argument '%s'", name);
      if (values[i]) fail("%s() got multiple values for argument '%s'", name);
      values[i] = args[given + k];
    }
    for (size_t i = 0; i < Count; ++i) {
      if (!values[i] && i < required) fail("%s() is missing the argument '%s'", names[i]);
      values[i] = or_none(values[i]);
    }
    return values;
  }

  [[noreturn]] void fail(const char* format, const char* name) const {
    PyErr_Format(PyExc_TypeError, format, function, name);
    throw nb::python_error();
  }
};

template <class Function>
PyCFunction as_method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

template <class Function>
PyType_Slot slot(int id, Function function) {
  return {id, reinterpret_cast<void*>(function)};
}

// `name` is "framelane._native.X", and must outlive the type.
inline PyTypeObject* add_type(Module& module, const char* name, size_t size, PyType_Slot* slots,
                              unsigned flags = 0) {
  PyType_Spec spec{name, static_cast<int>(size), 0,
                   flags | unsigned{Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE}, slots};
  nb::object type = owned(PyType_FromSpec(&spec));
  lock_members(reinterpret_cast<PyTypeObject*>(type.ptr()));
  module.attr(std::strrchr(name, '.') + 1) = type;
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

// The memory of a few dead instances, for types that come and go with every frame.
template <class Object>
struct Spares {
  static inline std::array<PyObject*, 4> instances;  // Each keeps its type alive.
  static inline size_t count = 0;
};

// A zeroed instance of `type`, whose C struct is `Object`. The collector may not be tracking it.
template <class Object>
nb::object allocate(PyTypeObject* type, Object*& object) {
  using S = Spares<Object>;
  PyObject* instance;
  if (S::count > 0 && Py_TYPE(S::instances[S::count - 1]) == type) {
    instance = S::instances[--S::count];
    std::memset(instance + 1, 0, sizeof(Object) - sizeof(PyObject));
    PyObject_Init(instance, type);
    Py_DECREF(type);
  } else if (!(instance = type->tp_alloc(type, 0))) {
    throw nb::python_error();
  }
  share_count(instance);
  object = reinterpret_cast<Object*>(instance);
  return nb::steal(instance);
}

// Begins a deallocator.
inline void untrack(PyObject* self) {
  if (PyType_IS_GC(Py_TYPE(self))) PyObject_GC_UnTrack(self);
}

inline void free_instance(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

// Like free_instance(), from the deallocator `ours`. A subclass with another one has more to it.
template <class Object>
void recycle_instance(PyObject* self, destructor ours) {
  using S = Spares<Object>;
  if (kIsFreeThreaded || Py_TYPE(self)->tp_dealloc != ours || S::count == S::instances.size()) {
    return free_instance(self);
  }
  S::instances[S::count++] = self;
}

inline PyObject* return_self(PyObject* self, PyObject*) { return Py_NewRef(self); }

}  // namespace framelane
