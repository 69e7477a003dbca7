// Writer.write, and a Writer's making and dropping.
#include "python/writer.h"

#include <cstdlib>

#include "cuda/driver.h"
#include "os/copy.h"
#include "profile/trace.h"
#include "python/reader.h"
#include "python/referrers.h"

namespace framelane {

WriterObject& as_writer(PyObject* self) {
  auto& writer = *reinterpret_cast<WriterObject*>(self);
  if (!writer.core) raise(PyExc_ValueError, "Writer.__init__ has not run");
  return writer;
}

nb::object checked_layout(nb::object layout) {
  nb::cast<PythonLayout&>(layout);
  return layout;
}

Annotations::Annotations(WriterObject& writer, PyObject* meta, PyObject* timestamp) {
  if (timestamp != Py_None) {
    int overflow;
    is_monotonic = false;
    timestamp_ns = PyLong_AsLongLongAndOverflow(timestamp, &overflow);
    if (PyErr_Occurred()) raise(PyExc_TypeError, "timestamp_ns must be an integer, or None");
    if (overflow) raise(PyExc_ValueError, "timestamp_ns must fit in 64 bits");
  }
  if (meta != Py_None) encoded_meta = nb::bytes(writer.hook("_encode_meta", nb::handle(meta)));
}

namespace {

// The arrays of one write.
struct DenseFrame {
  const DenseArray* arrays;
  const std::string_view* names;
  size_t count;
  bool is_named, is_nested;
};

bool describes(const Layout& layout, const DenseFrame& frame) {
  if (layout.arrays.size() != frame.count || layout.is_named != frame.is_named ||
      layout.is_nested != frame.is_nested) {
    return false;
  }
  for (size_t i = 0; i < frame.count; ++i) {
    const Array& known = layout.arrays[i];
    const DenseArray& given = frame.arrays[i];
    if (!(known.type == given.type) || (frame.is_named && known.name != frame.names[i]) ||
        !std::equal(known.shape.begin(), known.shape.end(), given.shape,
                    given.shape + given.ndim)) {
      return false;
    }
  }
  return true;
}

// Empty when the arrays make no frame. Python then says which one is at fault.
[[gnu::cold]] nb::object new_layout(WriterObject& writer, const DenseFrame& frame) {
  std::vector<Array> arrays;
  for (size_t i = 0; i < frame.count; ++i) {
    const DenseArray& given = frame.arrays[i];
    arrays.push_back({std::string(frame.is_named ? frame.names[i] : ""),
                      given.type,
                      {given.shape, given.shape + given.ndim}});
  }
  try {
    nb::object layout = nb::cast(PythonLayout{
        Layout::create(std::move(arrays), frame.is_named, frame.is_nested), {}, false});
    Py_XSETREF(writer.write_layout, Py_NewRef(layout.ptr()));
    return layout;
  } catch (const Error&) {
    return {};
  }
}

// The common write: dense host arrays into a host lane, with no Draft made. Returns the seq, or 0
// when it has to be left to a Draft.
uint64_t write_dense(WriterObject& writer, const DenseFrame& dense, const Annotations& annotations,
                     PyObject* timeout) {
  if (writer.context || writer.drafts_only) return 0;
  const bool repeats = writer.write_layout && describes(as_layout(writer.write_layout), dense);
  const nb::object keep_layout =
      repeats ? nb::borrow(writer.write_layout) : new_layout(writer, dense);
  if (!keep_layout.is_valid()) return 0;
  const Layout& layout = as_layout(keep_layout.ptr());
  const Loan loan = loan_slot(writer, layout, timeout);
  try {
    const auto copy = [&] {
      for (size_t i = 0; i < dense.count; ++i) {
        const Array& array = layout.arrays[i];
        if (array.size > 0)
          copy_frame(loan.slot.data() + array.offset, dense.arrays[i].data, array.size);
      }
    };
    layout.size < kLongCopy ? copy() : without_gil(copy);
    Outgoing frame(*writer.core, layout, annotations.meta(), python_caller());
    return publish_frame(writer, frame, annotations, loan, Writer::Filled::kByWrite, {}, true);
  } catch (const std::exception&) {
    writer.core->abandon_draft();
    writer.core->release(loan.slot);
    throw;
  }
}

// A GPU frame of one array that no kernel can be changing, which leaves nothing to put in order
// before its copy. Returns the seq, or 0 when it has to be left to a Draft.
uint64_t write_gpu_frame(WriterObject& writer, const FrameParts& from, Annotations annotations,
                         PyObject* timeout) {
  Lease& source = as_lease(from.lease);
  const Layout& layout = as_layout(from.layout.ptr());
  const bool is_direct = GpuFence::can_watch() && !writer.drafts_only &&
                         !std::getenv("FRAMELANE_GPU_ROUTE") &&
                         (!writer.context || writer.context == source.context);
  if (!is_direct || layout.is_named || layout.nbytes == 0 || (source.users && !source.is_frame)) {
    return 0;
  }
  if (!annotations.encoded_meta.is_valid()) annotations.encoded_meta = from.encoded_meta;
  if (!annotations.timestamp_ns) {
    annotations.timestamp_ns = from.timestamp_ns;
    annotations.is_monotonic = from.is_monotonic;
  }
  const Loan loan = loan_slot(writer, layout, timeout);
  GpuWork work;
  const auto give_back = [&] {
    writer.core->abandon_draft();
    writer.core->release_after(work, loan.slot);
  };
  try {
    uint8_t* to = loan.slot.data();
    if (!writer.context) to = address_for_dma(*loan.slot.block->region, *source.region->gpu, to);
    if (!to) return give_back(), 0;
    work.push_back({source.context, kDefaultStream});
    gpu_use(source).add_own(work[0]);
    without_gil([&] {
      const InContext current(source.context);
      check_gpu(driver().copy(to, source.data, layout.nbytes, kDefaultStream));
    });
    Outgoing frame(*writer.core, layout, annotations.meta(), python_caller());
    return publish_frame(writer, frame, annotations, loan, Writer::Filled::kByWrite, work, true);
  } catch (const std::exception&) {
    give_back();
    throw;
  }
}

PyObject* write(PyObject* self, PyObject* const* args, Py_ssize_t given, PyObject* keywords) {
  return guarded([&]() -> nb::object {
    static constexpr Signature<5> signature{
        "write", {"data", "meta", "timestamp_ns", "timeout", "stream"}, 1, 1};
    const auto [data, meta, timestamp, timeout, stream] = signature.parse(args, given, keywords);
    WriterObject& writer = as_writer(self);
    const Annotations annotations(writer, meta, timestamp);
    if (const auto array = as_dense_array(data)) {
      const DenseFrame frame{&*array, nullptr, 1, false, false};
      if (const uint64_t seq = write_dense(writer, frame, annotations, timeout))
        return nb::int_(seq);
    } else if (const auto frame = stream == Py_None ? as_gpu_frame(data) : std::nullopt) {
      if (const uint64_t seq = write_gpu_frame(writer, *frame, annotations, timeout))
        return nb::int_(seq);
    }
    return writer.hook("_write_any", nb::handle(data),
                       nb::handle(or_none(annotations.encoded_meta.ptr())), nb::handle(timestamp),
                       nb::handle(timeout), nb::handle(stream));
  });
}

// write_dense() for lists of arrays and names that Python has taken out of a value.
PyObject* write_arrays(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  return guarded([&]() -> nb::object {
    static constexpr Signature<6> signature{
        "_write_dense", {"arrays", "names", "is_nested", "notes", "timestamp_ns", "timeout"}, 6, 6};
    const auto [objects, texts, is_nested, notes, timestamp, timeout] =
        signature.parse(args, given, nullptr);
    WriterObject& writer = as_writer(self);
    Annotations annotations(writer, Py_None, timestamp);
    if (notes != Py_None) annotations.encoded_meta = nb::cast<nb::bytes>(nb::handle(notes));
    std::vector<DenseArray> arrays;
    for (const nb::handle object : nb::cast<nb::list>(nb::handle(objects))) {
      auto array = as_dense_array(object.ptr());
      if (!array && !(array = as_dense_tensor(object.ptr()))) return nb::int_(0);
      arrays.push_back(*array);
    }
    std::vector<std::string_view> names;
    for (size_t i = 0; texts != Py_None && i < arrays.size(); ++i) {
      Py_ssize_t size;
      PyObject* const text = PyList_GetItem(texts, i);
      const char* const name = text ? PyUnicode_AsUTF8AndSize(text, &size) : nullptr;
      if (!name) return {};
      names.emplace_back(name, size);
    }
    const DenseFrame frame{arrays.data(), names.data(), arrays.size(), texts != Py_None,
                           is_nested == Py_True};
    return nb::int_(write_dense(writer, frame, annotations, timeout));
  });
}

PyObject* bind(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  return guarded([&]() -> nb::object {
    static constexpr Signature<4> signature{
        "_bind", {"core", "draft_type", "label", "on_drop"}, 4, 4};
    const auto [core, draft_type, label, on_drop] = signature.parse(args, given, nullptr);
    auto& writer = *reinterpret_cast<WriterObject*>(self);
    if (writer.core) raise(PyExc_ValueError, "a writer cannot be opened twice");
    writer.core = nb::cast<Writer*>(nb::handle(core));
    writer.core_object = Py_NewRef(core);
    writer.context = context_of(writer.core->options.gpu);
    writer.draft_type = Py_NewRef(draft_type);
    writer.label = Py_NewRef(label);
    writer.on_drop = Py_NewRef(on_drop);
    writer.device = Py_NewRef(device_object(writer.core->options.gpu));
    return nb::none();
  });
}

// The collector holds a reference of its own, and a deallocator does not.
void finalize(PyObject* self) {
  reinterpret_cast<WriterObject*>(self)->is_in_cycle = Py_REFCNT(self) > 1;
}

// Every object goes in a cycle when the interpreter exits, so then only an error counts.
void end_dropped_lane(WriterObject& writer) {
  constexpr const char* kByError = "an error ended the code that held it, and nothing closed it";
  const bool by_error = is_dropped_with_traceback();
  if (!interpreter_is_running()) {
    if (by_error && !writer.has_left_with) writer.core->decide_ending(kByError);
    return;
  }
  const nb::error_scope keep_current_error;
  try {
    call(writer.on_drop, nb::handle(writer.core_object),
         by_error ? nb::object(nb::str(kByError)) : nb::none(), writer.is_in_cycle);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(writer.on_drop);
  }
}

void dealloc(PyObject* self) {
  const BindingLock lock{};
  auto& writer = *reinterpret_cast<WriterObject*>(self);
  if (writer.core) end_dropped_lane(writer);
  for (PyObject* member :
       {writer.core_object, writer.draft_type, writer.device, writer.label, writer.on_drop,
        writer.loan_shape, writer.loan_dtype, writer.loan_layout, writer.write_layout}) {
    Py_XDECREF(member);
  }
  free_instance(self);
}

PyMethodDef methods[] = {
    {"write", as_method(write), METH_FASTCALL | METH_KEYWORDS,
     "write($self, data, *, meta=None, timestamp_ns=None, timeout=None, stream=None)\n--\n\n"
     "Publish a copy of an array, or of nested dicts, lists and tuples, and return its seq.\n\n"
     "Their leaves are arrays, numbers, text, bool and None. Readers get them as `frame.value`.\n"
     "Arrays may be on any device and have any strides. They may be reused at once: on a GPU, in\n"
     "the order of `stream`, which is by default the current stream of their library. A Frame\n"
     "keeps its meta and timestamp, unless others are given.\n\n"
     "Raises:\n"
     "    Timeout: a FIFO reader's queue, or the pool under `max_bytes`, stayed full.\n"
     "    LimitExceeded: the frame does not fit in the memory available."},
    {"loan", as_method(loan_draft), METH_FASTCALL | METH_KEYWORDS,
     "loan($self, shape, dtype=None, *, timeout=None, stream=None, protect=True)\n--\n\n"
     "Return a Draft to fill in place. It starts with arbitrary content.\n\n"
     "`shape` may be a dict of `name: (shape, dtype)`. `stream` is the CUDA stream that will\n"
     "fill the draft. If a slice or tensor of the draft is alive at publishing, readers get a\n"
     "copy. `protect=False` spares that, by your promise not to write to the draft afterwards.\n"
     "Waits and raises as write() does."},
    {"_write_dense", as_method(write_arrays), METH_FASTCALL, nullptr},
    {"_bind", as_method(bind), METH_FASTCALL, nullptr},
    {}};

PyMemberDef members[] = {
    {"device", T_OBJECT, offsetof(WriterObject, device), READONLY, "\"cpu\" or \"cuda:N\"."},
    {"_core", T_OBJECT_EX, offsetof(WriterObject, core_object), READONLY, nullptr},
    {"_skipped", T_ULONGLONG, offsetof(WriterObject, skipped), 0, nullptr},
    {"_has_left_with", T_BOOL, offsetof(WriterObject, has_left_with), 0, nullptr},
    {"_drafts_only", T_BOOL, offsetof(WriterObject, drafts_only), 0, nullptr},
    {}};

}  // namespace

void bind_writer(Module& module) {
  PyType_Slot slots[] = {slot(Py_tp_dealloc, dealloc), slot(Py_tp_finalize, finalize),
                         {Py_tp_methods, methods},     {Py_tp_members, members},
                         slot_that_shares_counts(),    {}};
  add_type(module, "framelane._native.WriterBase", sizeof(WriterObject), slots);
}

}  // namespace framelane
