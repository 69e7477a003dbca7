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
  share_count(array.ptr());
  // NumPy lets nobody make it writable again, since this base offers no writable buffer.
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), Py_NewRef(owner.ptr())) <
      0) {
    throw nb::python_error();
  }
  return array;
}

// A name, a DLPack code, an item's size and a shape.
using Spec = std::tuple<nb::bytes, uint8_t, uint8_t, std::vector<int64_t>>;

void init_layout(PythonLayout* self, const std::vector<Spec>& specs, std::vector<nb::object> dtypes,
                 bool is_dict, bool is_nested) {
  std::vector<Array> arrays;
  for (const auto& [name, code, size, shape] : specs) {
    arrays.push_back({{name.c_str(), name.size()}, {code, size}, shape});
  }
  auto core = Layout::create(std::move(arrays), is_dict, is_nested);
  const bool is_one_numpy_array = !is_dict && !dtypes.at(0).is_none();
  new (self) PythonLayout{std::move(core), std::move(dtypes), is_one_numpy_array};
}

std::tuple<std::vector<Spec>, bool, bool> parse_layout(const nb::bytes& encoded) {
  const auto layout = Layout::parse({encoded.c_str(), encoded.size()});
  std::vector<Spec> specs;
  for (const Array& array : layout->arrays) {
    specs.emplace_back(nb::bytes(array.name.data(), array.name.size()), array.type.code,
                       array.type.size, array.shape);
  }
  return {specs, layout->is_named, layout->is_nested};
}

}  // namespace

nb::object numpy_view(Lease& lease, const PythonLayout& layout, bool writable) {
  const Array& array = layout.core->arrays[0];
  return wrap(&lease.ob_base, lease.data, layout.numpy_dtypes[0], array.shape.size(),
              array.shape.data(), nullptr, writable);
}

void make_read_only(PyObject* numpy_array) {
  PyArray_CLEARFLAGS(reinterpret_cast<PyArrayObject*>(numpy_array), NPY_ARRAY_WRITEABLE);
}

void shift_address(PyObject* numpy_array, std::ptrdiff_t bytes) {
  reinterpret_cast<PyArrayObject_fields*>(numpy_array)->data += bytes;
}

std::optional<DenseArray> as_dense_array(PyObject* object) {
  if (!PyArray_CheckExact(object)) return {};
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  if (!PyArray_IS_C_CONTIGUOUS(array) || !PyArray_ISNOTSWAPPED(array)) return {};
  const int type = PyArray_TYPE(array);
  if (!PyTypeNum_ISNUMBER(type)) return {};
  const uint8_t code = PyTypeNum_ISUNSIGNED(type) ? 1
                       : PyTypeNum_ISFLOAT(type)  ? 2
                       : PyTypeNum_ISSIGNED(type) ? 0
                       : PyTypeNum_ISBOOL(type)   ? 6
                                                  : 5;
  return DenseArray{{code, static_cast<uint8_t>(PyArray_ITEMSIZE(array))},
                    PyArray_DATA(array),
                    PyArray_DIMS(array),
                    static_cast<size_t>(PyArray_NDIM(array))};
}

void bind_arrays(Module& module) {
  // Not at once: a profiled program must get to import NumPy itself, after it has set
  // OMP_NUM_THREADS and the like.
  module.def("load_numpy", [] {
    if (_import_array() < 0) throw nb::python_error();
  });

  Class<PythonLayout>(module, "Layout")
      .def("__init__", init_layout)
      .def_ro("is_one_numpy_array", &PythonLayout::is_one_numpy_array)
      .def_prop_ro("size", [](const PythonLayout& self) { return self.core->size; })
      .def("_offsets", [](const PythonLayout& self) {
        std::vector<uint64_t> offsets;
        for (const Array& array : self.core->arrays) offsets.push_back(array.offset);
        return offsets;
      });
  module.def("parse_layout", parse_layout);

  module.def("numpy_view", [](nb::handle owner, uintptr_t address, nb::handle dtype,
                              const std::vector<Py_ssize_t>& shape,
                              const std::vector<Py_ssize_t>& strides, bool writable) {
    if (!PyArray_DescrCheck(dtype.ptr())) raise(PyExc_TypeError, "expected a NumPy dtype");
    return wrap(owner, reinterpret_cast<void*>(address), dtype, shape.size(), shape.data(),
                strides.empty() ? nullptr : strides.data(), writable);
  });
}

}  // namespace framelane
