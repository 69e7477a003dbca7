// A writer's memory: which slots of which blocks are free, and when blocks come and go.
// It makes no system call. The writer serializes all calls, and allocates what a plan asks for.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "os/memory.h"
#include "protocol/arrays.h"
#include "protocol/layout.h"

namespace framelane {

// How a block is divided.
struct BlockPlan {
  bool for_notes;
  uint64_t largest;  // What a slot can hold.
  uint32_t count;
  uint64_t charge;  // What each slot counts toward max_bytes.

  uint64_t stride() const { return round_up(std::max<uint64_t>(largest, 1), kSlotAlignment); }
  uint64_t size() const { return round_up(stride() * count, page_size()); }
};

struct BlockMemory {
  uint32_t id;
  std::shared_ptr<Region> region;
  Descriptor file;  // For the readers of a socket lane.
};

struct Block : BlockPlan, BlockMemory {
  Block(const BlockPlan& plan, BlockMemory memory, uint64_t seq);

  uint32_t busy() const { return count - static_cast<uint32_t>(free.size()); }
  uint32_t left() const;

  bool is_offered = false;  // Readers have been sent it.
  bool is_retired = false;  // No slot of it is handed out again.
  uint64_t last_used;
  std::vector<uint32_t> free;
  std::vector<uint8_t> users;
  // Slots whose frame went out as a copy, and that only the views of its draft keep.
  std::vector<bool> is_left;
};

// Its users are a draft with its views, and the published frame. Its block outlives them.
struct Slot {
  Block* block = nullptr;
  uint32_t index = 0;

  explicit operator bool() const { return block != nullptr; }
  uint64_t offset() const { return index * block->stride(); }
  uint8_t* data() const { return block->region->address + offset(); }
};

using Blocks = std::vector<std::unique_ptr<Block>>;

class Pool {
 public:
  // A `max_bytes` of 0 is no cap. Small frames share a block of `shared_block_size`.
  // With `separates_sizes`, each size of frame keeps slots of its own.
  Pool(uint64_t max_bytes, uint64_t shared_block_size, bool separates_sizes)
      : max_bytes(max_bytes),
        shared_block_size_(shared_block_size),
        separates_sizes_(separates_sizes) {}

  const Blocks& blocks() const { return blocks_; }
  uint64_t times_freed() const { return times_freed_; }

  // Empty when none is free. `seq` is that of the last frame, and serves as the pool's clock.
  Slot take(uint64_t size, bool for_notes, uint64_t seq);
  bool has_free_slot(uint64_t size, bool for_notes) const { return find(size, for_notes); }
  void retain(Slot slot) { ++slot.block->users[slot.index]; }

  void release(Slot slot) {
    if (!slot || --slot.block->users[slot.index] > 0) return;
    slot.block->is_left[slot.index] = false;
    slot.block->free.push_back(slot.index);
    ++times_freed_;
  }

  // The block to add for such a frame, after retiring those that it replaces. None while max_bytes
  // forbids one. The copy of a draft always gets one, since the draft's own slot stops counting.
  std::optional<BlockPlan> plan(const Layout& layout, bool for_copy, uint64_t seq);
  BlockPlan plan_for_notes(uint64_t size, uint64_t seq);
  Block& add(const BlockPlan& plan, BlockMemory memory, uint64_t seq);

  // Retires what has been idle for a while. To be called once a second.
  void tidy(uint64_t seq);
  void retire_idle();
  void retire_all();
  // Takes out the retired blocks that nobody uses.
  Blocks sweep();

  const uint64_t max_bytes;

 private:
  bool fits(const Block& block, uint64_t size, bool for_notes) const;
  Block* find(uint64_t size, bool for_notes) const;
  uint64_t with_slack(uint64_t size);
  uint32_t count_for(uint64_t largest, bool for_notes) const;
  int64_t room() const;
  void retire_replaced(uint64_t size, bool for_notes, uint64_t seq);
  template <class Condition>
  void retire_if(Condition condition);

  const uint64_t shared_block_size_;
  const bool separates_sizes_;
  Blocks blocks_;
  uint64_t times_freed_ = 0;
  std::optional<uint64_t> last_planned_size_;
  // The largest frames of this period of some hundred frames, and of the one before.
  uint64_t period_ = 0, peak_ = 0, last_peak_ = 0;
  std::array<uint64_t, 5> seq_at_tidy_{};
};

inline constexpr uint64_t kSharedHostBlockSize = 128 << 10;

}  // namespace framelane
