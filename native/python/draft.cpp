// A frame from Writer.loan to Draft.publish.
#include "cuda/driver.h"
#include "os/copy.h"
#include "profile/trace.h"
#include "python/referrers.h"
#include "python/writer.h"

namespace framelane {

Loan loan_slot(WriterObject& writer, const Layout& layout, PyObject* timeout) {
  const int64_t asked_ns = trace::stamp();
  Wait wait(python_caller(), as_timeout(timeout));
  const Slot slot = writer.core->loan(layout, wait);
  if (!slot) throw writer.core->timed_out(wait.timeout_ns);
  return {slot, asked_ns, asked_ns != 0 ? now_ns() : 0};
}

uint64_t publish_frame(WriterObject& writer, Outgoing& frame, const Annotations& annotations,
                       const Loan& loan, Writer::Filled filled, const GpuWork& work,
                       bool then_release) {
  frame.timestamp_ns = annotations.timestamp_ns;
  frame.is_monotonic = annotations.is_monotonic;
  frame.skipped = writer.skipped;
  const uint64_t seq = writer.core->publish(frame, loan.slot, filled, work, then_release);
  writer.published_ns = frame.published_ns();
  if (loan.asked_ns != 0) {
    trace::record(trace::kPublished, writer.label,
                  {int64_t(writer.core->epoch), int64_t(seq), loan.asked_ns, loan.drafted_ns,
                   writer.published_ns});
  }
  return seq;
}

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
  Loan loan;
  char on_host, copied, is_protected, is_monotonic;
};

DraftObject& as_draft(PyObject* self) { return *reinterpret_cast<DraftObject*>(self); }

using Filled = Writer::Filled;

// Whether `a` and `b` are equal and can never change, so that one layout serves both for good.
bool same_constant(PyObject* a, PyObject* b) {
  if (PyLong_CheckExact(a)) return PyLong_CheckExact(b) && PyObject_RichCompareBool(a, b, Py_EQ);
  if (!PyTuple_CheckExact(a) || !PyTuple_CheckExact(b)) return false;
  if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
    if (!same_constant(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i))) return false;
  }
  return true;
}

nb::object layout_to_loan(WriterObject& writer, PyObject* shape, PyObject* dtype) {
  if (dtype == writer.loan_dtype &&
      (shape == writer.loan_shape || same_constant(shape, writer.loan_shape))) {
    return nb::borrow(writer.loan_layout);
  }
  nb::object layout =
      checked_layout(writer.hook("_layout_for", nb::handle(shape), nb::handle(dtype)));
  if (same_constant(shape, shape)) {
    // Freeing the old ones may let another thread in, so all three change first.
    for (PyObject* old : {std::exchange(writer.loan_shape, Py_NewRef(shape)),
                          std::exchange(writer.loan_dtype, Py_NewRef(dtype)),
                          std::exchange(writer.loan_layout, Py_NewRef(layout.ptr()))}) {
      Py_XDECREF(old);
    }
  }
  return layout;
}

void release_when_idle(Lease& lease) {
  Writer& core = *nb::inst_ptr<Writer>(lease.lender);
  if (!lease.users) return core.release(lease.slot, lease.is_forked());
  core.release_after(lease.pending_work(), lease.slot, lease.is_forked());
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
  Py_ssize_t harmless = 1 + lease.idle_views, counted = 0;
  for_each_array(draft, [&](PyObject* array) {
    const Py_ssize_t others = Py_REFCNT(array) - 1;
    harmless += others == 0 || is_kept_by_variables(array, others, budget);
    counted += others;
  });
  if (kIsFreeThreaded) {  // The search may have blocked, and so let another thread take an array.
    for_each_array(draft, [&](PyObject* array) { counted -= Py_REFCNT(array) - 1; });
    if (counted != 0 || !draft.lease) return true;
  }
  return Py_REFCNT(draft.lease) != harmless || lease.is_forked();
}

// From here on a library that ignores the read-only flag edits a private copy.
void seal(DraftObject& draft) {
  Lease& lease = as_lease(draft.lease);
  if (std::exchange(lease.is_sealed, true) || !lease.region->editable) return;
  const uint8_t* const before = lease.data;
  make_edits_private(lease, as_layout(draft.layout).size, draft.writer->published_ns);
  for_each_array(draft, [&](PyObject* array) { shift_address(array, lease.data - before); });
}

