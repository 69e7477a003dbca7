// What a reader reads from. The link thread changes it under the GIL, as writers come and go.
#pragma once

#include <unordered_map>

#include "../core/reader_core.h"
#include "lease.h"
#include "trace.h"

namespace framelane {

struct MappedBlock {
  nb::object region;
  uint8_t* data;
  uint64_t size;
  void* context;              // Null on the host.
  EditableMapping* editable;  // Null where frames are copied anyway.
};

// A reader's tie to one writer.
struct Attachment {
  std::shared_ptr<ReaderCore> core;
  std::shared_ptr<Waiter> waiter;
  std::shared_ptr<uint32_t> held;  // Frames alive in Python, from this writer and earlier ones.
  nb::object label;
  uint64_t epoch;
  bool on_host;

  // Set by the first thread that reads, since finding a GPU is too slow for the link thread.
  nb::object device = nb::none();
  bool moves_frames = false;

  bool hung_up = false;
  bool detached = false;
  std::unordered_map<uint32_t, MappedBlock> blocks{};
  uint32_t layout_id = 0;
  nb::object layout{};
  uint64_t skipped = 0;        // As in the last record taken,
  uint64_t skipped_since = 0;  // and its rise since the first.

  bool has_ended() const { return hung_up || core->side().state() != kOpen || core->is_revoked(); }
};

struct Inbox {
  Inbox(int64_t spin_ns, nb::object label)
      : waiter(std::make_shared<Waiter>(spin_ns)), label(std::move(label)) {}

  Attachment* current() const {
    return attachment.is_none() ? nullptr : nb::inst_ptr<Attachment>(attachment);
  }

  bool has_frame() const { return current() && current()->core->side().has_frame(); }

  void note_asking() {
    if (!trace::is_on || asked_ns == 0) asked_ns = trace::stamp();
  }

  std::shared_ptr<Waiter> waiter;
  nb::object label;      // For traces,
  int64_t asked_ns = 0;  // as is the time since which a frame is wanted.
  std::shared_ptr<uint32_t> held = std::make_shared<uint32_t>(0);
  nb::object attachment = nb::none();
  bool stopped = false;  // No attachment will follow.
  bool fetches = false;  // Frames come from the reader's _fetch(), and not from an attachment.
};

void bind_inbox(nb::module_& module);

}  // namespace framelane
