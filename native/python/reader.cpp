// A frame from Reader.read to Frame.release.
#include "python/reader.h"

#include <nanobind/stl/shared_ptr.h>

#include "profile/trace.h"
#include "python/arrays.h"

namespace framelane {
namespace {

struct FrameObject {
  PyObject ob_base;
  PyObject* lease;  // Null once released.
  PyObject* layout;
  PyObject* encoded_meta;  // Null without meta.
  PyObject* meta;          // Null until it is decoded. Only it can be part of a cycle.
  PyObject* connection;    // For a view of an ivshmem lane.
  PyObject* device;
  PyObject *lane, *writer;
  std::shared_ptr<Duty> duty;  // Zeros are an empty one.
  uint32_t attempt;
  bool on_host, writable;
  bool is_monotonic;  // Its timestamp is a time on our monotonic clock.
  uint64_t seq, epoch, dropped;
  int64_t timestamp_ns, published_ns;
};

PyTypeObject *reader_type, *frame_base;

ReaderObject& opened_reader(PyObject* self) {
  auto& reader = *reinterpret_cast<ReaderObject*>(self);
  if (!reader.core) raise(PyExc_ValueError, "Reader.__init__ has not run");
  return reader;
}

// The end of a frame's last view.
void release_when_idle(Lease& lease) {
  if (lease.traced_seq != 0) {
    trace::record(trace::kReleased, lease.lender,
                  {int64_t(lease.hold.connection->epoch), lease.traced_seq, now_ns(), 0, 0});
  }
  lease.hold.release(lease.pending_work());
}

void learn_layout(ReaderObject& reader, const Layout& layout, nb::object& known) {
  const nb::bytes encoded(layout.encoded.data(), layout.encoded.size());
  known = call_hook(&reader.ob_base, "_decode_layout", encoded);
  nb::cast<PythonLayout&>(known);
  PyObject* const old = std::exchange(reader.layout, Py_NewRef(known.ptr()));
  reader.layout_id = layout.id;
  Py_XDECREF(old);
}

void describe(FrameObject& object, Lease& lease, const Frame& frame) {
  lease.data = lease.hold.data;
  lease.region = lease.hold.region.get();
  lease.context = context_of(lease.region->gpu);
  lease.is_frame = !object.writable;
  lease.give_back = release_when_idle;
  if (lease.region->editable) make_edits_private(lease, frame.size, frame.published_ns);
  if (const std::string_view meta = frame.meta(); !meta.empty()) {
    object.encoded_meta =
        owned(PyBytes_FromStringAndSize(meta.data(), meta.size())).release().ptr();
  }
  object.device = Py_NewRef(device_object(lease.region->gpu));
  object.on_host = !lease.context;
  if (const auto writer = lease.hold.connection->sender.name.view(); !writer.empty()) {
    object.writer = as_text(writer).release().ptr();
  }
  object.attempt = frame.attempt;
  object.seq = frame.seq;
  object.epoch = lease.hold.connection->epoch;
  object.dropped = frame.dropped;
  object.timestamp_ns = frame.timestamp_ns;
  object.published_ns = frame.published_ns;
  object.is_monotonic = frame.record.flags & kMonotonicTimestamp;
}

nb::object traced(ReaderObject& reader, nb::object taken) {
  if (const int64_t asked_ns = std::exchange(reader.asked_ns, 0)) {
    const auto& frame = *reinterpret_cast<FrameObject*>(taken.ptr());
    trace::record(trace::kTaken, reader.label,
                  {int64_t(frame.epoch), int64_t(frame.seq), asked_ns, frame.published_ns, now_ns(),
                   int64_t(frame.attempt)});
  }
  return taken;
}

// However a read ends, the reader may no longer be ready.
struct Reading {
  ReaderObject& reader;
  ~Reading() {
    if (reader.last_look) reader.last_look->forget();
  }
};

// Whatever goes wrong, the cursor moves only once the Frame is whole, so nothing is consumed.
nb::object next_frame(PyObject* self, PyObject* timeout, PyObject* stream) {
  ReaderObject& reader = opened_reader(self);
  Wait wait(python_caller(), as_timeout(timeout));
  note_asking(reader);
  const Reading reading{reader};
  if (reader.is_polled) {
    return traced(reader, call_hook(self, "_poll", nb::handle(timeout), nb::handle(stream)));
  }
  reader.early_switch.note_asking();
  for (;;) {
    // These are made before the wait, and so while the writer is still at work.
    FrameObject* object;
    Lease* lease;
    const nb::object original =
        allocate(reinterpret_cast<PyTypeObject*>(reader.frame_type), object);
    const nb::object keep_lease = new_lease(lease);
    nb::object layout = nb::borrow(reader.layout);
    Frame frame(lease->hold, reader.layout_id);
    if (!reader.core->next(frame, wait)) {
      // Polling ends here on most calls, and a C++ throw would triple its cost.
      set_error(exception_for(reader.core->timed_out(wait.timeout_ns)));
      return {};
    }
    if (const Gpu* gpu = lease->hold.region->gpu; gpu && stream == Py_None) {
      reader.early_switch.note_taken(*gpu);
    }
    if (frame.layout) learn_layout(reader, *frame.layout, layout);
    object->writable = reader.core->options.writable;
    object->lane = Py_XNewRef(reader.lane);
    describe(*object, *lease, frame);
    object->layout = layout.release().ptr();
    object->lease = Py_NewRef(keep_lease.ptr());
    const bool moves =
        reader.has_target && (lease->region->gpu != reader.target || reader.always_moves);
    nb::object result = moves ? call_hook(self, "_move", original, nb::handle(stream)) : original;
    if (!moves && lease->hold.has_slot() && lease->hold.connection->is_revocable()) {
      object->connection = nb::cast(lease->hold.connection).release().ptr();
    }
    if (stream != Py_None) call_hook(result, "_use_on", nb::handle(stream));
    if (!reader.core->accept(frame)) continue;
    if (frame.duty) reinterpret_cast<FrameObject*>(result.ptr())->duty = std::move(frame.duty);
    if (!lease->hold.has_slot()) {
      lease->hold.connection = nullptr;
    } else if (trace::is_on && !moves) {
      lease->lender = Py_NewRef(reader.label);
      lease->traced_seq = int64_t(frame.seq);
    }
    return traced(reader, std::move(result));
  }
}

PyObject* read(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<2> signature{"read", {"timeout", "stream"}, 0, 1};
    const auto [timeout, stream] = signature.parse(args, given, keywords);
    return next_frame(self, timeout, stream);
  });
}

