// The per-frame half of framelane.Draft.
#include "os/copy.h"
#include "cuda/driver.h"
#include "python/referrers.h"
#include "python/writer.h"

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
  char on_host, copied, is_protected, is_monotonic;
};

DraftObject& as_draft(PyObject* self) { return *reinterpret_cast<DraftObject*>(self); }

using Filled = WriterCore::Filled;

void release_when_idle(Lease& lease) {
  WriterCore& core = *nb::inst_ptr<WriterCore>(lease.lender);
  if (!lease.users) return core.release(lease.slot, lease.is_forked());
  when_gpu_is_done(lease,
                   [core = core.shared_from_this(), slot = lease.slot,
                    is_forked = lease.is_forked()](bool) { core->release(slot, is_forked); });
}

template <class Visit>
void for_each_array(DraftObject& draft, Visit visit) {
  if (draft.only_array) visit(draft.only_array);
  for (Py_ssize_t i = 0; draft.named_arrays && i < PyList_GET_SIZE(draft.named_arrays); ++i) {
    visit(PyList_GET_ITEM(draft.named_arrays, i));
  }
}

void discard_draft(DraftObject& draft) {
  if (!draft.writer) return;
  for_each_array(draft, make_read_only);
  draft.writer->core->abandon_draft();
  const nb::object writer = nb::steal(&std::exchange(draft.writer, nullptr)->ob_base);
  Py_CLEAR(draft.only_array);
  Py_CLEAR(draft.named_arrays);
  Py_CLEAR(draft.lease);
}

// Whether anything has the draft's address but the arrays that we can make harmless.
bool has_other_views(DraftObject& draft) {
  const Lease& lease = as_lease(draft.lease);
  // The search must stay cheap beside the copy that it may spare.
  const size_t budget = 512 + as_layout(draft.layout).size / 1024;
  Py_ssize_t harmless = 1 + lease.idle_views;
  for_each_array(draft, [&](PyObject* array) {
    const Py_ssize_t others = Py_REFCNT(array) - 1;
    harmless += others == 0 || is_kept_by_variables(array, others, budget);
  });
  return Py_REFCNT(draft.lease) != harmless || lease.is_forked();
}

// From here on a library that ignores the read-only flag edits a private copy.
void seal(DraftObject& draft) {
  Lease& lease = as_lease(draft.lease);
  if (std::exchange(lease.is_sealed, true) || !lease.slot.block->editable) return;
  const uint8_t* const before = lease.data;
  make_edits_private(lease, *lease.slot.block->editable, as_layout(draft.layout).size,
                     draft.writer->published_ns);
  for_each_array(draft, [&](PyObject* array) { shift_address(array, lease.data - before); });
}

// Queues the copy behind the draft's work, and ahead of whatever its views queue later.
GpuWork copy_on_gpu(WriterObject& writer, Lease& lease, uint8_t* to, size_t size) {
  const GpuWork work = gpu_use(lease).work();
  const InContext current(lease.context);
  const auto usable = std::find_if(work.begin(), work.end(), [&](GpuStream stream) {
    return stream.context == lease.context && !stream.is_whole_context() &&
           !is_being_captured(stream.handle);
  });
  const GpuStream stream =
      usable == work.end() ? GpuStream{lease.context, kDefaultStream} : *usable;
  order_or_wait(work, {stream});
  if (const int status = driver().copy_within(to, lease.data, size, stream.handle)) {
    raise(writer.hook("_cuda_error", status));
  }
  order_or_wait({stream}, work);
  return {stream};
}

void copy_on_host(Lease& lease, uint8_t* to, size_t size) {
  const GpuWork work = lease.users ? lease.users->use.work() : GpuWork{};
  const auto copy = [&] {
    drain(work);
    copy_frame(to, lease.data, size);
  };
  size < kLongCopy&& work.empty() ? copy() : without_gil(copy);
}

