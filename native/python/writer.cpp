#include "python/writer.h"

#include "os/copy.h"
#include "python/referrers.h"
#include "profile/trace.h"
#include "python/wait.h"

namespace framelane {

Annotations::Annotations(WriterObject& writer, PyObject* meta, PyObject* timestamp) {
  if (timestamp != Py_None) {
    int overflow;
    has_timestamp = true;
    is_monotonic = false;
    timestamp_ns = PyLong_AsLongLongAndOverflow(timestamp, &overflow);
    if (PyErr_Occurred()) raise(PyExc_TypeError, "timestamp_ns must be an integer, or None");
    if (overflow) raise(PyExc_ValueError, "timestamp_ns must fit in 64 bits");
  }
  if (meta != Py_None) encoded_meta = nb::bytes(writer.hook("_encode_meta", nb::handle(meta)));
}

Publishing::Publishing(WriterObject& writer, const Layout& layout, const Annotations& annotations)
    : writer_(writer), layout_(layout), annotations_(annotations) {
  if (writer.core->state() != kOpen) raise(writer.hook("_ended"));
  PyObject* meta = annotations.encoded_meta.ptr();
  record_.skipped = writer.skipped;
  record_.layout_id = layout.id;
  record_.layout_size = static_cast<uint32_t>(layout.encoded.size());
  record_.meta_size = meta ? static_cast<uint32_t>(PyBytes_GET_SIZE(meta)) : 0;
  const size_t size = record_.layout_size + record_.meta_size;
  uint8_t* notes = record_.notes;
  if (size > kInlineNotes) {
    while (!(notes_ = writer.core->claim_notes(size))) {
      if (writer.core->state() != kOpen) raise(writer.hook("_ended"));
      writer.hook("_grow_notes", size);
    }
    notes = notes_.data();
  } else if (size % 8 != 0) {
    std::memset(notes + size / 8 * 8, 0,
                8);  // Whole words are shared, and stack bytes must not be.
  }
  std::memcpy(notes, layout.encoded.data(), record_.layout_size);
  if (meta) std::memcpy(notes + record_.layout_size, PyBytes_AS_STRING(meta), record_.meta_size);
}

Publishing::~Publishing() {
  if (notes_) writer_.core->release(notes_);
}

uint64_t Publishing::publish(const Claimed& claimed, WriterCore::Filled filled,
                             const GpuWork& work) {
  WriterCore& core = *writer_.core;
  record_.published_ns = writer_.published_ns = now_ns();
  record_.timestamp_ns =
      annotations_.has_timestamp ? annotations_.timestamp_ns : record_.published_ns;
  record_.flags = annotations_.is_monotonic ? kMonotonicTimestamp : 0;
  const auto submit = [&](bool unfinished) {
    const uint64_t seq =
        core.publish(record_, claimed.slot, notes_, layout_.size, filled, unfinished);
    if (seq == 0) return seq;
    notes_ = {};
    if (claimed.asked_ns != 0) {
      trace::record(trace::kPublished, writer_.label,
                    {int64_t(core.epoch()), int64_t(seq + record_.skipped), claimed.asked_ns,
                     claimed.drafted_ns, record_.published_ns});
    }
    return seq;
  };
  const auto finish = [&](uint64_t seq) {
    if (seq == 0) raise(writer_.hook("_ended"));
    return seq + record_.skipped;
  };
  if (work.empty()) return finish(submit(false));
  GpuFence fence(work);
  const uint64_t seq = submit(fence.pending());
  if (fence.pending()) {  // Even if the lane has ended, since its memory is freed behind fences.
    std::move(fence).then(
        [core = core.shared_from_this(), seq](bool succeeded) { core->finish(seq, succeeded); });
  }
  return finish(seq);
}

namespace {

WriterObject& as_writer(PyObject* self) {
  auto& writer = *reinterpret_cast<WriterObject*>(self);
  if (!writer.core) raise(PyExc_ValueError, "Writer.__init__ has not run");
  return writer;
}

// Has the core count the time from the first begin() on as waiting.
class Waiting {
 public:
  explicit Waiting(WriterCore& core) : core_(core) {}
  Waiting(const Waiting&) = delete;
  ~Waiting() {
    if (begun_) core_.end_wait();
  }

  void begin() {
    if (!std::exchange(begun_, true)) core_.begin_wait();
  }

