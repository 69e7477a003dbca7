// Waiting on many readers.
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "lane/wait_set.h"
#include "python/reader.h"

namespace framelane {
namespace {

std::vector<size_t> wait_for_readers(const nb::list& objects, nb::handle timeout) {
  Readers readers;
  readers.reserve(objects.size());
  for (const nb::handle object : objects) {
    note_asking(as_reader(object.ptr()));
    readers.push_back(as_reader(object.ptr()).core->shared_from_this());
  }
  Wait wait(python_caller(), as_timeout(timeout.ptr()));
  return wait_for_any(readers, wait);
}

// A WaitSet that answers with an owner for each reader.
struct ReaderSet {
  WaitSet set;
  std::unordered_map<const Reader*, nb::object> owners;
};

void bind_reader_set(nb::module_& module) {
  nb::class_<ReaderSet>(module, "ReaderSet")
      .def(nb::init<>())
      .def("add",
           [](ReaderSet& self, nb::handle reader, nb::object owner) {
             Reader& core = *as_reader(reader.ptr()).core;
             self.owners.emplace(&core, std::move(owner));
             self.set.add(core.shared_from_this());
           })
      .def("remove",
           [](ReaderSet& self, nb::handle reader) {
             const Reader& core = *as_reader(reader.ptr()).core;
             self.set.remove(core);
             self.owners.extract(&core);  // Finalizers run only once the map is whole.
           })
      .def(
          "wait",
          [](ReaderSet& self, nb::handle timeout) {
            Wait wait(python_caller(), as_timeout(timeout.ptr()));
            const Readers ready = self.set.wait(wait);
            nb::list owners;
            for (const auto& reader : ready) {
              const auto found = self.owners.find(reader.get());
              if (found != self.owners.end()) owners.append(found->second);
            }
            return owners;
          },
          nb::arg().none())
      .def("interrupt", [](ReaderSet& self) { self.set.interrupt(); })
      .def("close", [](ReaderSet& self) {
        self.set.close();
        std::exchange(self.owners, {});
      });
}

}  // namespace

void bind_wait(nb::module_& module) {
  module.def("wait_for_any", wait_for_readers, nb::arg(), nb::arg().none());
  bind_reader_set(module);
}

}  // namespace framelane