PyObject* iterate(PyObject* self) {
  return guarded([&]() -> nb::object {
    try {
      return next_frame(self, Py_None, Py_None);
    } catch (const Error& error) {
      if (error.kind == ErrorKind::kEndOfStream) return {};
      throw;
    }
  });
}

PyObject* bind(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  return guarded([&]() -> nb::object {
    static constexpr Signature<4> signature{
        "_bind", {"core", "frame_type", "label", "target"}, 4, 4};
    const auto [core, frame_type, label, target] = signature.parse(args, given, nullptr);
    auto& reader = *reinterpret_cast<ReaderObject*>(self);
    if (reader.core) raise(PyExc_ValueError, "a reader cannot be opened twice");
    reader.core = nb::cast<Reader*>(nb::handle(core));
    reader.core_object = Py_NewRef(core);
    reader.frame_type = Py_NewRef(frame_type);
    reader.label = Py_NewRef(label);
    reader.has_target = target != Py_None;
    if (reader.has_target) reader.target = gpu_at(nb::cast<int>(nb::handle(target)));
    return nb::none();
  });
}

void reader_dealloc(PyObject* self) {
  const BindingLock lock{};
  auto& reader = *reinterpret_cast<ReaderObject*>(self);
  if (reader.core) reader.core->close();
  delete reader.last_look;
  for (PyObject* member :
       {reader.core_object, reader.frame_type, reader.label, reader.lane, reader.layout}) {
    Py_XDECREF(member);
  }
  free_instance(self);
}

PyMethodDef reader_methods[] = {
    {"read", as_method(read), METH_FASTCALL | METH_KEYWORDS,
     "read($self, timeout=None, *, stream=None)\n--\n\n"
     "Return the next frame, waiting at most `timeout` seconds.\n\n"
     "`stream` is the CUDA stream that will use the frame. Its slot then waits for no other,\n"
     "and an upload to this reader's `device` does not block.\n\n"
     "Raises:\n"
     "    Timeout: no frame came in time.\n"
     "    EndOfStream: the writer closed the lane and every frame has been read.\n"
     "    PeerDied: the writer died and every finished frame has been read.\n"
     "    LimitExceeded: this reader already holds `max_held` frames. No frame is consumed."},
    {"_bind", as_method(bind), METH_FASTCALL, nullptr},
    {}};

PyMemberDef reader_members[] = {
    {"_core", T_OBJECT_EX, offsetof(ReaderObject, core_object), READONLY, nullptr},
    {"_lane", T_OBJECT, offsetof(ReaderObject, lane), 0, nullptr},
    {"_is_polled", T_BOOL, offsetof(ReaderObject, is_polled), 0, nullptr},
    {"_always_moves", T_BOOL, offsetof(ReaderObject, always_moves), 0, nullptr},
    {}};

FrameObject& as_frame(PyObject* self) { return *reinterpret_cast<FrameObject*>(self); }

