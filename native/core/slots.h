// Which slots of which blocks are free. Python decides when blocks come and go.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

namespace framelane {

class EditableMapping;

struct BlockShape {
  uint32_t id;
  bool for_notes;
  uintptr_t address;
  uint64_t smallest;  // The slots take frames from this size...
  uint64_t largest;   // ...to this one.
  uint64_t stride;
  uint32_t slot_count;
  void* owner;                          // Whatever keeps the block mapped. Opaque here.
  EditableMapping* editable = nullptr;  // For the views of published drafts. Null on a GPU.
};

struct Block : BlockShape {
  explicit Block(const BlockShape& shape)
      : BlockShape(shape), users(slot_count), is_left(slot_count) {
    for (uint32_t index = slot_count; index-- > 0;) free.push_back(index);
  }

  uint32_t busy() const { return slot_count - static_cast<uint32_t>(free.size()); }
  uint32_t left() const { return std::count(is_left.begin(), is_left.end(), true); }

  bool retired = false;  // No slot of it is handed out again.
  uint64_t last_used = 0;
  std::vector<uint32_t> free;
  std::vector<uint8_t> users;
  // Slots whose frame went out as a copy, and that only the views of its draft keep.
  std::vector<bool> is_left;
};

// Its users are a draft with its views, and the published frame.
struct Slot {
  Block* block = nullptr;
  uint32_t index = 0;

  explicit operator bool() const { return block != nullptr; }
  uint64_t offset() const { return index * block->stride; }
  uint8_t* data() const { return reinterpret_cast<uint8_t*>(block->address + offset()); }
};

class Slots {
 public:
  const std::vector<std::unique_ptr<Block>>& blocks() const { return blocks_; }
  uint64_t times_freed() const { return times_freed_; }

  void add(const BlockShape& shape, uint64_t seq) {
    blocks_.push_back(std::make_unique<Block>(shape));
    blocks_.back()->last_used = seq;
  }

  // Prefers the block used last, whose pages are the likeliest to be cached.
  Slot take(uint64_t size, bool for_notes, uint64_t seq) {
    Block* best = nullptr;
    for (const auto& block : blocks_) {
      const bool fits = block->for_notes == for_notes && block->smallest <= size &&
                        size <= block->largest && !block->retired && !block->free.empty();
      if (fits && (!best || block->last_used > best->last_used)) best = block.get();
    }
    if (!best) return {};
    const Slot slot{best, best->free.back()};
    best->free.pop_back();
    best->last_used = seq;
    retain(slot);
    return slot;
  }

  void retain(Slot slot) { ++slot.block->users[slot.index]; }

  void release(Slot slot) {
    if (!slot || --slot.block->users[slot.index] > 0) return;
    slot.block->is_left[slot.index] = false;
    slot.block->free.push_back(slot.index);
    ++times_freed_;
  }

  // Forgets the retired blocks that nobody uses, and returns their ids.
  std::vector<uint32_t> sweep() {
    std::vector<uint32_t> gone;
    const auto is_spent = [&](const std::unique_ptr<Block>& block) {
      const bool spent = block->retired && block->busy() == 0;
      if (spent) gone.push_back(block->id);
      return spent;
    };
    blocks_.erase(std::remove_if(blocks_.begin(), blocks_.end(), is_spent), blocks_.end());
    return gone;
  }

 private:
  std::vector<std::unique_ptr<Block>> blocks_;
  uint64_t times_freed_ = 0;
};

}  // namespace framelane
