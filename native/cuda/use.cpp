#include "cuda/use.h"

#include <algorithm>

#include "cuda/contexts.h"
#include "cuda/driver.h"

namespace framelane {
namespace {

// A Memory may live for ever and meet a new stream each time, so lists this long are shortened.
constexpr size_t kManyStreams = 16;

bool contains(const GpuWork& work, GpuStream stream) {
  return std::find(work.begin(), work.end(), stream) != work.end();
}

void add(GpuWork& work, GpuStream stream) {
  if (!contains(work, stream)) work.push_back(stream);
}

// For a context that is alive now. `home` stands in for one that cannot be tracked.
GpuStream whole_context(void* context, void* home) {
  void* const tracked = track_context(context);
  return {tracked ? tracked : home, nullptr};
}

}  // namespace

GpuStream stream_from_handle(void* context, void* handle) {
  // A per-thread default stream would mean another on another thread. The legacy one waits for all.
  if (reinterpret_cast<uintptr_t>(handle) <= 2) return {context, kDefaultStream};
  driver().context_of_stream(handle, &context);
  return {context, handle};
}

void GpuUse::add_named(GpuStream stream) {
  add(named_, stream);
  needs_fence_ = true;
}

void GpuUse::add_own(GpuStream stream) {
  if (own_.size() >= kManyStreams) {
    const auto is_idle = [](GpuStream own) {
      const InContext current(own.context);
      return !is_being_captured(own.handle) && driver().query_stream(own.handle) == kGpuSuccess;
    };
    own_.erase(std::remove_if(own_.begin(), own_.end(), is_idle), own_.end());
  }
  add(own_, stream);
  needs_fence_ = true;
}

void GpuUse::add_lent(GpuStream stream, void* home) {
  needs_fence_ = true;
  Lent lent = identify(stream);
  lent.whole = whole_context(stream.context, home);
  // No stream that is named later can equal this one, which is all that it has to say.
  if (lent_.size() >= kManyStreams) lent = {lent.whole, 0, lent.whole};
  if (!was_lent(lent)) lent_.push_back(lent);
}

void GpuUse::add_unknown(void* context) {
  void* current = nullptr;
  driver().current_context(&current);
  add(unknown_, {context, nullptr});
  if (current) add(unknown_, whole_context(current, context));
  needs_fence_ = true;
}

GpuWork GpuUse::work(const GpuStream* named) const {
  const bool is_narrowed = named || !named_.empty();
  GpuWork work = is_narrowed ? named_ : unknown_;
  for (const auto& [stream, id, whole] : lent_) {
    // The default stream is never destroyed. Another is known to be alive only if it was named.
    const bool is_valid =
        stream.handle == kDefaultStream || contains(named_, stream) || (named && *named == stream);
    add(work, is_narrowed && is_valid ? stream : whole);
  }
  for (const GpuStream& stream : own_) {
    if (!contains(work, {stream.context, nullptr})) add(work, stream);
  }
  const auto is_gone = [](GpuStream stream) {
    return stream.is_whole_context() && !is_alive(stream.context);
  };
  work.erase(std::remove_if(work.begin(), work.end(), is_gone), work.end());
  return work;
}

GpuWork GpuUse::work_before(GpuStream stream) const {
  // As with any tensor, a consumer on the same stream as all earlier ones is in order already.
  const bool follows_itself = lent_.size() == 1 && named_.empty() && was_lent(identify(stream));
  const bool is_first = lent_.empty() || follows_itself;
  return is_first && unknown_.empty() ? own_ : work();
}

bool GpuUse::keeps(GpuStream stream) const {
  return contains(named_, stream) || contains(own_, stream);
}

GpuUse::Lent GpuUse::identify(GpuStream stream) {
  Lent lent{stream, 0, {}};
  if (stream.handle != kDefaultStream && driver().id_of_stream &&
      !is_being_captured(stream.handle)) {
    driver().id_of_stream(stream.handle, &lent.id);
  }
  return lent;
}

bool GpuUse::was_lent(const Lent& lent) const {
  return std::any_of(lent_.begin(), lent_.end(), [&](const Lent& earlier) {
    return earlier.stream == lent.stream && earlier.id == lent.id;
  });
}

}  // namespace framelane
