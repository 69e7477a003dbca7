// The per-frame half of framelane.Reader.
#include "python/frame.h"
#include "python/inbox.h"
#include "python/wait.h"

namespace framelane {
namespace {

struct ReaderObject {
  PyObject ob_base;
  PyObject* inbox;
  PyObject* frame_type;
};

// So many lost races in a row mean a broken writer. Sleeping then keeps the timeout in force.
constexpr int kMaxRetries = 1000;

// A fault keeps its frame in this count for good, and is probably an in-place write to it.
std::atomic<uint32_t> gpu_frames_in_use{0};
std::atomic<bool> gpu_frame_faulted{false};

void unmark_when_idle(Lease& lease) {
  Attachment& attachment = *nb::inst_ptr<Attachment>(lease.lender);
  --*attachment.held;
  if (lease.traced_seq != 0) {
    trace::record(trace::kReleased, attachment.label.ptr(),
                  {int64_t(attachment.epoch), lease.traced_seq, now_ns(), 0, 0});
  }
  if (lease.is_forked()) attachment.core->leave_to_fork(lease.mark);
  if (!lease.users && !lease.context) return attachment.core->unmark(lease.mark);
  when_gpu_is_done(lease, [core = attachment.core, waiter = attachment.waiter, mark = lease.mark,
                           on_gpu = lease.context != nullptr](bool succeeded) {
    if (on_gpu && succeeded) --gpu_frames_in_use;
    if (on_gpu && !succeeded) gpu_frame_faulted = true;
    core->unmark(mark);
    waiter->nudge();
  });
}

// One attempt to turn the next record into a Frame. Whatever goes wrong, the cursor moves only
// once the frame is whole, so nothing is consumed.
class Taking {
 public:
  enum class Outcome { kTaken, kRetry, kStalled };

  Taking(ReaderObject& reader, nb::handle attachment)
      : reader_(reader), handle_(attachment), attachment_(*nb::inst_ptr<Attachment>(attachment)) {}

  Outcome run(PyObject* stream, nb::object& result) {
    try {
      return take(stream, result);
    } catch (const nb::python_error& error) {
      // What a reader sees after losing its seat may be anything, and is nobody's fault.
      if (error.matches(PyExc_Exception) && attachment_.core->is_revoked()) return Outcome::kRetry;
      throw;
    }
  }

 private:
  Outcome take(PyObject* stream, nb::object& result) {
    ReaderCore& core = *attachment_.core;
    ReaderSide& side = core.side();
    if (*attachment_.held >= side.max_held()) {
      hook("_make_room");  // It raises unless the collector has freed a frame.
      return Outcome::kRetry;
    }
    if (!attachment_.on_host && gpu_frame_faulted) raise(hook("_gpu_faulted"));
    const uint64_t cursor = side.cursor();

    // Allocation can run the collector and so other threads, which must not find a half-set mark.
    FrameObject* frame;
    result = allocate(reinterpret_cast<PyTypeObject*>(reader_.frame_type), frame);
    Lease* lease;
    frame->lease = new_lease(lease).release().ptr();
    if (attachment_.detached || side.cursor() != cursor) return Outcome::kRetry;

    lease->mark = side.free_mark();
    if (lease->mark == ReaderSide::kNoMark) return Outcome::kStalled;
    if (!side.mark_next(lease->mark, attachment_.layout_id, record_)) {
      core.unmarked();
      return Outcome::kRetry;
    }
    ++*attachment_.held;
    lease->lender = Py_NewRef(handle_.ptr());
    lease->give_back = unmark_when_idle;

    if (!read_notes(*frame) || !locate_arrays(*frame, *lease)) return Outcome::kStalled;
    frame->device = Py_NewRef(attachment_.device.ptr());
    frame->on_host = attachment_.on_host;
    const uint64_t skipped = side.received() == 0 ? 0 : record_.skipped - attachment_.skipped;
    frame->seq = record_.seq + record_.skipped;
    frame->epoch = attachment_.epoch;
    frame->dropped = record_.seq - cursor - 1 + skipped;
    frame->timestamp_ns = record_.timestamp_ns;
    frame->published_ns = record_.published_ns;
    frame->is_monotonic = record_.flags & kMonotonicTimestamp;
    if (attachment_.moves_frames) result = hook("_move", result, handle_);
    if (stream != Py_None) call_hook(result, "_use_on", nb::handle(stream));

    // Python code may have run above, and with it another thread's read() or close().
    if (attachment_.detached || side.cursor() != cursor) return Outcome::kRetry;
    if (core.is_revoked()) return Outcome::kRetry;
    frame = reinterpret_cast<FrameObject*>(result.ptr());  // Its times are on our clock.
    core.note_latency(frame->published_ns);
    core.advance(record_.seq);
    attachment_.skipped = record_.skipped;
    attachment_.skipped_since += skipped;
    if (trace::is_on && !attachment_.moves_frames) lease->traced_seq = int64_t(frame->seq);
    return Outcome::kTaken;
  }

