// Waiting on many readers.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <unordered_map>

#include "lane/wait_set.h"
#include "python/reader.h"

namespace framelane {
namespace {

ReaderObject& reader_at(const nb::tuple& readers, size_t index) {
  return *reinterpret_cast<ReaderObject*>(PyTuple_GET_ITEM(readers.ptr(), index));
}

// Rotates `ready` so that it begins with the reader that has gone longest without being first.
// The readers keep the turns, so it does not matter which list they come in.
nb::object in_turn(const nb::tuple& readers, std::vector<size_t>& ready) {
  static uint64_t turns = 0;
  const auto first = std::min_element(ready.begin(), ready.end(), [&](size_t a, size_t b) {
    return reader_at(readers, a).turn < reader_at(readers, b).turn;
  });
  if (first != ready.end()) reader_at(readers, *first).turn = ++turns;
  std::rotate(ready.begin(), first, ready.end());
  nb::object result = owned(PyList_New(ready.size()));
  for (size_t i = 0; i < ready.size(); ++i) {
    PyList_SET_ITEM(result.ptr(), i, Py_NewRef(&reader_at(readers, ready[i]).ob_base));
  }
  return result;
}

// Returns whether any of them is polled.
bool prepare(const nb::tuple& readers) {
  bool has_polled = false;
  const PyTypeObject* checked_type = nullptr;
  for (size_t i = 0, count = readers.size(); i < count; ++i) {
    PyObject* const object = PyTuple_GET_ITEM(readers.ptr(), i);
    if (Py_TYPE(object) != checked_type || !reader_at(readers, i).last_look) {
      if (ReaderObject& reader = as_reader(object); !reader.last_look)
        reader.last_look = new LastLook;
      checked_type = Py_TYPE(object);
    }
    note_asking(reader_at(readers, i));
    has_polled |= reader_at(readers, i).is_polled;
  }
  return has_polled;
}

// The GIL guards the last looks.
std::vector<size_t> ready_now(const nb::tuple& readers) {
  const size_t count = readers.size();
  std::vector<size_t> ready;
  ready.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    ReaderObject& reader = reader_at(readers, i);
    if (reader.last_look->is_ready(*reader.core)) ready.push_back(i);
  }
  return ready;
}

nb::object wait_for_readers(const nb::tuple& readers, nb::handle timeout, nb::handle polled_ready) {
  if (prepare(readers) && polled_ready.is_none()) return nb::none();
  Wait wait(python_caller(), as_timeout(timeout.ptr()));
  std::vector<size_t> ready = ready_now(readers);
  if (ready.empty() && wait.timeout_ns != 0) {
    std::vector<Reader*> cores(readers.size());  // The tuple keeps them alive without the GIL.
    for (size_t i = 0; i < cores.size(); ++i) cores[i] = reader_at(readers, i).core;
    ready = sleep_until_any(cores, wait);
  }
  if (!polled_ready.is_none()) {
    for (const size_t index : nb::cast<std::vector<size_t>>(polled_ready)) {
      const auto place = std::lower_bound(ready.begin(), ready.end(), index);
      if (place == ready.end() || *place != index) ready.insert(place, index);
    }
  }
  return in_turn(readers, ready);
}

// A WaitSet that answers with an owner for each reader.
struct ReaderSet {
  WaitSet set;
  std::unordered_map<const Reader*, nb::object> owners;
};

void bind_reader_set(Module& module) {
  Class<ReaderSet>(module, "ReaderSet")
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
      .def("wake", [](ReaderSet& self) { self.set.wake(); })
      .def("interrupt", [](ReaderSet& self) { self.set.interrupt(); })
      .def("close", [](ReaderSet& self) {
        self.set.close();
        std::exchange(self.owners, {});
      });
}

}  // namespace

void bind_wait(Module& module) {
  module.def("wait_for_any", wait_for_readers, nb::arg(), nb::arg().none(), nb::arg().none());
  bind_reader_set(module);
}

}  // namespace framelane
