#include <linux/memfd.h>
#include <sys/syscall.h>

#include "os/copy.h"
#include "os/editable_mapping.h"
#include "python/writer_core.h"
#include "python/support.h"

namespace nb = nanobind;
using namespace framelane;

namespace {

void translate_system_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

// A Python built against an old libc, as conda's are, has no os.memfd_create.
int create_sealable_file(const char* name) {
  const long fd = syscall(SYS_memfd_create, name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
  return checked(static_cast<int>(fd), "memfd_create");
}

void copy(uintptr_t to, uintptr_t from, size_t size) {
  const auto run = [&] {
    copy_frame(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), size);
  };
  size < kLongCopy ? run() : without_gil(run);
}

// Touching every page of a large block takes a while.
void init_mapping(Mapping* self, int fd, size_t size, uint64_t offset, bool writable,
                  bool populate) {
  without_gil([&] { new (self) Mapping(fd, size, offset, writable, populate); });
}

}  // namespace

NB_MODULE(_native, module) {
  // Views may outlive the interpreter by design.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_system_error);

  module.attr("LAYOUT_VERSION") = kLayoutVersion;
  module.attr("CONTROL_SIZE") = sizeof(Control);
  module.attr("PAGE_SIZE") = sizeof(ReaderPage);
  module.attr("ALIGNMENT") = kSlotAlignment;
  module.attr("MAX_NOTE_SIZE") = kMaxNoteSize;
  module.attr("MAX_DEPTH") = kMaxDepth;
  module.attr("MAX_HELD") = kMaxHeld;
  module.attr("MAX_DRAFTS") = kMaxDrafts;
  module.attr("MAX_UNFINISHED") = WriterCore::kMaxUnfinished;

  nb::class_<Mapping>(module, "Mapping")
      .def("__init__", init_mapping)
      .def(nb::init<const Mapping*>())
      .def_prop_ro("address", [](const Mapping& self) {
        return reinterpret_cast<uintptr_t>(self.as<void>());
      });
  nb::class_<EditableMapping>(module, "EditableMapping")
      .def(
          "__init__",
          [](EditableMapping* self, int fd, size_t size, uint64_t offset, const Mapping& shared) {
            new (self) EditableMapping(fd, size, offset, shared.as<uint8_t>());
          },
          nb::keep_alive<1, 5>())
      .def("shared_address_of", [](const EditableMapping& self, uintptr_t address) {
        return reinterpret_cast<uintptr_t>(
            self.shared_address_of(reinterpret_cast<uint8_t*>(address)));
      });
  nb::class_<ReadOnlyNotice>(module, "ReadOnlyNotice")
      .def(
          "__init__",
          [](ReadOnlyNotice* self, const Mapping& mapping, size_t size) {
            new (self) ReadOnlyNotice(mapping.as<uint8_t>(), size);
          },
          nb::keep_alive<1, 2>());
  nb::class_<Waiter::Ticket>(module, "Ticket").def_ro("fd", &Waiter::Ticket::fd);
  module.def("create_sealable_file", create_sealable_file);
  module.def("copy", copy);

  bind_arrays(module);
  bind_bar(module);
  bind_dlpack(module);
  bind_frame(module);
  bind_draft(module);
  bind_gpu(module);
  bind_lease(module);
  bind_reader(module);
  bind_inbox_set(module);
  bind_pc_samples(module);
  bind_trace(module);
  bind_view(module);
  bind_writer(module);
}
