// Views: arrays at the places that a layout gives, in the bytes of a lease.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "protocol/arrays.h"
#include "python/lease.h"

namespace framelane {

struct PythonLayout {
  std::shared_ptr<const Layout> core;
  std::vector<nb::object> numpy_dtypes;  // None for types that NumPy lacks.
  bool is_one_numpy_array;
};

inline const PythonLayout& as_python_layout(PyObject* object) {
  return *nb::inst_ptr<PythonLayout>(object);
}
inline const Layout& as_layout(PyObject* object) { return *as_python_layout(object).core; }

// Of a layout that is one NumPy array.
nb::object numpy_view(Lease& lease, const PythonLayout& layout, bool writable);
void make_read_only(PyObject* numpy_array);
// Only for an array whose address nothing else has taken.
void shift_address(PyObject* numpy_array, std::ptrdiff_t bytes);

// A View of a layout's one array, for where NumPy cannot stand for it.
nb::object only_view(PyObject* lease, PyObject* layout, bool writable);

// The DLPack methods of a frame or draft `self`. They pass all but the usual case on to Python.
// `lease` is null when `self` has let go of it.
PyObject* dlpack_of(PyObject* self, PyObject* lease, PyObject* layout, bool writable,
                    PyObject* const* args, Py_ssize_t given, PyObject* keywords);
PyObject* dlpack_device_of(PyObject* self, PyObject* lease);

// A host array whose bytes can go out as they are: C-contiguous, and in native byte order.
struct DenseArray {
  ElementType type;
  const void* data;
  const int64_t* shape;
  size_t ndim;
};
// Of an exact numpy.ndarray, and of a DLPack capsule. Empty for anything else.
std::optional<DenseArray> as_dense_array(PyObject* object);
std::optional<DenseArray> as_dense_tensor(PyObject* object);

}  // namespace framelane
