#include "python/frame.h"

namespace framelane {
namespace {

FrameObject& as_frame(PyObject* self) { return *reinterpret_cast<FrameObject*>(self); }

void dealloc(PyObject* self) {
  FrameObject& frame = as_frame(self);
  Py_XDECREF(frame.lease);
  Py_XDECREF(frame.layout);
  Py_XDECREF(frame.encoded_meta);
  Py_XDECREF(frame.device);
  free_instance(self);
}

PyObject* get_array(PyObject* self, void*) {
  return guarded([&] {
    FrameObject& frame = as_frame(self);
    if (!frame.lease || as_layout(frame.layout).is_dict) return call_hook(self, "_only_array");
    if (!frame.on_host || !as_layout(frame.layout).is_one_numpy_array()) {
      return only_view(frame.lease, frame.layout, false);
    }
    return numpy_view(as_lease(frame.lease), as_layout(frame.layout).arrays[0], false);
  });
}

PyObject* release(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  return guarded([&]() -> nb::object {
    static constexpr Signature<1> signature{"release", {"stream"}, 0, 1};
    const auto [stream] = signature.parse(args, given, keywords);
    if (stream != Py_None && as_frame(self).lease) {
      call_hook(self, "_use_on", nb::handle(stream));
    }
    Py_CLEAR(as_frame(self).lease);
    return nb::none();
  });
}

PyObject* exit(PyObject* self, PyObject* const*, Py_ssize_t) {
  Py_CLEAR(as_frame(self).lease);
  Py_RETURN_NONE;
}

// The same frame, with its arrays in other memory.
PyObject* relocated(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  return guarded([&] {
    static constexpr Signature<3> signature{"_relocated", {"lease", "device", "on_host"}, 3, 3};
    const auto [lease, device, on_host] = signature.parse(args, given, nullptr);
    const FrameObject& from = as_frame(self);
    FrameObject* frame;
    nb::object object = allocate(Py_TYPE(self), frame);
    frame->lease = Py_NewRef(&as_lease(lease).ob_base);
    frame->layout = Py_XNewRef(from.layout);
    frame->encoded_meta = Py_XNewRef(from.encoded_meta);
    frame->device = Py_NewRef(device);
    frame->on_host = on_host == Py_True;
    frame->is_monotonic = from.is_monotonic;
    frame->seq = from.seq;
    frame->epoch = from.epoch;
    frame->dropped = from.dropped;
    frame->timestamp_ns = from.timestamp_ns;
    frame->published_ns = from.published_ns;
    return object;
  });
}

// A frame on the host that came by no slot. Its numbers are 0 until they are set.
PyObject* around(PyObject* type, PyObject* const* args, Py_ssize_t given) {
  return guarded([&] {
    static constexpr Signature<2> signature{"_around", {"lease", "layout"}, 2, 2};
    const auto [lease, layout] = signature.parse(args, given, nullptr);
    nb::cast<Layout&>(nb::handle(layout));
    FrameObject* frame;
    nb::object object = allocate(reinterpret_cast<PyTypeObject*>(type), frame);
    frame->lease = Py_NewRef(&as_lease(lease).ob_base);
    frame->layout = Py_NewRef(layout);
    frame->device = nb::str("cpu").release().ptr();
    frame->on_host = true;
    return object;
  });
}

PyObject* dlpack(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  const auto& frame = as_frame(self);
  return dlpack_of(self, frame.lease, frame.layout, false, args, given, keywords);
}

PyObject* dlpack_device(PyObject* self, PyObject*) {
  return dlpack_device_of(self, as_frame(self).lease);
}

PyMethodDef methods[] = {
    {"release", as_method(release), METH_FASTCALL | METH_KEYWORDS,
     "release($self, stream=None)\n--\n\n"
     "Let go of the frame. Views taken from it stay true.\n\n"
     "The slot returns to the writer when the last view has died and the work queued on the GPU "
     "has\n"
     "finished. Naming a `stream` narrows that to its work. This call never waits for either."},
    {"__dlpack__", as_method(dlpack), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"__dlpack_device__", dlpack_device, METH_NOARGS, nullptr},
    {"__enter__", return_self, METH_NOARGS, nullptr},
    {"__exit__", as_method(exit), METH_FASTCALL, nullptr},
    {"_around", as_method(around), METH_FASTCALL | METH_CLASS, nullptr},
    {"_relocated", as_method(relocated), METH_FASTCALL, nullptr},
    {}};

PyGetSetDef properties[] = {
    {"array", get_array, nullptr,
     "The frame's array, with no copy: read-only NumPy on the host, a View on a GPU.", nullptr},
    {}};

PyMemberDef members[] = {
    {"seq", T_ULONGLONG, offsetof(FrameObject, seq), READONLY, "The frame's number, from 1."},
    {"epoch", T_ULONGLONG, offsetof(FrameObject, epoch), READONLY, "Changes with each new writer."},
    {"dropped", T_ULONGLONG, offsetof(FrameObject, dropped), READONLY,
     "How many frames were skipped since the previous read."},
    {"timestamp_ns", T_LONGLONG, offsetof(FrameObject, timestamp_ns), READONLY,
     "The writer's timestamp: by default time.monotonic_ns() at publishing."},
    {"device", T_OBJECT, offsetof(FrameObject, device), READONLY, "\"cpu\" or \"cuda:N\"."},
    // Between a client and a server, the timestamp says which call a frame belongs to.
    {"_tag", T_LONGLONG, offsetof(FrameObject, timestamp_ns), 0, nullptr},
    {"_published_ns", T_LONGLONG, offsetof(FrameObject, published_ns), 0, nullptr},
    {"_timestamp_ns", T_LONGLONG, offsetof(FrameObject, timestamp_ns), 0, nullptr},
    {"_is_monotonic", T_BOOL, offsetof(FrameObject, is_monotonic), READONLY, nullptr},
    {"_seq", T_ULONGLONG, offsetof(FrameObject, seq), 0, nullptr},
    {"_epoch", T_ULONGLONG, offsetof(FrameObject, epoch), 0, nullptr},
    {"_dropped", T_ULONGLONG, offsetof(FrameObject, dropped), 0, nullptr},
    {"_lease", T_OBJECT, offsetof(FrameObject, lease), READONLY, nullptr},
    {"_layout", T_OBJECT, offsetof(FrameObject, layout), READONLY, nullptr},
    {"_encoded_meta", T_OBJECT, offsetof(FrameObject, encoded_meta), READONLY, nullptr},
    {}};

}  // namespace

void bind_frame(nb::module_& module) {
  PyType_Slot slots[] = {slot(Py_tp_dealloc, dealloc),
                         {Py_tp_methods, methods},
                         {Py_tp_getset, properties},
                         {Py_tp_members, members},
                         {}};
  add_type(module, "framelane._native.FrameBase", sizeof(FrameObject), slots);
}

}  // namespace framelane
