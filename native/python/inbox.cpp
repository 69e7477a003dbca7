#include "inbox.h"

namespace framelane {
namespace {

void init_attachment(Attachment* self, Inbox& inbox, int control_fd, int page_fd, int bell_fd,
                     bool fifo, uint32_t max_held, uint64_t start, bool on_host) {
  auto core = std::make_shared<ReaderCore>(control_fd, page_fd, bell_fd, fifo,
                                           std::min(max_held, kMaxHeld), start);
  const Control& control = core->control();
  if (control.magic != kMagic || control.version != kLayoutVersion) {
    throw nb::value_error("its shared memory has another layout");
  }
  new (self) Attachment{core, inbox.waiter, inbox.held, inbox.label, control.epoch, on_host};
}

void init_seated(Attachment* self, Inbox& inbox, int bar_fd, uint32_t seat, uint64_t token,
                 uint64_t epoch, bool fifo, uint32_t max_held, uint64_t start) {
  auto core =
      std::make_shared<ReaderCore>(bar_fd, seat, token, fifo, std::min(max_held, kMaxHeld), start);
  new (self) Attachment{core, inbox.waiter, inbox.held, inbox.label, epoch, true};
}

void add_block(Attachment& self, uint32_t id, nb::object region, uintptr_t address, uint64_t size) {
  const auto context = nb::cast<uintptr_t>(region.attr("context"));
  auto* const editable = nb::cast<EditableMapping*>(region.attr("editable"));
  if (self.detached) return;
  self.blocks.try_emplace(id, MappedBlock{region, reinterpret_cast<uint8_t*>(address), size,
                                          reinterpret_cast<void*>(context), editable});
}

void detach(Attachment& self) {
  self.detached = self.hung_up = true;
  self.core->detach();
  const auto blocks = std::move(self.blocks);  // Their finalizers may run any Python code.
  self.blocks.clear();
}

// The blocks that the next frame lies in, or None while read() could not take one.
nb::object next_blocks(Attachment& self) {
  ReaderSide& side = self.core->side();
  const bool awaits_gpu = side.free_mark() == ReaderSide::kNoMark && *self.held < side.max_held();
  if (!side.has_frame() || awaits_gpu) return nb::none();
  Record record;
  side.peek(record);
  return nb::make_tuple(record.block, record.notes_block);
}

uint64_t* nap_of(const Inbox& inbox) {
  return inbox.current() ? inbox.current()->core->side().nap() : nullptr;
}

}  // namespace

void bind_inbox(nb::module_& module) {
  nb::class_<Inbox>(module, "Inbox")
      .def(nb::init<int64_t, nb::object>(), nb::arg(), nb::arg().none())
      .def_prop_ro("held", [](Inbox& self) { return *self.held; })
      .def_prop_ro("has_frame", &Inbox::has_frame)
      .def_rw("fetches", &Inbox::fetches)
      .def("poll_with_back_off", [](Inbox& self) { self.waiter->poll_with_back_off(nullptr); })
      .def("fileno", [](Inbox& self) { return self.waiter->fd(); })
      .def("nudge", [](Inbox& self) { self.waiter->nudge(); })
      .def("arm",
           [](Inbox& self) {
             self.note_asking();
             return self.waiter->arm(nap_of(self));
           })
      .def("disarm",
           [](Inbox& self, Waiter::Ticket ticket) {
             Waiter::sleep(ticket, 0);
             self.waiter->disarm(nap_of(self), ticket);
           })
      .def(
          "switch_to",
          [](Inbox& self, nb::object attachment) {
            if (!attachment.is_none()) {
              self.waiter->spin.expect_gpu(!nb::cast<Attachment&>(attachment).on_host);
            }
            self.attachment = std::move(attachment);
            self.waiter->nudge();
          },
          nb::arg().none())
      .def("stop", [](Inbox& self) {
        self.attachment = nb::none();
        self.stopped = true;
        self.waiter->close();
      });

  nb::class_<Attachment>(module, "Attachment")
      .def("__init__", init_attachment)
      .def("__init__", init_seated, nb::arg(), nb::arg(), nb::kw_only(), nb::arg("seat"),
           nb::arg("token"), nb::arg("epoch"), nb::arg("fifo"), nb::arg("max_held"),
           nb::arg("start"))
      .def_prop_ro("is_revoked", [](Attachment& self) { return self.core->is_revoked(); })
      .def_rw("device", &Attachment::device)
      .def_rw("moves_frames", &Attachment::moves_frames)
      .def_rw("hung_up", &Attachment::hung_up)
      .def_prop_ro("has_ended", &Attachment::has_ended)
      .def_prop_ro("has_frame", [](Attachment& self) { return self.core->has_frame(); })
      .def_prop_ro("closed_cleanly",
                   [](Attachment& self) { return self.core->side().state() == kClosed; })
      .def_prop_ro("cause",
                   [](Attachment& self) {
                     const std::string cause = self.core->side().cause();
                     return nb::bytes(cause.data(), cause.size());
                   })
      .def_prop_ro("head", [](Attachment& self) { return self.core->side().head(); })
      .def_prop_ro("behind_ns", [](Attachment& self) { return self.core->behind_ns(); })
      .def_ro("skipped_since", &Attachment::skipped_since)
      .def_prop_ro("latency_ns", [](Attachment& self) { return self.core->side().latency_ns(); })
      .def_prop_ro("cursor", [](Attachment& self) { return self.core->side().cursor(); })
      .def_prop_ro("received", [](Attachment& self) { return self.core->side().received(); })
      .def("next_blocks", next_blocks)
      .def("add_block", add_block)
      .def("drop_block", [](Attachment& self, uint32_t id) { self.blocks.extract(id); })
      .def("detach", detach);
}

}  // namespace framelane