  template <class... Arguments>
  nb::object hook(const char* name, const Arguments&... arguments) const {
    return call_hook(&reader_.ob_base, name, arguments...);
  }

  [[noreturn]] void reject(const char* reason) const { raise(hook("_reject", reason)); }

  // Null when the block has not arrived yet. The result holds until Python code runs.
  const MappedBlock* find_block(uint32_t id) const {
    auto found = attachment_.blocks.find(id);
    if (found == attachment_.blocks.end()) {
      hook("_map_block", handle_, id);
      found = attachment_.blocks.find(id);
    }
    return found == attachment_.blocks.end() ? nullptr : &found->second;
  }

  uint8_t* within(const MappedBlock& block, uint64_t offset, uint64_t size, bool on_host) const {
    if ((block.context == nullptr) != on_host || offset > block.size ||
        size > block.size - offset) {
      reject("a frame lies outside its block");
    }
    return block.data + offset;
  }

  bool read_notes(FrameObject& frame) {
    const bool known = attachment_.layout_id != 0 && record_.layout_id == attachment_.layout_id;
    if (known) frame.layout = Py_NewRef(attachment_.layout.ptr());
    if (known && record_.meta_size == 0) return true;

    if (record_.layout_size > kMaxNoteSize || record_.meta_size > kMaxNoteSize) {
      reject("a frame's notes are over the limit");
    }
    const uint64_t size = uint64_t{record_.layout_size} + record_.meta_size;
    const uint8_t* notes = record_.notes;
    if (record_.notes_block != 0) {
      const MappedBlock* block = find_block(record_.notes_block);
      if (!block) return false;
      notes = within(*block, record_.notes_offset, size, true);
    } else if (size > kInlineNotes) {
      reject("a frame's notes overflow its record");
    }
    const auto copy_of = [&](uint64_t offset, uint64_t count) {
      return owned(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(notes) + offset, count));
    };
    if (record_.meta_size != 0) {
      frame.encoded_meta = copy_of(record_.layout_size, record_.meta_size).release().ptr();
    }
    if (known) return true;
    const nb::object encoded = copy_of(0, record_.layout_size);
    const nb::object layout = hook("_decode_layout", encoded);
    nb::cast<Layout&>(layout);
    frame.layout = Py_NewRef(layout.ptr());
    attachment_.layout = layout;
    attachment_.layout_id = record_.layout_id;
    return true;
  }

  bool locate_arrays(const FrameObject& frame, Lease& lease) const {
    if (record_.block == 0) reject("a frame lies in no block");
    if (record_.offset % kSlotAlignment != 0) reject("a frame is misaligned");
    const MappedBlock* block = find_block(record_.block);
    if (!block) return false;
    const uint64_t size = as_layout(frame.layout).size;
    lease.data = within(*block, record_.offset, size, attachment_.on_host);
    lease.region = Py_NewRef(block->region.ptr());
    lease.is_frame = true;
    lease.context = block->context;
    if (lease.context) ++gpu_frames_in_use;
    if (block->editable) make_edits_private(lease, *block->editable, size, record_.published_ns);
    return true;
  }

