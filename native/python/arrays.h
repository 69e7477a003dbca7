// Views: arrays at the places that a layout gives, in the bytes of a lease.
#pragma once

#include <string>
#include <vector>

#include "python/lease.h"

namespace framelane {

// One C-contiguous array. Python has checked these numbers.
struct ArraySpec {
  nb::object numpy_dtype;  // None for types that NumPy lacks.
  uint8_t dlpack_code;
  uint8_t dlpack_bits;  // 0 for types that DLPack lacks.
  uint64_t offset;
  std::vector<Py_ssize_t> shape;
};

struct Layout {
  uint32_t id;
  uint64_t size;
  std::string encoded;
  std::vector<ArraySpec> arrays;
  bool is_dict;

  bool is_one_numpy_array() const { return !is_dict && !arrays[0].numpy_dtype.is_none(); }
};

inline const Layout& as_layout(PyObject* object) { return *nb::inst_ptr<Layout>(object); }

nb::object numpy_view(Lease& lease, const ArraySpec& spec, bool writable);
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

// The parts of an exact, C-contiguous numpy.ndarray. `dtype` is null for anything else.
struct DenseArray {
  PyObject* dtype = nullptr;
  const void* data = nullptr;
  const Py_ssize_t* shape = nullptr;
  size_t ndim = 0;
};
DenseArray as_dense_array(PyObject* object);

}  // namespace framelane