// Queues the copy behind the draft's work, and ahead of whatever its views queue later.
GpuWork copy_on_gpu(Lease& lease, uint8_t* to, size_t size) {
  const GpuWork work = gpu_use(lease).work();
  const InContext current(lease.context);
  const auto usable = std::find_if(work.begin(), work.end(), [&](GpuStream stream) {
    return stream.context == lease.context && !stream.is_whole_context() &&
           !is_being_captured(stream.handle);
  });
  const GpuStream stream =
      usable == work.end() ? GpuStream{lease.context, kDefaultStream} : *usable;
  order_or_wait(work, {stream});
  check_gpu(driver().copy_within(to, lease.data, size, stream.handle));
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
uint64_t publish_copy(DraftObject& draft, WriterObject& writer, Outgoing& frame,
                      const Annotations& annotations) {
  const nb::object keep_lease = nb::borrow(draft.lease);
  Lease& lease = as_lease(keep_lease);
  const Layout& layout = as_layout(draft.layout);
  Wait wait(python_caller(), kForever);
  Loan loan = draft.loan;
  loan.slot = writer.core->loan_for_copy(layout, wait, lease.slot);
  GpuWork work;
  try {
    if (lease.context) work = copy_on_gpu(lease, loan.slot.data(), layout.size);
    if (!lease.context) copy_on_host(lease, loan.slot.data(), layout.size);
    require_open(draft);
    return publish_frame(writer, frame, annotations, loan, Filled::kFromDraft, work, true);
  } catch (const std::exception&) {
    writer.core->release_after(work, loan.slot);
    throw;
  }
}

uint64_t publish_in_place(DraftObject& draft, Outgoing& frame, const Annotations& annotations) {
  Lease& lease = as_lease(draft.lease);
  if (draft.is_protected) seal(draft);
  const Filled filled = draft.copied ? Filled::kByWrite : Filled::kInPlace;
  const uint64_t seq = publish_frame(*draft.writer, frame, annotations, draft.loan, filled,
                                     lease.users ? lease.users->use.work() : GpuWork{}, false);
  // The frame keeps the slot until that work is over, and no view is left to queue more.
  if (lease.users && (draft.is_protected || draft.copied)) lease.users->use.note_fence();
  return seq;
}

uint64_t publish_draft(DraftObject& draft) {
  require_open(draft);
  WriterObject& writer = *draft.writer;
  const nb::object keep_writer = nb::borrow(&writer.ob_base);
  Annotations annotations(writer, nb::borrow(or_none(draft.meta)).ptr(),
                          nb::borrow(or_none(draft.timestamp_ns)).ptr());
  annotations.is_monotonic |= draft.is_monotonic;
  Outgoing frame(*writer.core, as_layout(draft.layout), annotations.meta(), python_caller());
  const bool needs_copy = draft.writer && draft.is_protected && has_other_views(draft);
  require_open(draft);  // Python code may have run since.
  // Even a draft that nothing has touched stays hidden behind a kernel that faults.
  if (Lease& lease = as_lease(draft.lease); lease.context && !lease.users && !draft.copied) {
    gpu_use(lease).add_own({lease.context, kDefaultStream});
  }
  const uint64_t seq = needs_copy ? publish_copy(draft, writer, frame, annotations)
                                  : publish_in_place(draft, frame, annotations);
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
    if (!draft.lease || as_layout(draft.layout).is_named) return call_hook(self, "_only_array");
    if (!draft.on_host || !as_python_layout(draft.layout).is_one_numpy_array) {
      return only_view(draft.lease, draft.layout, draft.writer);
    }
    nb::object array =
        numpy_view(as_lease(draft.lease), as_python_layout(draft.layout), draft.writer);
    draft.only_array = Py_NewRef(array.ptr());
    return array;
  });
}

// `draft.array[...] += 1` needs no setter, but `draft.array += 1` stores the same array back.
int set_array(PyObject* self, PyObject* value, void*) {
  const BindingLock lock{};
  if (value && value == as_draft(self).only_array) return 0;
  PyErr_SetString(PyExc_AttributeError,
                  "a draft's array cannot be replaced. Fill it with draft.array[...] = data");
  return -1;
}

PyObject* get_writable(PyObject* self, void*) {
  const BindingLock lock{};
  return PyBool_FromLong(!!as_draft(self).writer);
}

PyObject* freeze_later(PyObject* self, PyObject* array) {
  return guarded([&]() -> nb::object {
    DraftObject& draft = as_draft(self);
    if (!as_dense_array(array)) raise(PyExc_TypeError, "expected a NumPy array");
    if (!draft.named_arrays) draft.named_arrays = nb::list().release().ptr();
    nb::borrow<nb::list>(draft.named_arrays).append(nb::handle(array));
    return nb::none();
  });
}

void dealloc(PyObject* self) {
  untrack(self);
  const BindingLock lock{};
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
  recycle_instance<DraftObject>(self, dealloc);
}

PyObject* dlpack(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  const BindingLock lock{};
  const auto& draft = as_draft(self);
  return dlpack_of(self, draft.lease, draft.layout, draft.writer, args, given, keywords);
}

PyObject* dlpack_device(PyObject* self, PyObject*) {
  const BindingLock lock{};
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

PyObject* loan_draft(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<5> signature{
        "loan", {"shape", "dtype", "timeout", "stream", "protect"}, 1, 2};
    const auto [shape, dtype, timeout, stream, protect] = signature.parse(args, given, keywords);
    WriterObject& writer = as_writer(self);
    DraftObject* draft;
    Lease* lease;
    nb::object object = allocate(reinterpret_cast<PyTypeObject*>(writer.draft_type), draft);
    nb::object lease_object = new_lease(lease);
    draft->layout = layout_to_loan(writer, shape, dtype).release().ptr();
    draft->device = Py_NewRef(writer.device);
    draft->on_host = !writer.context;
    // A draft type of its own copies every frame out.
    draft->is_protected =
        (protect == Py_None || nb::bool_(nb::handle(protect))) && !writer.drafts_only;
    draft->loan = loan_slot(writer, as_layout(draft->layout), timeout);
    draft->writer = reinterpret_cast<WriterObject*>(Py_NewRef(self));
    draft->lease = lease_object.release().ptr();
    lease->slot = draft->loan.slot;
    lease->data = lease->slot.data();
    lease->region = lease->slot.block->region.get();
    lease->context = writer.context;
    lease->lender = Py_NewRef(writer.core_object);
    lease->give_back = release_when_idle;
    if (stream != Py_None) call_hook(object, "_use_on", nb::handle(stream));
    return object;
  });
}

void bind_draft(Module& module) {
  PyType_Slot slots[] = {slot(Py_tp_dealloc, dealloc),
                         {Py_tp_methods, methods},
                         {Py_tp_getset, properties},
                         {Py_tp_members, members},
                         {}};
  add_type(module, "framelane._native.DraftBase", sizeof(DraftObject), slots);
}

}  // namespace framelane