  ReaderObject& reader_;
  nb::handle handle_;
  Attachment& attachment_;
  Record record_;
};

nb::object traced(Inbox& inbox, nb::object taken) {
  if (const int64_t asked_ns = std::exchange(inbox.asked_ns, 0)) {
    const auto& frame = *reinterpret_cast<FrameObject*>(taken.ptr());
    trace::record(
        trace::kTaken, inbox.label.ptr(),
        {int64_t(frame.epoch), int64_t(frame.seq), asked_ns, frame.published_ns, now_ns()});
  }
  return taken;
}

nb::object next_frame(PyObject* self, PyObject* timeout, PyObject* stream) {
  auto& reader = *reinterpret_cast<ReaderObject*>(self);
  if (!reader.inbox) raise(PyExc_ValueError, "Reader.__init__ has not run");
  Inbox& inbox = *nb::inst_ptr<Inbox>(reader.inbox);
  Waiter& waiter = *inbox.waiter;
  Wait wait(waiter, timeout);
  for (int retries = 0;;) {
    inbox.note_asking();
    const uint64_t nudges = waiter.nudges();
    const nb::object keep_attachment = inbox.attachment;
    Attachment* attachment = inbox.current();
    ReaderSide* side = attachment ? &attachment->core->side() : nullptr;
    // The end is noted before the queue is checked, or a last frame could slip between the two.
    const bool ended = attachment ? attachment->has_ended() : inbox.stopped;
    const bool has_frame = side && attachment->core->has_frame();
    if (has_frame) {
      nb::object frame;
      const auto outcome = Taking(reader, keep_attachment).run(stream, frame);
      if (outcome == Taking::Outcome::kTaken) {
        wait.succeeded();
        return traced(inbox, std::move(frame));
      }
      if (outcome == Taking::Outcome::kRetry && ++retries < kMaxRetries) continue;
    } else if (ended) {
      call_hook(self, "_drained", keep_attachment);  // Raises, or awaits the next writer.
      continue;
    } else if (inbox.fetches) {
      nb::object frame = call_hook(self, "_fetch", nb::handle(stream));
      if (!frame.is_none()) return traced(inbox, std::move(frame));
    }
    const auto has_news = [&] {
      return waiter.nudges() != nudges ||
             (side && !has_frame && (side->has_frame() || side->state() != kOpen));
    };
    if (!wait.until(side ? side->nap() : nullptr, has_news)) {
      // Polling ends here on most calls, and a C++ throw would triple its cost.
      set_error(call_hook(self, "_timed_out", nb::handle(timeout)));
      return {};
    }
    retries = 0;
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
    } catch (const nb::python_error& error) {
      if (error.matches(nb::module_::import_("framelane.errors").attr("EndOfStream"))) return {};
      throw;
    }
  });
}

PyObject* bind(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  return guarded([&]() -> nb::object {
    static constexpr Signature<2> signature{"_bind", {"inbox", "frame_type"}, 2, 2};
    const auto [inbox, frame_type] = signature.parse(args, given, nullptr);
    auto& reader = *reinterpret_cast<ReaderObject*>(self);
    if (reader.inbox) raise(PyExc_ValueError, "a reader cannot be opened twice");
    nb::cast<Inbox&>(nb::handle(inbox));
    reader.inbox = Py_NewRef(inbox);
    reader.frame_type = Py_NewRef(frame_type);
    return nb::none();
  });
}

void dealloc(PyObject* self) {
  auto& reader = *reinterpret_cast<ReaderObject*>(self);
  Py_XDECREF(reader.inbox);
  Py_XDECREF(reader.frame_type);
  free_instance(self);
}

PyMethodDef methods[] = {
    {"read", as_method(read), METH_FASTCALL | METH_KEYWORDS,
     "read($self, timeout=None, *, stream=None)\n--\n\n"
     "Return the next frame, waiting at most `timeout` seconds.\n\n"
     "`stream` is the CUDA stream that will use the frame. Its slot then waits for no other.\n\n"
     "Raises:\n"
     "    Timeout: no frame came in time.\n"
     "    EndOfStream: the writer closed the lane and every frame has been read.\n"
     "    PeerDied: the writer died and every finished frame has been read.\n"
     "    LimitExceeded: this reader already holds `max_held` frames. No frame is consumed."},
    {"_bind", as_method(bind), METH_FASTCALL, nullptr},
    {}};

}  // namespace

void bind_reader(nb::module_& module) {
  bind_inbox(module);
  module.def("holds_gpu_frames", [] { return gpu_frames_in_use > 0; });
  PyType_Slot slots[] = {slot(Py_tp_dealloc, dealloc),
                         slot(Py_tp_iter, PyObject_SelfIter),
                         slot(Py_tp_iternext, iterate),
                         {Py_tp_methods, methods},
                         {}};
  add_type(module, "framelane._native.ReaderBase", sizeof(ReaderObject), slots);
}

}  // namespace framelane
