#include "python/arrays.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

namespace framelane {
namespace {

static_assert(sizeof(npy_intp) == sizeof(Py_ssize_t));

nb::object wrap(nb::handle owner, void* data, nb::handle dtype, size_t ndim, const npy_intp* shape,
                const npy_intp* strides, bool writable) {
  nb::object array = owned(PyArray_NewFromDescr(
      &PyArray_Type, reinterpret_cast<PyArray_Descr*>(Py_NewRef(dtype.ptr())),
      static_cast<int>(ndim), shape, strides, data, writable ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  // NumPy lets nobody make it writable again, since this base offers no writable buffer.
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), Py_NewRef(owner.ptr())) <
      0) {
    throw nb::python_error();
  }
  return array;
}

using SpecTuple = std::tuple<nb::object, uint8_t, uint8_t, uint64_t, std::vector<Py_ssize_t>>;

void init_layout(Layout* layout, const std::vector<SpecTuple>& specs, uint64_t size,
                 const nb::bytes& encoded, bool is_dict) {
  static uint32_t last_id = 0;
  new (layout) Layout{++last_id, size, {encoded.c_str(), encoded.size()}, {}, is_dict};
  for (const auto& [dtype, code, bits, offset, shape] : specs) {
    layout->arrays.push_back({dtype, code, bits, offset, shape});
  }
}

}  // namespace

nb::object numpy_view(Lease& lease, const ArraySpec& spec, bool writable) {
  return wrap(&lease.ob_base, lease.data + spec.offset, spec.numpy_dtype, spec.shape.size(),
              spec.shape.data(), nullptr, writable);
}

void make_read_only(PyObject* numpy_array) {
  PyArray_CLEARFLAGS(reinterpret_cast<PyArrayObject*>(numpy_array), NPY_ARRAY_WRITEABLE);
}

void shift_address(PyObject* numpy_array, std::ptrdiff_t bytes) {
  reinterpret_cast<PyArrayObject_fields*>(numpy_array)->data += bytes;
}

DenseArray as_dense_array(PyObject* object) {
  if (!PyArray_CheckExact(object)) return {};
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  if (!PyArray_IS_C_CONTIGUOUS(array)) return {};
  return {reinterpret_cast<PyObject*>(PyArray_DESCR(array)), PyArray_DATA(array),
          PyArray_DIMS(array), static_cast<size_t>(PyArray_NDIM(array))};
}

void bind_arrays(nb::module_& module) {
  if (_import_array() < 0) throw nb::python_error();

  nb::class_<Layout>(module, "Layout").def("__init__", init_layout).def_ro("size", &Layout::size);

  module.def("numpy_view", [](nb::handle owner, uintptr_t address, nb::handle dtype,
                              const std::vector<Py_ssize_t>& shape,
                              const std::vector<Py_ssize_t>& strides, bool writable) {
    if (!PyArray_DescrCheck(dtype.ptr())) raise(PyExc_TypeError, "expected a NumPy dtype");
    return wrap(owner, reinterpret_cast<void*>(address), dtype, shape.size(), shape.data(),
                strides.empty() ? nullptr : strides.data(), writable);
  });
}

}  // namespace framelane