void require_open(DraftObject& draft) {
  if (!draft.writer) raise(call_hook(&draft.ob_base, "_finished"));
}

// The draft keeps its slot, which its views may go on writing to.
uint64_t publish_copy(DraftObject& draft, WriterObject& writer, Publishing& publishing) {
  const nb::object keep_lease = nb::borrow(draft.lease);
  Lease& lease = as_lease(keep_lease);
  const size_t size = as_layout(draft.layout).size;
  Claimed claimed = draft.claimed;
  const Slot slot = claimed.slot = claim(writer, draft.layout, Py_None, lease.slot).slot;
  uint64_t seq;
  try {
    // Another thread may close the writer meanwhile.
    const nb::object keep_mapped = nb::borrow(static_cast<PyObject*>(slot.block->owner));
    const GpuWork work = lease.context ? copy_on_gpu(writer, lease, slot.data(), size)
                                       : (copy_on_host(lease, slot.data(), size), GpuWork{});
    require_open(draft);
    seq = publishing.publish(claimed, Filled::kFromDraft, work);
  } catch (const std::exception&) {
    writer.core->release(slot);
    throw;
  }
  writer.core->release(slot);
  return seq;
}

uint64_t publish_in_place(DraftObject& draft, Publishing& publishing) {
  Lease& lease = as_lease(draft.lease);
  if (draft.is_protected) seal(draft);
  const Filled filled = draft.copied ? Filled::kByWrite : Filled::kInPlace;
  if (!lease.users) return publishing.publish(draft.claimed, filled, {});
  const uint64_t seq = publishing.publish(draft.claimed, filled, lease.users->use.work());
  // The frame keeps the slot until that work is over, and no view is left to queue more.
  if (draft.is_protected || draft.copied) lease.users->use.note_fence();
  return seq;
}

uint64_t publish_draft(DraftObject& draft) {
  require_open(draft);
  WriterObject& writer = *draft.writer;
  const nb::object keep_writer = nb::borrow(&writer.ob_base);
  Annotations annotations(writer, nb::borrow(or_none(draft.meta)).ptr(),
                          nb::borrow(or_none(draft.timestamp_ns)).ptr());
  annotations.is_monotonic |= draft.is_monotonic;
  Publishing publishing(writer, as_layout(draft.layout), annotations);
  const bool needs_copy = draft.writer && draft.is_protected && has_other_views(draft);
  require_open(draft);  // Python code may have run since.
  // Even a draft that nothing has touched stays hidden behind a kernel that faults.
  if (Lease& lease = as_lease(draft.lease); lease.context && !lease.users && !draft.copied) {
    gpu_use(lease).add_own({lease.context, kDefaultStream});
  }
  const uint64_t seq =
      needs_copy ? publish_copy(draft, writer, publishing) : publish_in_place(draft, publishing);
  for_each_array(draft, make_read_only);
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
     "Readers see it once the work queued on the GPU has finished. Naming a `stream` narrows that\n"
     "to its work. This call never waits for either."},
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
    {"_is_monotonic", T_BOOL, offsetof(DraftObject, is_monotonic), 0, nullptr},
    {"_copied", T_BOOL, offsetof(DraftObject, copied), 0, nullptr},
    {}};

}  // namespace

nb::object new_draft(WriterObject& writer, nb::handle layout, const Claimed& claimed,
                     bool protect) {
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
  lease->context = writer.context;
  lease->slot = slot;
  lease->lender = Py_NewRef(writer.core_object);
  lease->give_back = release_when_idle;
  draft->writer = reinterpret_cast<WriterObject*>(Py_NewRef(&writer.ob_base));
  draft->layout = Py_NewRef(layout.ptr());
  draft->device = Py_NewRef(writer.device);
  draft->claimed = claimed;
  draft->on_host = !writer.context;
  draft->is_protected = protect && !writer.drafts_only;  // Those copy every frame out.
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
