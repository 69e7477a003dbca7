// What a view is made from: a layout that says where the arrays lie, and a lease on their bytes.
#pragma once

#include <string>
#include <vector>

#include "../core/gpu_fence.h"
#include "../core/slots.h"
#include "support.h"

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

struct KnownStreams {
  std::vector<GpuStream> streams;
  nb::list owners;  // Keeps the streams from being destroyed.
};

// Every view refers to its lease. When the last one dies, the lease gives the slot back.
struct Lease {
  PyObject ob_base;
  uint8_t* data;
  PyObject* region;  // Keeps `data` mapped.
  KnownStreams* known;
  void (*give_back)(Lease&);
  PyObject* lender;  // The rest is for `give_back`.
  Slot slot;
  uint32_t mark;
  int64_t traced_seq;  // 0 unless a profile saw the frame being taken.
};

nb::object new_lease(Lease*& lease);
Lease& as_lease(nb::handle object);
void add_stream(Lease& lease, GpuStream stream, nb::handle owner);

nb::object numpy_view(Lease& lease, const ArraySpec& spec, bool writable);
void make_read_only(PyObject* numpy_array);

// A View of a layout's one array, for where NumPy cannot stand for it.
nb::object only_view(PyObject* lease, PyObject* layout, bool writable);

// The handle that the driver and DLPack both use for the legacy default stream.
inline void* const kDefaultStream = reinterpret_cast<void*>(1);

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