 private:
  WriterCore& core_;
  bool begun_ = false;
};

}  // namespace

Claimed claim(WriterObject& writer, nb::handle layout, PyObject* timeout, Slot original) {
  WriterCore& core = *writer.core;
  Waiter& waiter = core.waiter();
  const int64_t asked_ns = trace::stamp();
  Wait wait(waiter, timeout);
  Waiting waiting(core);
  for (bool in_time = true; in_time;) {
    const uint64_t nudges = waiter.nudges();
    const auto nudged = [&] { return waiter.nudges() != nudges; };
    Slot slot;
    const uint64_t size = as_layout(layout.ptr()).size;
    switch (original ? core.claim_for_copy(size, original, slot) : core.claim(size, slot)) {
      case WriterCore::Claim::kGranted:
        wait.succeeded();
        return {slot, asked_ns, asked_ns != 0 ? now_ns() : 0};
      case WriterCore::Claim::kMustWait:
        waiting.begin();
        in_time = wait.until(core.nap(), [&] { return nudged() || core.may_claim(); });
        break;
      case WriterCore::Claim::kNoSlot: {
        const uint64_t freed = core.times_freed();
        if (nb::cast<bool>(writer.hook("_grow", layout, bool(original)))) break;
        core.blame_greatest_holder();
        waiting.begin();
        in_time = wait.until(core.nap(), [&] { return nudged() || core.times_freed() != freed; });
        break;
      }
      case WriterCore::Claim::kTooManyDrafts:
        writer.hook("_make_room");  // It raises unless the collector has freed a draft.
        break;
      case WriterCore::Claim::kEnded:
        raise(writer.hook("_ended"));
    }
  }
  raise(writer.hook("_timed_out", nb::handle(timeout)));
}

namespace {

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

nb::object checked_layout(nb::object layout) {
  nb::cast<Layout&>(layout);
  return layout;
}

nb::object layout_to_loan(WriterObject& writer, PyObject* shape, PyObject* dtype) {
  if (dtype == writer.loan_dtype &&
      (shape == writer.loan_shape || same_constant(shape, writer.loan_shape))) {
    return nb::borrow(writer.loan_layout);
  }
  nb::object layout =
      checked_layout(writer.hook("_layout_for", nb::handle(shape), nb::handle(dtype)));
  if (same_constant(shape, shape)) {
    Py_XSETREF(writer.loan_shape, Py_NewRef(shape));
    Py_XSETREF(writer.loan_dtype, Py_NewRef(dtype));
    Py_XSETREF(writer.loan_layout, Py_NewRef(layout.ptr()));
  }
  return layout;
}

// Empty when the array's bytes cannot go out as they are.
nb::object layout_to_write(WriterObject& writer, PyObject* data, const DenseArray& array) {
  if (array.dtype == writer.write_dtype) {
    const auto& shape = as_layout(writer.write_layout).arrays[0].shape;
    if (std::equal(shape.begin(), shape.end(), array.shape, array.shape + array.ndim)) {
      return nb::borrow(writer.write_layout);
    }
  }
  nb::object dtype = nb::borrow(array.dtype);
  nb::object layout = writer.hook("_layout_like", nb::handle(data));
  if (layout.is_none()) return {};
  Py_XSETREF(writer.write_layout, checked_layout(layout).release().ptr());
  Py_XSETREF(writer.write_dtype, dtype.release().ptr());
  return layout;
}

// The common write: one dense NumPy array into a host lane, with no Draft made.
uint64_t write_dense(WriterObject& writer, const void* data, nb::handle layout_object,
                     const Annotations& annotations, PyObject* timeout) {
  const Layout& layout = as_layout(layout_object.ptr());
  const Claimed claimed = claim(writer, layout_object, timeout);
  const Slot slot = claimed.slot;
  uint64_t seq;
  try {
    if (layout.size < kLongCopy) {
      copy_frame(slot.data(), data, layout.size);
    } else {
      // Another thread may close the writer meanwhile.
      const nb::object keep_mapped = nb::borrow(static_cast<PyObject*>(slot.block->owner));
      without_gil([&] { copy_frame(slot.data(), data, layout.size); });
    }
    seq =
        Publishing(writer, layout, annotations).publish(claimed, WriterCore::Filled::kByWrite, {});
  } catch (const std::exception&) {
    writer.core->abandon_draft();
    writer.core->release(slot);
    throw;
  }
  writer.core->release(slot);
  return seq;
}

PyObject* write(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  return guarded([&]() -> nb::object {
    static constexpr Signature<5> signature{
        "write", {"data", "meta", "timestamp_ns", "timeout", "stream"}, 1, 1};
    const auto [data, meta, timestamp, timeout, stream] = signature.parse(args, given, keywords);
    WriterObject& writer = as_writer(self);
    const Annotations annotations(writer, meta, timestamp);
    const DenseArray array = as_dense_array(data);
    if (array.dtype && !writer.context && !writer.drafts_only && stream == Py_None) {
      if (const nb::object layout = layout_to_write(writer, data, array); layout.is_valid()) {
        return nb::int_(write_dense(writer, array.data, layout, annotations, timeout));
      }
    }
    return writer.hook("_write_any", nb::handle(data),
                       nb::handle(or_none(annotations.encoded_meta.ptr())), nb::handle(timestamp),
                       nb::handle(timeout), nb::handle(stream));
  });
}

PyObject* loan(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<5> signature{
        "loan", {"shape", "dtype", "timeout", "stream", "protect"}, 1, 2};
    const auto [shape, dtype, timeout, stream, protect] = signature.parse(args, given, keywords);
    WriterObject& writer = as_writer(self);
    const nb::object layout = layout_to_loan(writer, shape, dtype);
    const bool is_protected = protect == Py_None || nb::bool_(nb::handle(protect));
    nb::object draft = new_draft(writer, layout, claim(writer, layout, timeout), is_protected);
    if (stream != Py_None) call_hook(draft, "_use_on", nb::handle(stream));
    return draft;
  });
}