void frame_dealloc(PyObject* self) {
  untrack(self);
  const BindingLock lock{};
  FrameObject& frame = as_frame(self);
  Py_XDECREF(frame.lease);
  Py_XDECREF(frame.layout);
  Py_XDECREF(frame.encoded_meta);
  Py_XDECREF(frame.meta);
  Py_XDECREF(frame.connection);
  Py_XDECREF(frame.device);
  Py_XDECREF(frame.lane);
  Py_XDECREF(frame.writer);
  frame.duty = nullptr;
  recycle_instance<FrameObject>(self, frame_dealloc);
}

int frame_traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(as_frame(self).meta);
  return 0;
}

// `meta` is decoded once, so that edits to it last.
PyObject* get_meta(PyObject* self, void*) {
  return guarded([&]() -> nb::object {
    FrameObject& frame = as_frame(self);
    if (!frame.encoded_meta) return nb::none();
    if (!frame.meta) {
      nb::object meta = call_hook(self, "_decode_meta", nb::handle(frame.encoded_meta));
      if (!frame.meta) frame.meta = meta.release().ptr();  // Another thread may have been quicker.
      if (!PyObject_GC_IsTracked(self)) PyObject_GC_Track(self);
    }
    return nb::borrow(frame.meta);
  });
}

PyObject* get_array(PyObject* self, void*) {
  return guarded([&] {
    FrameObject& frame = as_frame(self);
    if (!frame.lease || as_layout(frame.layout).is_named) return call_hook(self, "_only_array");
    if (!frame.on_host || !as_python_layout(frame.layout).is_one_numpy_array) {
      return only_view(frame.lease, frame.layout, frame.writable);
    }
    return numpy_view(as_lease(frame.lease), as_python_layout(frame.layout), frame.writable);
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

PyObject* done(PyObject* self, PyObject*) {
  const BindingLock lock{};
  if (const auto& duty = as_frame(self).duty) duty->settle(true);
  Py_RETURN_NONE;
}

PyObject* exit(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  const BindingLock lock{};
  Py_CLEAR(as_frame(self).lease);
  if (const auto& duty = as_frame(self).duty) duty->settle(given == 0 || args[0] == Py_None);
  Py_RETURN_NONE;
}

// The same frame, with its arrays in other memory.
PyObject* relocated(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  return guarded([&] {
    static constexpr Signature<1> signature{"_relocated", {"lease"}, 1, 1};
    const auto [lease] = signature.parse(args, given, nullptr);
    const FrameObject& from = as_frame(self);
    FrameObject* frame;
    nb::object object = allocate(Py_TYPE(self), frame);
    frame->lease = Py_NewRef(&as_lease(lease).ob_base);
    frame->layout = Py_XNewRef(from.layout);
    frame->encoded_meta = Py_XNewRef(from.encoded_meta);
    frame->device = Py_NewRef(device_object(as_lease(lease).region->gpu));
    frame->on_host = !as_lease(lease).context;
    frame->lane = Py_XNewRef(from.lane);
    frame->writer = Py_XNewRef(from.writer);
    frame->duty = from.duty;
    frame->attempt = from.attempt;
    frame->writable = from.writable;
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
    nb::cast<PythonLayout&>(nb::handle(layout));
    FrameObject* frame;
    nb::object object = allocate(reinterpret_cast<PyTypeObject*>(type), frame);
    frame->lease = Py_NewRef(&as_lease(lease).ob_base);
    frame->layout = Py_NewRef(layout);
    frame->device = Py_NewRef(device_object(nullptr));
    frame->on_host = true;
    frame->attempt = 1;
    return object;
  });
}

PyObject* dlpack(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  const BindingLock lock{};
  const auto& frame = as_frame(self);
  return dlpack_of(self, frame.lease, frame.layout, frame.writable, args, given, keywords);
}

PyObject* dlpack_device(PyObject* self, PyObject*) {
  const BindingLock lock{};
  return dlpack_device_of(self, as_frame(self).lease);
}

PyMethodDef frame_methods[] = {
    {"release", as_method(release), METH_FASTCALL | METH_KEYWORDS,
     "release($self, stream=None)\n--\n\n"
     "Let go of the frame. Views taken from it stay valid.\n\n"
     "The slot returns to the writer when the last view has died and the work queued on the GPU\n"
     "has finished. Naming a `stream` narrows that to its work. This call never waits for either."},
    {"done", done, METH_NOARGS,
     "done($self)\n--\n\n"
     "Tell the share that this frame needs no other member. For other readers it does nothing."},
    {"__dlpack__", as_method(dlpack), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"__dlpack_device__", dlpack_device, METH_NOARGS, nullptr},
    {"__enter__", return_self, METH_NOARGS, nullptr},
    {"__exit__", as_method(exit), METH_FASTCALL, nullptr},
    {"_around", as_method(around), METH_FASTCALL | METH_CLASS, nullptr},
    {"_relocated", as_method(relocated), METH_FASTCALL, nullptr},
    {}};

PyGetSetDef frame_properties[] = {
    {"array", get_array, nullptr,
     "The frame's array, with no copy: read-only NumPy on the host, a View on a GPU.", nullptr},
    {"meta", get_meta, nullptr, "What the writer gave as `meta`, or None.", nullptr},
    {}};

PyMemberDef frame_members[] = {
    {"seq", T_ULONGLONG, offsetof(FrameObject, seq), READONLY, "The frame's number, from 1."},
    {"epoch", T_ULONGLONG, offsetof(FrameObject, epoch), READONLY, "Changes with each new writer."},
    {"dropped", T_ULONGLONG, offsetof(FrameObject, dropped), READONLY,
     "How many frames were skipped since the previous read."},
    {"timestamp_ns", T_LONGLONG, offsetof(FrameObject, timestamp_ns), READONLY,
     "The writer's timestamp: by default time.monotonic_ns() at publishing."},
    {"device", T_OBJECT, offsetof(FrameObject, device), READONLY, "\"cpu\" or \"cuda:N\"."},
    {"lane", T_OBJECT, offsetof(FrameObject, lane), READONLY, "The address that it came from."},
    {"writer", T_OBJECT, offsetof(FrameObject, writer), READONLY,
     "For a collector, the name of the writer that sent it. Otherwise None."},
    {"attempt", T_UINT, offsetof(FrameObject, attempt), READONLY,
     "1, or more where another member of the share has failed at it."},
    {"_lane", T_OBJECT, offsetof(FrameObject, lane), 0, nullptr},
    {"_writable", T_BOOL, offsetof(FrameObject, writable), 0, nullptr},
    {"_published_ns", T_LONGLONG, offsetof(FrameObject, published_ns), 0, nullptr},
    {"_timestamp_ns", T_LONGLONG, offsetof(FrameObject, timestamp_ns), 0, nullptr},
    {"_is_monotonic", T_BOOL, offsetof(FrameObject, is_monotonic), READONLY, nullptr},
    {"_seq", T_ULONGLONG, offsetof(FrameObject, seq), 0, nullptr},
    {"_epoch", T_ULONGLONG, offsetof(FrameObject, epoch), 0, nullptr},
    {"_dropped", T_ULONGLONG, offsetof(FrameObject, dropped), 0, nullptr},
    {"_connection", T_OBJECT, offsetof(FrameObject, connection), 0, nullptr},
    {"_lease", T_OBJECT, offsetof(FrameObject, lease), READONLY, nullptr},
    {"_layout", T_OBJECT, offsetof(FrameObject, layout), READONLY, nullptr},
    {"_encoded_meta", T_OBJECT, offsetof(FrameObject, encoded_meta), READONLY, nullptr},
    {}};

}  // namespace

std::optional<FrameParts> as_gpu_frame(PyObject* object) {
  if (!PyObject_TypeCheck(object, frame_base)) return {};
  const FrameObject& frame = as_frame(object);
  if (frame.on_host || !frame.lease || frame.meta) return {};
  return FrameParts{nb::borrow(frame.lease), nb::borrow(frame.layout),
                    nb::borrow(frame.encoded_meta), frame.timestamp_ns, frame.is_monotonic};
}

ReaderObject& as_reader(PyObject* object) {
  if (!PyObject_TypeCheck(object, reader_type)) raise(PyExc_TypeError, "expected a Reader");
  return opened_reader(object);
}

void note_asking(ReaderObject& reader) {
  if (!trace::is_on || reader.asked_ns == 0) reader.asked_ns = trace::stamp();
}

void bind_reader(Module& module) {
  PyType_Slot reader_slots[] = {slot(Py_tp_dealloc, reader_dealloc),
                                slot(Py_tp_iter, PyObject_SelfIter),
                                slot(Py_tp_iternext, iterate),
                                {Py_tp_methods, reader_methods},
                                {Py_tp_members, reader_members},
                                slot_that_shares_counts(),
                                {}};
  reader_type =
      add_type(module, "framelane._native.ReaderBase", sizeof(ReaderObject), reader_slots);
  PyType_Slot frame_slots[] = {
      slot(Py_tp_dealloc, frame_dealloc), slot(Py_tp_traverse, frame_traverse),
      {Py_tp_methods, frame_methods},     {Py_tp_getset, frame_properties},
      {Py_tp_members, frame_members},     {}};
  frame_base = add_type(module, "framelane._native.FrameBase", sizeof(FrameObject), frame_slots,
                        Py_TPFLAGS_HAVE_GC);
}

}  // namespace framelane
