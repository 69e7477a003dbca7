// The per-frame half of framelane.Draft.
#include "writer.h"

namespace framelane {
namespace {

struct DraftObject {
  PyObject ob_base;
  WriterObject* writer;  // Null once published or discarded.
  PyObject* lease;       // Null once discarded.
  PyObject* layout;
  PyObject* device;
  PyObject *meta, *timestamp_ns;
  // The NumPy arrays handed out, kept so that they can be made read-only.
  PyObject *only_array, *named_arrays;
  Claimed claimed;
  char on_host, copied;
};

DraftObject& as_draft(PyObject* self) { return *reinterpret_cast<DraftObject*>(self); }

void release_when_idle(Lease& lease) {
  WriterCore& core = *nb::inst_ptr<WriterCore>(lease.lender);
  if (lease.known && core.state() == kOpen) {
    if (GpuFence fence(lease.known->streams); fence.pending()) {
      return std::move(fence).then(
          [core = core.shared_from_this(), slot = lease.slot](bool) { core->release(slot); });
    }
  }
  core.release(lease.slot);
}

// Work for which no stream was named is taken to be on the default stream.
void assume_a_stream(DraftObject& draft) {
  Lease& lease = as_lease(draft.lease);
  if (!draft.on_host && !lease.known && !draft.copied) {
    add_stream(lease, {draft.writer->context, kDefaultStream}, {});
  }
}

void freeze(DraftObject& draft) {
  if (draft.only_array) make_read_only(draft.only_array);
  for (Py_ssize_t i = 0; draft.named_arrays && i < PyList_GET_SIZE(draft.named_arrays); ++i) {
    make_read_only(PyList_GET_ITEM(draft.named_arrays, i));
  }
}

void discard_draft(DraftObject& draft) {
  if (!draft.writer) return;
  freeze(draft);
  assume_a_stream(draft);
  draft.writer->core->abandon_draft();
  const nb::object writer = nb::steal(&std::exchange(draft.writer, nullptr)->ob_base);
  Py_CLEAR(draft.only_array);
  Py_CLEAR(draft.named_arrays);
  Py_CLEAR(draft.lease);
}

uint64_t publish_draft(DraftObject& draft) {
  const auto require_open = [&] {
    if (!draft.writer) raise(call_hook(&draft.ob_base, "_finished"));
  };
  require_open();
  WriterObject& writer = *draft.writer;
  const nb::object keep_writer = nb::borrow(&writer.ob_base);
  const Annotations annotations(writer, nb::borrow(or_none(draft.meta)).ptr(),
                                nb::borrow(or_none(draft.timestamp_ns)).ptr());
  Publishing publishing(writer, as_layout(draft.layout), annotations);
  require_open();  // Python code may have run since.
  assume_a_stream(draft);
  const Lease& lease = as_lease(draft.lease);
  const uint64_t seq = publishing.publish(draft.claimed, draft.copied,
                                          lease.known ? &lease.known->streams : nullptr);
  freeze(draft);
  Py_CLEAR(draft.writer);
  return seq;
}

PyObject* publish(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  return guarded([&]() -> nb::object {
    static constexpr Signature<1> signature{"publish", {"stream"}, 0, 1};
    const auto [stream] = signature.parse(args, given, keywords);
    if (stream != Py_None) call_hook(self, "_use_on", nb::handle(stream));
    return nb::int_(publish_draft(as_draft(self)));
  });
}

PyObject* discard(PyObject* self, PyObject*) {
  return guarded([&]() -> nb::object {
    discard_draft(as_draft(self));
    return nb::none();
  });
}

PyObject* exit(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  return guarded([&]() -> nb::object {
    DraftObject& draft = as_draft(self);
    try {
      if (draft.writer && given > 0 && args[0] == Py_None) publish_draft(draft);
    } catch (const std::exception&) {
      discard_draft(draft);
      throw;
    }
    discard_draft(draft);
    return nb::none();
  });
}

PyObject* get_array(PyObject* self, void*) {
  return guarded([&] {
    DraftObject& draft = as_draft(self);
    if (draft.only_array) return nb::borrow(draft.only_array);
    if (!draft.lease || as_layout(draft.layout).is_dict) return call_hook(self, "_only_array");
    if (!draft.on_host || !as_layout(draft.layout).is_one_numpy_array()) {
      return only_view(draft.lease, draft.layout, draft.writer);
    }
    nb::object array =
        numpy_view(as_lease(draft.lease), as_layout(draft.layout).arrays[0], draft.writer);
    draft.only_array = Py_NewRef(array.ptr());
    return array;
  });
}

// `draft.array[...] += 1` needs no setter, but `draft.array += 1` stores the same array back.
int set_array(PyObject* self, PyObject* value, void*) {
  if (value && value == as_draft(self).only_array) return 0;
  PyErr_SetString(PyExc_AttributeError,
                  "a draft's array cannot be replaced. Fill it with draft.array[...] = data");
  return -1;
}

PyObject* get_writable(PyObject* self, void*) { return PyBool_FromLong(!!as_draft(self).writer); }

PyObject* freeze_later(PyObject* self, PyObject* array) {
  return guarded([&]() -> nb::object {
    DraftObject& draft = as_draft(self);
    if (!as_dense_array(array).dtype) raise(PyExc_TypeError, "expected a NumPy array");
    if (!draft.named_arrays) draft.named_arrays = nb::list().release().ptr();
    nb::borrow<nb::list>(draft.named_arrays).append(nb::handle(array));
    return nb::none();
  });
}

void dealloc(PyObject* self) {
  DraftObject& draft = as_draft(self);
  try {
    discard_draft(draft);
  } catch (const std::exception&) {
    // Out of memory. The slot stays taken.
  }
  for (PyObject* member : {draft.only_array, draft.named_arrays, draft.lease, draft.layout,
                           draft.device, draft.meta, draft.timestamp_ns}) {
    Py_XDECREF(member);
  }
  free_instance(self);
}

PyObject* dlpack(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  const auto& draft = as_draft(self);
  return dlpack_of(self, draft.lease, draft.layout, draft.writer, args, given, keywords);
}

PyObject* dlpack_device(PyObject* self, PyObject*) {
  return dlpack_device_of(self, as_draft(self).lease);
}

PyMethodDef methods[] = {
    {"publish", as_method(publish), METH_FASTCALL | METH_KEYWORDS,
     "publish($self, stream=None)\n--\n\n"
     "Hand the draft to the readers, and return its seq.\n\n"
     "Readers see it once the work queued on `stream`, and on the draft's other known streams, "
     "has\n"
     "finished. This call never waits for that."},
    {"discard", discard, METH_NOARGS,
     "discard($self)\n--\n\nGive the slot back unpublished. Does nothing after publish()."},
    {"__dlpack__", as_method(dlpack), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"__dlpack_device__", dlpack_device, METH_NOARGS, nullptr},
    {"__enter__", return_self, METH_NOARGS, nullptr},
    {"__exit__", as_method(exit), METH_FASTCALL, nullptr},
    {"_freeze_later", freeze_later, METH_O, nullptr},
    {}};

PyGetSetDef properties[] = {
    {"array", get_array, set_array,
     "The array to fill: NumPy on the host, a View on a GPU. Read-only once published.", nullptr},
    {"_writable", get_writable, nullptr, nullptr, nullptr},
    {}};

PyMemberDef members[] = {
    {"meta", T_OBJECT, offsetof(DraftObject, meta), 0, "Data to send with the frame, or None."},
    {"timestamp_ns", T_OBJECT, offsetof(DraftObject, timestamp_ns), 0,
     "The frame's timestamp. None stands for time.monotonic_ns() at publishing."},
    {"device", T_OBJECT, offsetof(DraftObject, device), READONLY, "\"cpu\" or \"cuda:N\"."},
    {"_lease", T_OBJECT, offsetof(DraftObject, lease), READONLY, nullptr},
    {"_layout", T_OBJECT, offsetof(DraftObject, layout), READONLY, nullptr},
    {"_writer", T_OBJECT, offsetof(DraftObject, writer), READONLY, nullptr},
    {"_copied", T_BOOL, offsetof(DraftObject, copied), 0, nullptr},
    {}};

}  // namespace

nb::object new_draft(WriterObject& writer, nb::handle layout, const Claimed& claimed) {
  const Slot slot = claimed.slot;
  // Taken first: allocating can run the collector, and so another thread's close().
  nb::object region = nb::borrow(static_cast<PyObject*>(slot.block->owner));
  DraftObject* draft;
  Lease* lease;
  nb::object object;
  try {
    object = allocate(reinterpret_cast<PyTypeObject*>(writer.draft_type), draft);
    draft->lease = new_lease(lease).release().ptr();
  } catch (const std::exception&) {
    writer.core->abandon_draft();
    writer.core->release(slot);
    throw;
  }
  lease->data = slot.data();
  lease->region = region.release().ptr();
  lease->slot = slot;
  lease->lender = Py_NewRef(writer.core_object);
  lease->give_back = release_when_idle;
  draft->writer = reinterpret_cast<WriterObject*>(Py_NewRef(&writer.ob_base));
  draft->layout = Py_NewRef(layout.ptr());
  draft->device = Py_NewRef(writer.device);
  draft->claimed = claimed;
  draft->on_host = !writer.context;
  return object;
}

void bind_draft(nb::module_& module) {
  PyType_Slot slots[] = {slot(Py_tp_dealloc, dealloc),
                         {Py_tp_methods, methods},
                         {Py_tp_getset, properties},
                         {Py_tp_members, members},
                         {}};
  add_type(module, "framelane._native.DraftBase", sizeof(DraftObject), slots);
}

}  // namespace framelane
