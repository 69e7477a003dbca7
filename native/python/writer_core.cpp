// WriterCore as the link thread and the pool see it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "wait.h"
#include "writer.h"

namespace framelane {
namespace {

using Failure = std::optional<std::string>;  // Its cause, or none for a clean end.

// `region` is borrowed: the pool keeps it until sweep_blocks() names it, or the lane is closed.
void add_block(WriterCore& core, uint32_t id, bool for_notes, nb::handle region, uintptr_t address,
               uint64_t smallest, uint64_t largest, uint64_t stride, uint32_t slot_count) {
  auto* const editable = nb::cast<EditableMapping*>(region.attr("editable"));
  core.add_block(
      {id, for_notes, address, smallest, largest, stride, slot_count, region.ptr(), editable});
}

// Waits until `is_done()` or the lane's end, looking again on each nudge. False on a timeout.
bool wait_until(WriterCore& core, const nb::callable& is_done, nb::handle timeout) {
  Waiter& waiter = core.waiter();
  Wait wait(waiter, timeout.ptr());
  for (;;) {
    const uint64_t nudges = waiter.nudges();
    if (core.state() != kOpen || nb::cast<bool>(call(is_done))) return true;
    if (!wait.until(core.nap(), [&] { return waiter.nudges() != nudges; })) return false;
  }
}

}  // namespace

void bind_writer_core(nb::module_& module) {
  nb::class_<ReaderReport>(module, "ReaderReport")
      .def_ro("id", &ReaderReport::id)
      .def_ro("faulty", &ReaderReport::faulty)
      .def_ro("received", &ReaderReport::received)
      .def_ro("dropped", &ReaderReport::dropped)
      .def_ro("unread", &ReaderReport::unread)
      .def_ro("held", &ReaderReport::held)
      .def_ro("latency_ns", &ReaderReport::latency_ns)
      .def_ro("stalled_ns", &ReaderReport::stalled_ns)
      .def_ro("behind_ns", &ReaderReport::behind_ns);
  nb::class_<BlockReport>(module, "BlockReport")
      .def_ro("id", &BlockReport::id)
      .def_ro("busy", &BlockReport::busy)
      .def_ro("left", &BlockReport::left)
      .def_ro("retired", &BlockReport::retired)
      .def_ro("frames_since_use", &BlockReport::frames_since_use);
  nb::class_<Totals>(module, "Totals")
      .def_ro("frames", &Totals::frames)
      .def_ro("bytes", &Totals::bytes)
      .def_ro("bytes_copied", &Totals::bytes_copied)
      .def_ro("drafts_copied", &Totals::drafts_copied)
      .def_ro("open_drafts", &Totals::open_drafts)
      .def_ro("unfinished", &Totals::unfinished)
      .def_ro("waited_ns", &Totals::waited_ns);

  nb::class_<WriterCore>(module, "WriterCore")
      .def_static("create", &WriterCore::create)
      .def_static("create_in_bar", &WriterCore::create_in_bar)
      .def_prop_ro("is_open", [](WriterCore& self) { return self.state() == kOpen; })
      .def_prop_ro("was_replaced", &WriterCore::was_replaced)
      .def("nudge", [](WriterCore& self) { self.waiter().nudge(); })
      .def("listen_to", [](WriterCore& self, int bell) { connect_bell(bell, self.waiter().fd()); })
      .def("arm",
           [](WriterCore& self) {
             self.begin_wait();
             return self.waiter().arm(self.nap());
           })
      .def("disarm",
           [](WriterCore& self, Waiter::Ticket ticket) {
             self.end_wait();
             Waiter::sleep(ticket, 0);
             self.waiter().disarm(self.nap(), ticket);
           })
      .def("wait_until", wait_until, nb::arg(), nb::arg().none())
      .def("add_block", add_block)
      .def("retire_block", &WriterCore::retire_block)
      .def("sweep_blocks", &WriterCore::sweep_blocks)
      .def("report_blocks", &WriterCore::report_blocks)
      .def("add_reader", &WriterCore::add_reader)
      .def("add_seated_reader", &WriterCore::add_seated_reader)
      .def("remove_reader", &WriterCore::remove_reader)
      .def("report_readers", &WriterCore::report_readers)
      .def("totals", &WriterCore::totals)
      .def(
          "close",
          [](WriterCore& self, const Failure& failure) {
            self.close(failure ? kFailed : kClosed, failure.value_or(""));
          },
          nb::arg().none())
      .def("close_until_exit", &WriterCore::close_until_exit)
      .def(
          "decide_ending",
          [](WriterCore& self, const Failure& failure) {
            self.decide_ending(failure ? kFailed : kClosed, failure.value_or(""));
          },
          nb::arg().none());
}

}  // namespace framelane
