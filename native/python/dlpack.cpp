// DLPack capsules, out and in. The structs follow version 1 of its ABI.
#include "cuda/driver.h"
#include "python/arrays.h"

namespace framelane {
namespace {

constexpr int32_t kHost = 1, kCuda = 2;

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char* kName = "dltensor";
  Tensor tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  static constexpr uint64_t kReadOnly = 1, kCopied = 2;
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Tensor tensor;
};
static_assert(sizeof(Tensor) == 48 && sizeof(Legacy) == 64 && sizeof(Versioned) == 80);

template <class Managed>
struct Export {
  Managed managed{};
  std::shared_ptr<const Layout> layout;  // It has the shape and the strides.
  nb::object lease;
};

// Consumers call this from any thread, and as late as their own static destructors.
template <class Managed>
void delete_export(Managed* managed) {
  if (!interpreter_is_running()) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  delete static_cast<Export<Managed>*>(managed->context);
  PyGILState_Release(state);
}

// A consumer renames the capsule when it takes the tensor over.
template <class Managed>
void delete_unless_consumed(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, Managed::kName)) return;
  delete_export(static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName)));
}

std::pair<int32_t, int32_t> device_of(const Lease& lease) {
  return lease.region->gpu ? std::pair(kCuda, lease.region->gpu->ordinal) : std::pair(kHost, 0);
}

template <class Managed>
nb::object make_capsule(nb::handle lease, const PythonLayout& layout, size_t index,
                        [[maybe_unused]] uint64_t flags) {
  auto exported = std::make_unique<Export<Managed>>();
  exported->lease = nb::borrow(lease);
  exported->layout = layout.core;
  const Array& array = layout.core->arrays.at(index);
  const auto [device_type, device_id] = device_of(as_lease(lease));
  Managed& managed = exported->managed;
  managed.tensor = {array.size == 0 ? nullptr : as_lease(lease).data + array.offset,
                    device_type,
                    device_id,
                    static_cast<int32_t>(array.shape.size()),
                    array.type.code,
                    static_cast<uint8_t>(8 * array.type.size),
                    1,
                    const_cast<int64_t*>(array.shape.data()),
                    const_cast<int64_t*>(array.strides.data()),
                    0};
  managed.context = exported.get();
  managed.deleter = delete_export<Managed>;
  if constexpr (std::is_same_v<Managed, Versioned>) {
    managed.major = 1;
    managed.minor = 1;  // The version that added the float8 types.
    managed.flags = flags;
  }
  nb::object capsule =
      owned(PyCapsule_New(&managed, Managed::kName, delete_unless_consumed<Managed>));
  exported.release();
  return capsule;
}

nb::object export_dlpack(nb::handle lease, const PythonLayout& layout, size_t index, bool writable,
                         bool versioned, bool copied = false) {
  const auto make = versioned ? make_capsule<Versioned> : make_capsule<Legacy>;
  const uint64_t flags = (writable ? 0 : Versioned::kReadOnly) | (copied ? Versioned::kCopied : 0);
  return make(lease, layout, index, flags);
}

const Tensor& tensor_in(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, Legacy::kName)) {
    return static_cast<Legacy*>(PyCapsule_GetPointer(capsule, Legacy::kName))->tensor;
  }
  if (PyCapsule_IsValid(capsule, Versioned::kName)) {
    const auto* managed = static_cast<Versioned*>(PyCapsule_GetPointer(capsule, Versioned::kName));
    if (managed->major == 1) return managed->tensor;
  }
  raise(PyExc_TypeError, "__dlpack__ did not return an unused capsule of DLPack 0 or 1");
}

// The capsule stays unconsumed, so it owns the tensor for as long as the caller keeps it.
nb::tuple describe_dlpack(nb::handle capsule) {
  const Tensor& tensor = tensor_in(capsule.ptr());
  nb::list shape, strides;
  for (int32_t axis = 0; axis < tensor.ndim; ++axis) {
    shape.append(tensor.shape[axis]);
    if (tensor.strides) strides.append(tensor.strides[axis]);
  }
  return nb::make_tuple(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset, tensor.code,
                        tensor.bits, tensor.lanes, shape, strides);
}

nb::object device_tuple(nb::handle lease) {
  const auto [type, id] = device_of(as_lease(lease));
  return nb::make_tuple(type, id);
}

// Null for all that is not plainly a stream's handle.
void* stream_handle(PyObject* stream) {
  if (stream == Py_None) return kDefaultStream;
  int overflow;
  const long handle = PyLong_CheckExact(stream) ? PyLong_AsLongAndOverflow(stream, &overflow) : 0;
  return handle > 0 ? reinterpret_cast<void*>(handle) : nullptr;
}

}  // namespace

std::optional<DenseArray> as_dense_tensor(PyObject* object) {
  if (!PyCapsule_CheckExact(object)) return {};
  const Tensor& tensor = tensor_in(object);
  const ElementType type{tensor.code, static_cast<uint8_t>(tensor.bits / 8)};
  if (tensor.device_type != kHost || tensor.lanes != 1 || tensor.bits % 8 != 0) return {};
  uint64_t count = 1;
  for (int32_t axis = tensor.ndim; axis-- > 0;) {
    const int64_t length = tensor.shape[axis];
    if (tensor.strides && length > 1 && uint64_t(tensor.strides[axis]) != count) return {};
    count *= length;
  }
  if (!tensor.data && count > 0) return {};
  return DenseArray{type, static_cast<const char*>(tensor.data) + tensor.byte_offset, tensor.shape,
                    static_cast<size_t>(tensor.ndim)};
}

PyObject* dlpack_of(PyObject* self, PyObject* lease, PyObject* layout_object, bool writable,
                    PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<4> signature{
        "__dlpack__", {"stream", "max_version", "dl_device", "copy"}, 0, 0};
    const auto [stream, version, dl_device, copy] = signature.parse(args, given, keywords);
    void* const consumer = stream_handle(stream);
    const bool is_usual = lease && !(as_lease(lease).is_sealed && as_lease(lease).context) &&
                          !as_layout(layout_object).is_named &&
                          !as_layout(layout_object).arrays[0].type.is_long_double() && consumer &&
                          dl_device == Py_None && copy != Py_True;
    if (!is_usual) {
      return call_hook(self, "_export", nb::handle(stream), nb::handle(version),
                       nb::handle(dl_device), nb::handle(copy));
    }
    const nb::object keep_lease = nb::borrow(lease);
    if (as_lease(lease).context) add_consumer(as_lease(lease), consumer);
    const bool versioned = version != Py_None && nb::cast<int>(nb::handle(version)[0]) >= 1;
    return export_dlpack(lease, as_python_layout(layout_object), 0, writable, versioned);
  });
}

PyObject* dlpack_device_of(PyObject* self, PyObject* lease) {
  return guarded([&] {
    if (!lease) raise(call_hook(self, "_gone"));
    return device_tuple(lease);
  });
}

void bind_dlpack(Module& module) {
  module.def("dlpack_device", device_tuple);
  module.def("export_dlpack", export_dlpack);
  module.def("describe_dlpack", describe_dlpack);
}

}  // namespace framelane
