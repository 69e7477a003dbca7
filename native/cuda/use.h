// Which GPU work may be touching a piece of memory.
#pragma once

#include <vector>

namespace framelane {

struct GpuStream {
  void* context;
  void* handle;  // Null stands for every stream of the context.

  bool is_whole_context() const { return handle == nullptr; }
  bool operator==(const GpuStream& other) const {
    return context == other.context && handle == other.handle;
  }
};

// All that is queued on these.
using GpuWork = std::vector<GpuStream>;

// Once the address has left our hands, any stream may use it, unless the user names streams.
// The caller serializes all calls, and keeps named streams and our own alive.
class GpuUse {
 public:
  // The user promises to use the memory on named streams only.
  void add_named(GpuStream stream);
  // We have queued work of our own, which promises nothing about the user's.
  void add_own(GpuStream stream);
  // DLPack lends a stream for one call. It may be destroyed later, so we never pass it on.
  // `home` is the memory's context.
  void add_lent(GpuStream stream, void* home);
  // The address went to a user who says nothing of streams.
  void add_unknown(void* context);

  // `named` counts as a named stream for this once.
  GpuWork work(const GpuStream* named = nullptr) const;
  // What a DLPack consumer has to wait for.
  GpuWork work_before(GpuStream lent) const;

  // Whether work() may still return this stream.
  bool keeps(GpuStream stream) const;

  // Whether anything was added since a fence took over the work().
  bool needs_fence() const { return needs_fence_; }
  void note_fence() { needs_fence_ = false; }

 private:
  struct Lent {
    GpuStream stream;
    unsigned long long id;  // Handles are reused, and ids are not. 0 if it is not known.
    GpuStream whole;        // What to wait for in its place.
  };

  static Lent identify(GpuStream stream);
  bool was_lent(const Lent& lent) const;

  GpuWork named_, own_;
  std::vector<Lent> lent_;
  GpuWork unknown_;
  bool needs_fence_ = false;
};

// `context` is the one in which a default stream is meant.
GpuStream stream_from_handle(void* context, void* handle);

}  // namespace framelane
