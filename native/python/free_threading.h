// What stands in for the GIL where Python has none. On other builds all of this is nothing.
//
// Every entry into the binding takes one lock, so what is said of the GIL elsewhere holds for it.
// As a critical section, CPython frees it whenever its thread detaches or blocks.
#pragma once

#include <nanobind/nanobind.h>
#include <pthread.h>

#include <utility>

namespace framelane {

namespace nb = nanobind;

#ifdef NB_FREE_THREADED

inline constexpr bool kIsFreeThreaded = true;

class BindingLock {
 public:
  BindingLock() {
    if (is_needed_) PyCriticalSection_BeginMutex(&section_, mutex_);
  }
  ~BindingLock() {
    if (is_needed_) PyCriticalSection_End(&section_);
  }
  BindingLock(const BindingLock&) = delete;

 private:
  // A waiting thread may be handed the mutex just as a fork or the interpreter's exit ends it.
  static inline PyMutex* mutex_ = new PyMutex{};
  static inline const int renewal_ =
      pthread_atfork(nullptr, nullptr, [] { mutex_ = new PyMutex{}; });
  const bool is_needed_ = !Py_IsFinalizing();
  PyCriticalSection section_;
};

// Lets other threads in while Python code runs. After a detach, only the innermost section resumes.
class Unlocked {
 public:
  Unlocked() {
    PyCriticalSection_BeginMutex(&section_, &own_);
    PyEval_RestoreThread(PyEval_SaveThread());
  }
  ~Unlocked() { PyCriticalSection_End(&section_); }
  Unlocked(const Unlocked&) = delete;

 private:
  PyMutex own_{};
  PyCriticalSection section_;
};

// For a new object that holds a slot. CPython would leave its freeing to the thread that made it,
// which may be asleep, and split its count in two. This gives it one atomic count.
inline void share_count(PyObject* object) {
  object->ob_tid = 0;
  object->ob_ref_shared = _Py_REF_SHARED(Py_ssize_t{object->ob_ref_local}, _Py_REF_MERGED);
  object->ob_ref_local = 0;
}

// A type's last slot, which does the same for the instances that Python makes.
inline PyType_Slot slot_that_shares_counts() {
  const newfunc make = [](PyTypeObject* type, PyObject*, PyObject*) {
    PyObject* const object = type->tp_alloc(type, 0);
    if (object) share_count(object);
    return object;
  };
  return {Py_tp_new, reinterpret_cast<void*>(make)};
}

// Whether no other thread can reach a container that this one has found.
inline bool is_private(PyObject* object) { return PyUnstable_Object_IsUniquelyReferenced(object); }

// nanobind's module and class, with the lock around each function.
struct Module : nb::module_ {
  explicit Module(const nb::module_& module) : nb::module_(module) {}

  template <class... Arguments>
  void def(Arguments&&... arguments) {
    nb::module_::def(std::forward<Arguments>(arguments)..., nb::call_guard<BindingLock>());
  }
};

template <class Type>
struct Class : nb::class_<Type> {
  using nb::class_<Type>::class_;

#define FRAMELANE_LOCKED(method)                                    \
  template <class... Arguments>                                     \
  Class& method(Arguments&&... arguments) {                         \
    nb::class_<Type>::method(std::forward<Arguments>(arguments)..., \
                             nb::call_guard<BindingLock>());        \
    return *this;                                                   \
  }
  FRAMELANE_LOCKED(def)
  FRAMELANE_LOCKED(def_static)
  FRAMELANE_LOCKED(def_prop_ro)
  FRAMELANE_LOCKED(def_ro)
#undef FRAMELANE_LOCKED
};

// Turns a type's members into properties that take the lock, which CPython's own access does not.
inline void lock_members(PyTypeObject* type) {
  const getter get = [](PyObject* self, void* member) {
    const BindingLock lock{};
    return PyMember_GetOne(reinterpret_cast<char*>(self), static_cast<PyMemberDef*>(member));
  };
  const setter set = [](PyObject* self, PyObject* value, void* member) {
    const BindingLock lock{};
    return PyMember_SetOne(reinterpret_cast<char*>(self), static_cast<PyMemberDef*>(member), value);
  };
  for (PyMemberDef* member = type->tp_members; member && member->name; ++member) {
    auto* const definition = new PyGetSetDef{member->name, get, set, member->doc, member};
    const nb::object property = nb::steal(PyDescr_NewGetSet(type, definition));
    if (!property.is_valid()) throw nb::python_error();
    nb::setattr(reinterpret_cast<PyObject*>(type), member->name, property);
  }
}

#else

inline constexpr bool kIsFreeThreaded = false;
struct [[maybe_unused]] BindingLock {};
struct [[maybe_unused]] Unlocked {};
inline void share_count(PyObject*) {}
inline PyType_Slot slot_that_shares_counts() { return {}; }
inline bool is_private(PyObject*) { return true; }
using Module = nb::module_;
template <class Type>
using Class = nb::class_<Type>;
inline void lock_members(PyTypeObject*) {}

#endif

}  // namespace framelane
