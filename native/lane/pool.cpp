#include "lane/pool.h"

#include <algorithm>

namespace framelane {
namespace {

constexpr uint32_t kMaxSlotsPerBlock = 256;
constexpr uint64_t kCheapBlockSize = 1 << 20;
constexpr uint64_t kPeriodFrames = 256;
// An idle block is kept for so many frames, so that alternating shapes do not allocate each time.
constexpr uint64_t kRecentFrames = 8, kStaleFrames = 64;

// Each block costs a descriptor, which waits in the socket of a paused reader. So beyond this many,
// each new block adds a quarter to the pool, as far as that takes little time.
constexpr size_t kManyBlocks = 16;
constexpr uint64_t kLargestGrowth = 256 << 20;
// A frame that is kept keeps its whole block, so a pool for such frames puts that growth off.
constexpr size_t kManySmallBlocks = 320;

uint64_t power_of_two_above(uint64_t size) {
  return size == 0 ? 1 : uint64_t{2} << (63 - __builtin_clzll(size));
}

}  // namespace

Block::Block(const BlockPlan& plan, BlockMemory memory, uint64_t seq)
    : BlockPlan(plan),
      BlockMemory(std::move(memory)),
      last_used(seq),
      users(count),
      is_left(count) {
  for (uint32_t index = count; index-- > 0;) free.push_back(index);
}

uint32_t Block::left() const { return std::count(is_left.begin(), is_left.end(), true); }

// A frame may waste half of its slot. It may waste more while such large frames keep coming, so
// that a stream of many sizes settles on one set of slots.
bool Pool::fits(const Block& block, uint64_t size, bool for_notes) const {
  if (block.for_notes != for_notes || size > block.largest) return false;
  if (size >= block.largest / 2 || block.largest <= 4096) return true;
  return !for_notes && !separates_sizes_ && size > shared_block_size_ / 2 &&
         std::max(peak_, last_peak_) >= block.largest / 2;
}

// The smallest block, so that larger ones fall idle, and of those the likeliest to be cached.
Block* Pool::find(uint64_t size, bool for_notes) const {
  Block* best = nullptr;
  for (const auto& block : blocks_) {
    if (block->free.empty() || block->is_retired || !block->is_offered) continue;
    if (!fits(*block, size, for_notes)) continue;
    const bool is_better =
        !best || block->region->size < best->region->size ||
        (block->region->size == best->region->size && block->last_used > best->last_used);
    if (is_better) best = block.get();
  }
  return best;
}

Slot Pool::take(uint64_t size, bool for_notes, uint64_t seq) {
  Block* const block = find(size, for_notes);
  if (!block) return {};
  if (std::exchange(period_, seq / kPeriodFrames) != period_) last_peak_ = std::exchange(peak_, 0);
  if (!for_notes) peak_ = std::max(peak_, size);
  const Slot slot{block, block->free.back()};
  block->free.pop_back();
  block->last_used = seq;
  retain(slot);
  return slot;
}

std::optional<BlockPlan> Pool::plan(const Layout& layout, bool for_copy, uint64_t seq) {
  const uint64_t size = layout.size, nbytes = layout.nbytes;
  if (max_bytes != 0 && 2 * nbytes > max_bytes) {
    throw Error(ErrorKind::kLimitExceeded, "max_bytes is ", max_bytes,
                ", but a lane needs room for two frames, which is ", 2 * nbytes,
                " bytes. Raise max_bytes.");
  }
  retire_replaced(size, false, seq);
  if (max_bytes == 0) {
    const uint64_t largest = with_slack(size);
    return BlockPlan{false, largest, count_for(largest, false), 0};
  }
  const auto is_full = [&] { return room() < static_cast<int64_t>(nbytes); };
  if (is_full()) retire_if([&](const Block& b) { return !b.for_notes && !fits(b, size, false); });
  if (is_full()) retire_if([](const Block& block) { return block.left() > 0; });
  if (is_full() && !for_copy) return std::nullopt;
  const uint64_t free = std::max<int64_t>(room(), nbytes);
  // Alignment is free of charge, so that a cap of n equal frames gives n slots.
  const uint64_t largest =
      std::min(with_slack(size), size + std::min(free, max_bytes / 2) - nbytes);
  const uint64_t charge = nbytes + largest - std::min(largest, round_up(size, kSlotAlignment));
  const uint64_t count =
      std::clamp<uint64_t>(free / std::max<uint64_t>(charge, 1), 1, count_for(largest, false));
  return BlockPlan{false, largest, static_cast<uint32_t>(count), charge};
}

BlockPlan Pool::plan_for_notes(uint64_t size, uint64_t seq) {
  retire_replaced(size, true, seq);
  const uint64_t largest = power_of_two_above(size - 1);
  return {true, largest, count_for(largest, true), 0};
}

Block& Pool::add(const BlockPlan& plan, BlockMemory memory, uint64_t seq) {
  return *blocks_.emplace_back(std::make_unique<Block>(plan, std::move(memory), seq));
}

// A stream whose size varies gets slots of a few standard sizes, to reuse them.
uint64_t Pool::with_slack(uint64_t size) {
  const bool varies = std::exchange(last_planned_size_, size).value_or(size) != size;
  const uint64_t steps = separates_sizes_ ? 4 : blocks_.size() < kManyBlocks ? 8 : 2;
  const uint64_t step = power_of_two_above(size) / steps;
  return round_up(std::max<uint64_t>(size, 1), std::max(kSlotAlignment, varies ? step : 0));
}

uint32_t Pool::count_for(uint64_t largest, bool for_notes) const {
  const uint64_t stride = round_up(std::max<uint64_t>(largest, 1), kSlotAlignment);
  uint64_t count = (for_notes ? kSharedHostBlockSize : shared_block_size_) / stride;
  if (blocks_.size() >= kManyBlocks) {
    uint64_t busy_slots = 0, busy_bytes = 0;
    for (const auto& block : blocks_) {
      if (block->for_notes != for_notes) continue;
      busy_slots += block->busy();
      busy_bytes += block->busy() * block->stride();
    }
    // Of both, or a small frame among large ones would get a large block, and keep it in use.
    const bool stays_small = separates_sizes_ && blocks_.size() < kManySmallBlocks;
    const uint64_t bytes = std::min(busy_bytes / 4, stays_small ? kCheapBlockSize : kLargestGrowth);
    count = std::max(count, std::min(busy_slots / 4, bytes / stride));
  }
  return std::clamp<uint64_t>(count, 1, kMaxSlotsPerBlock);
}

// Slots left to views are free of charge, or a kept tensor could stop the next loan.
int64_t Pool::room() const {
  int64_t room = max_bytes;
  for (const auto& block : blocks_) {
    room -= block->charge * (block->is_retired ? block->busy() - block->left() : block->count);
  }
  return room;
}

// Small blocks cost little to keep, and a stream of many sizes would evict them in turn.
void Pool::retire_replaced(uint64_t size, bool for_notes, uint64_t seq) {
  if (separates_sizes_) return;  // A larger slot replaces no smaller one.
  retire_if([&](const Block& block) {
    const bool is_outgrown = block.for_notes == for_notes && block.largest < size &&
                             block.region->size > std::max(kCheapBlockSize, shared_block_size_);
    return block.busy() == 0 && (is_outgrown || seq - block.last_used > kStaleFrames);
  });
}

void Pool::tidy(uint64_t seq) {
  const uint64_t lately =
      std::max(seq - seq_at_tidy_.front(), separates_sizes_ ? kPeriodFrames : kRecentFrames);
  std::rotate(seq_at_tidy_.begin(), seq_at_tidy_.begin() + 1, seq_at_tidy_.end());
  seq_at_tidy_.back() = seq;
  retire_if([&](const Block& b) { return b.busy() == 0 && seq - b.last_used > lately; });
}

void Pool::retire_idle() {
  retire_if([](const Block& block) { return block.busy() == 0; });
}

void Pool::retire_all() {
  retire_if([](const Block&) { return true; });
}

template <class Condition>
void Pool::retire_if(Condition condition) {
  for (const auto& block : blocks_) block->is_retired |= condition(*block);
}

Blocks Pool::sweep() {
  const auto is_kept = [](const auto& block) { return !block->is_retired || block->busy() > 0; };
  const auto first_spent = std::stable_partition(blocks_.begin(), blocks_.end(), is_kept);
  Blocks spent(std::make_move_iterator(first_spent), std::make_move_iterator(blocks_.end()));
  blocks_.erase(first_spent, blocks_.end());
  return spent;
}

}  // namespace framelane