PyObject* bind(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  return guarded([&]() -> nb::object {
    static constexpr Signature<6> signature{
        "_bind", {"core", "draft_type", "device", "context", "label", "on_drop"}, 6, 6};
    const auto [core, draft_type, device, context, label, on_drop] =
        signature.parse(args, given, nullptr);
    auto& writer = *reinterpret_cast<WriterObject*>(self);
    if (writer.core) raise(PyExc_ValueError, "a writer cannot be opened twice");
    writer.context = reinterpret_cast<void*>(nb::cast<uintptr_t>(nb::handle(context)));
    writer.core = nb::cast<WriterCore*>(nb::handle(core));
    writer.core_object = Py_NewRef(core);
    writer.draft_type = Py_NewRef(draft_type);
    writer.device = Py_NewRef(device);
    writer.label = Py_NewRef(label);
    writer.on_drop = Py_NewRef(on_drop);
    return nb::none();
  });
}

// The collector holds a reference of its own, and a deallocator does not.
void finalize(PyObject* self) {
  reinterpret_cast<WriterObject*>(self)->is_in_cycle = Py_REFCNT(self) > 1;
}

// A cycle hides whether an error made it, and so is no clean end either. But it is how all objects
// go when the interpreter exits.
void end_dropped_lane(WriterObject& writer) {
  constexpr const char* kByError = "an error ended the code that held it, and nothing closed it";
  constexpr const char* kInCycle = "it was collected in a reference cycle, and nothing closed it";
  const bool by_error = is_dropped_with_traceback();
  if (!interpreter_is_running()) {
    if (by_error) writer.core->decide_ending(kFailed, kByError);
    return;
  }
  const char* failure = by_error ? kByError : writer.is_in_cycle ? kInCycle : nullptr;
  const nb::error_scope keep_current_error;
  try {
    call(writer.on_drop, failure ? nb::object(nb::str(failure)) : nb::none());
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(writer.on_drop);
  }
}

void dealloc(PyObject* self) {
  auto& writer = *reinterpret_cast<WriterObject*>(self);
  if (writer.core) end_dropped_lane(writer);
  for (PyObject* member : {writer.core_object, writer.draft_type, writer.device, writer.label,
                           writer.on_drop, writer.loan_shape, writer.loan_dtype, writer.loan_layout,
                           writer.write_dtype, writer.write_layout}) {
    Py_XDECREF(member);
  }
  free_instance(self);
}

PyMethodDef methods[] = {
    {"write", as_method(write), METH_FASTCALL | METH_KEYWORDS,
     "write($self, data, *, meta=None, timestamp_ns=None, timeout=None, stream=None)\n--\n\n"
     "Publish a copy of an array, or of a dict of named arrays, and return its seq.\n\n"
     "`data` may be on any device and have any strides. It may be reused at once: on a GPU, in\n"
     "the order of `stream`, which is by default the current stream of its library. A Frame\n"
     "keeps its meta and timestamp, unless others are given.\n\n"
     "Raises:\n"
     "    Timeout: a FIFO reader's queue, or the pool under `max_bytes`, stayed full.\n"
     "    LimitExceeded: the frame does not fit in the memory available."},
    {"loan", as_method(loan), METH_FASTCALL | METH_KEYWORDS,
     "loan($self, shape, dtype=None, *, timeout=None, stream=None, protect=True)\n--\n\n"
     "Return a Draft to fill in place. It starts with arbitrary content.\n\n"
     "`shape` may be a dict of `name: (shape, dtype)`. `stream` is the CUDA stream that will\n"
     "fill the draft. If a slice or tensor of the draft is alive at publishing, readers get a\n"
     "copy. `protect=False` spares that, by your promise not to write to the draft afterwards.\n"
     "Waits and raises as write() does."},
    {"_bind", as_method(bind), METH_FASTCALL, nullptr},
    {}};

PyMemberDef members[] = {
    {"device", T_OBJECT, offsetof(WriterObject, device), READONLY, "\"cpu\" or \"cuda:N\"."},
    {"_skipped", T_ULONGLONG, offsetof(WriterObject, skipped), 0, nullptr},
    {"_drafts_only", T_BOOL, offsetof(WriterObject, drafts_only), 0, nullptr},
    {}};

}  // namespace

void bind_writer(nb::module_& module) {
  bind_writer_core(module);
  PyType_Slot slots[] = {slot(Py_tp_dealloc, dealloc),
                         slot(Py_tp_finalize, finalize),
                         {Py_tp_methods, methods},
                         {Py_tp_members, members},
                         {}};
  add_type(module, "framelane._native.WriterBase", sizeof(WriterObject), slots);
}

}  // namespace framelane
