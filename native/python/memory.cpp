// Descriptors and regions, for Memory and for copies between devices.
#include "cuda/memory.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "os/copy.h"
#include "os/headroom.h"
#include "protocol/atomics.h"
#include "python/lease.h"

namespace framelane {
namespace {

uint8_t* as_bytes(uintptr_t address) { return reinterpret_cast<uint8_t*>(address); }
uintptr_t as_number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

// Touching every page of a large block takes a while.
std::pair<Descriptor, std::shared_ptr<Region>> create_block(uint64_t size, int ordinal) {
  Descriptor file;
  std::shared_ptr<Region> region;
  without_gil([&] {
    if (const Gpu* gpu = gpu_at(ordinal)) {
      region = GpuRegion::create(*gpu, size, file);
    } else {
      file = create_memory_file(size, "memory");
      region = std::make_shared<HostRegion>(file.get(), size, 0, true, Edits::kNone, true);
    }
  });
  return {std::move(file), region};
}

// A private copy would stop following the block's writer, and nothing would show it. So an edit of
// a read-only block is fatal.
std::shared_ptr<Region> map_block(const Descriptor& file, uint64_t size, uint64_t offset,
                                  int ordinal, bool writable) {
  std::shared_ptr<Region> region;
  without_gil([&] {
    if (const Gpu* gpu = gpu_at(ordinal)) {
      region = GpuRegion::open(*gpu, file.get(), size, offset, writable);
    } else {
      region = std::make_shared<HostRegion>(file.get(), size, offset, writable,
                                            writable ? Edits::kNone : Edits::kFatalWithMessage);
    }
  });
  return region;
}

void copy(uintptr_t to, uintptr_t from, size_t size) {
  const auto run = [&] { copy_frame(as_bytes(to), as_bytes(from), size); };
  size < kLongCopy ? run() : without_gil(run);
}

// These are off the per-frame path, so each is fenced on both sides and needs no further thought.
uint64_t load_word(uintptr_t address) {
  full_fence();
  const uint64_t value = load_relaxed(*reinterpret_cast<uint64_t*>(address));
  full_fence();
  return value;
}

void store_word(uintptr_t address, uint64_t value) {
  full_fence();
  store_relaxed(*reinterpret_cast<uint64_t*>(address), value);
  full_fence();
}

}  // namespace

uint8_t* address_for_dma(Region& region, const Gpu& gpu, const uint8_t* view) {
  const auto* const host = dynamic_cast<HostRegion*>(&region);
  uint8_t* address = nullptr;
  const auto find = [&] { address = pinned_address(region, gpu, view); };
  host && !host->has_tried_pinning ? without_gil(find) : find();
  return address;
}

void bind_memory(Module& module) {
  Class<Descriptor>(module, "Descriptor")
      .def(nb::init<int>())
      .def_static("duplicate", &Descriptor::duplicate)
      .def("fileno", &Descriptor::get)
      .def("detach", &Descriptor::release)
      .def("close", &Descriptor::close)
      .def_prop_ro("is_writable",
                   [](const Descriptor& self) { return is_open_for_writing(self.get()); })
      .def("is_safe_to_map",
           [](const Descriptor& self, uint64_t size) { return is_safe_to_map(self.get(), size); });

  Class<Region>(module, "Region", nb::is_weak_referenceable())
      .def_prop_ro("address", [](const Region& self) { return as_number(self.address); })
      .def_ro("size", &Region::size)
      .def_prop_ro("gpu", [](const Region& self) { return gpu_object(self.gpu); })
      .def_prop_ro("is_only_here",
                   [](Region& self) { return self.weak_from_this().use_count() == 1; })
      .def("shared_address",
           [](const Region& self, uintptr_t view) {
             return as_number(self.shared_address(as_bytes(view)));
           })
      .def("pinned_address",
           [](Region& self, int ordinal, uintptr_t view) {
             return as_number(address_for_dma(self, *gpu_at(ordinal), as_bytes(view)));
           })
      .def_prop_ro("is_pinned",  // For tests.
                   [](Region& self) {
                     const auto* const host = dynamic_cast<HostRegion*>(&self);
                     return host && host->pinned_address;
                   })
      .def("share_with", [](Region& self, int ordinal) {
        auto* const shared = dynamic_cast<GpuRegion*>(&self);
        return shared && shared->share_with(*gpu_at(ordinal));
      });

  module.def("create_block", create_block);
  module.def("map_block", map_block);
  module.def("allocate_pinned", [](int ordinal, size_t size) {
    std::shared_ptr<Region> region;
    without_gil([&] { region = allocate_pinned(*gpu_at(ordinal), size); });
    return region;
  });
  module.def("require_headroom", require_headroom);
  module.def("headrooms", [] {
    std::vector<std::pair<int64_t, std::string>> found;
    for (const Headroom& one : headrooms(INT64_MAX)) found.emplace_back(one.bytes, one.place);
    return found;
  });
  module.def("system_error",
             [](int number) { return exception_for(system_error(number, "a call")); });
  module.def("copy", copy);
  module.def("copy_rows", [](uintptr_t to, const std::vector<uintptr_t>& rows, size_t size) {
    without_gil([&] { copy_rows(as_bytes(to), rows, size); });
  });
  module.def("load_word", load_word);
  module.def("store_word", store_word);
}

}  // namespace framelane
