#include "python/lease.h"

#include <nanobind/stl/shared_ptr.h>

#include <algorithm>
#include <cstdlib>

#include "cuda/driver.h"
#include "cuda/early_switch.h"
#include "os/copy.h"
#include "protocol/layout.h"

namespace framelane {
namespace {

PyTypeObject* lease_type;

void lease_dealloc(PyObject* self) {
  const BindingLock lock{};
  auto& lease = *reinterpret_cast<Lease*>(self);
  if (lease.editable) lease.editable->close_view();
  if (lease.private_copy) std::free(lease.private_copy);
  try {
    if (lease.give_back) lease.give_back(lease);
  } catch (const std::exception&) {
    // Nothing proves that the slot is unused, so it stays taken.
  }
  lease.hold.~Hold();
  delete lease.users;
  Py_XDECREF(reinterpret_cast<PyObject*>(lease.whole));
  Py_XDECREF(lease.lender);
  recycle_instance<Lease>(self, lease_dealloc);
}

GpuUsers& users_of(Lease& part) {
  Lease& lease = part.whole ? *part.whole : part;
  if (!lease.users) lease.users = new GpuUsers;
  return *lease.users;
}

void keep_owner(Lease& lease, GpuStream stream, nb::handle owner) {
  GpuUsers& users = users_of(lease);
  std::vector<std::pair<GpuStream, nb::object>> kept;
  for (const auto& entry : users.owners) {
    if (entry.first == stream) return;
    if (users.use.keeps(entry.first)) kept.push_back(entry);
  }
  if (!owner.is_none()) kept.emplace_back(stream, nb::borrow(owner));
  users.owners.swap(kept);  // Finalizers run only once the list is whole.
}

// The memory is unmapped only behind earlier fences.
void make_fence(Lease& lease) {
  if (lease.users) when_gpu_is_done(lease, [](bool) {});
}

// `keep` lives as long as the lease does.
nb::object lend(Region& region, uintptr_t address, nb::handle keep) {
  Lease* lease;
  nb::object object = new_lease(lease);
  lease->data = static_cast<uint8_t*>(as_pointer(address));
  lease->hold.region = region.shared_from_this();
  lease->region = &region;
  lease->context = context_of(region.gpu);
  lease->lender = Py_NewRef(keep.ptr());
  lease->give_back = make_fence;
  return object;
}

nb::object lend_part(nb::handle whole, uintptr_t address, nb::handle keep) {
  nb::object part = lend(*as_lease(whole).region, address, keep);
  as_lease(part).whole = &as_lease(whole.inc_ref());
  return part;
}

nb::object lend_private(size_t size) {
  const auto region = allocate_private(size);
  return lend(*region, reinterpret_cast<uintptr_t>(region->address), nb::none());
}

PyObject* get_region(PyObject* self, void*) {
  return guarded([&] { return nb::cast(as_lease(self).region->shared_from_this()); });
}

PyObject* get_gpu(PyObject* self, void*) {
  return guarded([&] { return gpu_object(as_lease(self).region->gpu); });
}

GpuStream stream_at(uintptr_t context, uintptr_t handle) {
  return stream_from_handle(as_pointer(context), as_pointer(handle));
}

void name_stream(nb::handle lease, uintptr_t context, uintptr_t handle, nb::handle owner) {
  const GpuStream stream = stream_at(context, handle);
  gpu_use(as_lease(lease)).add_named(stream);
  keep_owner(as_lease(lease), stream, owner);
}

void add_own_stream(nb::handle lease, uintptr_t context, uintptr_t handle, nb::handle owner) {
  const GpuStream stream = stream_at(context, handle);
  gpu_use(as_lease(lease)).add_own(stream);
  keep_owner(as_lease(lease), stream, owner);
}

// Returns whether any stream of the context may go on to change the bytes.
bool follow_users(nb::handle object, uintptr_t handle, bool is_named) {
  Lease& lease = as_lease(object);
  if (lease.is_frame) return false;
  const GpuStream stream = stream_from_handle(lease.context, as_pointer(handle));
  const GpuWork work = gpu_use(lease).work(is_named ? &stream : nullptr);
  order_or_wait(work, {stream});
  return !is_named && std::any_of(work.begin(), work.end(),
                                  [](GpuStream earlier) { return earlier.is_whole_context(); });
}

}  // namespace

nb::object new_lease(Lease*& lease) {
  nb::object object = allocate(lease_type, lease);
  new (&lease->hold) Hold;
  lease->forks_begun = forks_begun.load(std::memory_order_relaxed);
  return object;
}

Lease& as_lease(nb::handle object) {
  if (Py_TYPE(object.ptr()) != lease_type) raise(PyExc_TypeError, "expected a lease");
  return *reinterpret_cast<Lease*>(object.ptr());
}

void make_edits_private(Lease& lease, size_t size, int64_t time_ns) {
  EditableMapping& editable = *lease.region->editable;
  if (uint8_t* view = editable.open_view(lease.data, time_ns)) {
    lease.data = view;
    lease.editable = &editable;
    return;
  }
  lease.private_copy =
      std::aligned_alloc(kSlotAlignment, (size / kSlotAlignment + 1) * kSlotAlignment);
  if (!lease.private_copy) throw std::bad_alloc();
  std::memcpy(lease.private_copy, lease.data, size);
  lease.data = static_cast<uint8_t*>(lease.private_copy);
}

nb::object lend_foreign(uintptr_t address, size_t size, int ordinal, nb::handle keep) {
  const auto region =
      std::make_shared<Region>(static_cast<uint8_t*>(as_pointer(address)), size, gpu_at(ordinal));
  return lend(*region, address, keep);
}

GpuUse& gpu_use(Lease& lease) { return users_of(lease).use; }

void when_gpu_is_done(Lease& lease, std::function<void(bool succeeded)> action) {
  GpuFence fence(lease.pending_work());
  fence.pending() ? std::move(fence).then(std::move(action)) : action(true);
}

void add_consumer(Lease& lease, void* handle) {
  const GpuStream stream = stream_from_handle(lease.context, handle);
  const GpuWork earlier = lease.is_frame ? GpuWork{} : gpu_use(lease).work_before(stream);
  gpu_use(lease).add_lent(stream, lease.context);
  if (lease.is_frame && stream.handle == kDefaultStream) EarlySwitch::note_use();
  if (!earlier.empty()) order_or_wait(earlier, {stream});
}

void order_or_wait(const GpuWork& earlier, const GpuWork& later) {
  if (!order(earlier, later)) without_gil([&] { drain(earlier); });
}

void bind_lease(Module& module) {
  static PyMemberDef members[] = {
      {"address", T_ULONG, offsetof(Lease, data), READONLY, nullptr},
      {"is_sealed", T_BOOL, offsetof(Lease, is_sealed), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {{"region", get_region, nullptr, nullptr, nullptr},
                                     {"gpu", get_gpu, nullptr, nullptr, nullptr},
                                     {}};
  PyType_Slot slots[] = {
      slot(Py_tp_dealloc, lease_dealloc), {Py_tp_members, members}, {Py_tp_getset, properties}, {}};
  lease_type = add_type(module, "framelane._native.Lease", sizeof(Lease), slots);

  module.def("lend", lend, nb::arg(), nb::arg(), nb::arg().none());
  module.def("lend_foreign", lend_foreign);
  module.def("lend_private", lend_private);
  module.def("lend_part", lend_part);
  module.def("name_stream", name_stream, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("add_own_stream", add_own_stream, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("follow_users", follow_users);
  module.def("add_consumer", [](nb::handle lease, uintptr_t stream) {
    add_consumer(as_lease(lease), as_pointer(stream));
  });
  module.def("add_unknown_user", [](nb::handle lease, uintptr_t context) {
    gpu_use(as_lease(lease)).add_unknown(as_pointer(context));
  });
  // 0 stands for the whole context.
  module.def("order_streams", [](uintptr_t context, uintptr_t earlier, uintptr_t later) {
    const auto work = [&](uintptr_t handle) {
      return GpuWork{handle ? stream_at(context, handle) : GpuStream{as_pointer(context), nullptr}};
    };
    order_or_wait(work(earlier), work(later));
  });
}

}  // namespace framelane
