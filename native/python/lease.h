// Every view refers to a lease on its bytes. When the last one dies, the lease gives them back.
#pragma once

#include <vector>

#include "cuda/fence.h"
#include "lane/pool.h"
#include "lane/reader.h"
#include "python/support.h"

namespace framelane {

struct GpuUsers {
  GpuUse use;
  std::vector<std::pair<GpuStream, nb::object>> owners;  // They keep streams from being destroyed.
};

struct Lease {
  PyObject ob_base;
  uint8_t* data;
  Region* region;   // `hold` or `slot` keeps it.
  void* context;    // Null on the host.
  GpuUsers* users;  // Null until a GPU may have touched the bytes.
  Lease* whole;     // For a part of a Memory, the lease whose `users` count for all parts.
  // Where `data` lies in a finished host frame. At most one is set.
  EditableMapping* editable;
  void* private_copy;
  uint32_t forks_begun;  // When it was made.
  uint32_t idle_views;   // Its Views whose address no library has taken.
  bool is_frame;         // Its bytes are finished, and cannot change.
  bool is_sealed;        // It is a published draft's, and no write through it may reach readers.

  void (*give_back)(Lease&);
  PyObject* lender;  // The rest is for `give_back`.
  Slot slot;
  Hold hold;
  int64_t traced_seq;  // 0 unless a profile saw the frame being taken.

  // Whether a fork may have views of these bytes. GPU memory does not survive one.
  bool is_forked() const { return !context && forks_begun != framelane::forks_begun; }
  // What the GPU may still be doing with the bytes.
  GpuWork pending_work() const {
    return users && users->use.needs_fence() ? users->use.work() : GpuWork{};
  }
};

nb::object new_lease(Lease*& lease);
Lease& as_lease(nb::handle object);
// Memory that no lane owns. `keep` lives as long as the lease does.
nb::object lend_foreign(uintptr_t address, size_t size, int ordinal, nb::handle keep);

// Moves `data`, whose `size` bytes are finished, to where in-place edits stay private.
void make_edits_private(Lease& lease, size_t size, int64_t time_ns);

// Where `view` lies in pinned memory, or null. It pins the region on first use.
uint8_t* address_for_dma(Region& region, const Gpu& gpu, const uint8_t* view);

GpuUse& gpu_use(Lease& lease);
// Calls `action`, now or on another thread, once the GPU has finished with the bytes.
void when_gpu_is_done(Lease& lease, std::function<void(bool succeeded)> action);
// A DLPack consumer on `stream` follows the earlier ones, and is waited for in turn.
void add_consumer(Lease& lease, void* stream);
// Like order(), but where the GPU cannot be told to wait, this thread does.
void order_or_wait(const GpuWork& earlier, const GpuWork& later);

}  // namespace framelane
