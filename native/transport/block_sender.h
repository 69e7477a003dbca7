// How a writer's blocks reach one reader over its socket. It needs the link lock.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <set>

#include "lane/pool.h"
#include "transport/channel.h"

namespace framelane {

using BlockList = std::vector<const Block*>;

inline bool send_block(const Channel& channel, const Block& block) {
  return channel.send(AddBlock{block.id, !block.region->gpu, block.region->size},
                      {block.file.get()});
}

// Keeps a reader's set of blocks equal to the pool's. It sends the difference between the two and
// not a history, so a paused reader builds no backlog.
//
// A descriptor in a socket keeps its memory alive, and counts toward a cap that the kernel sets for
// each user. So only so many may be unconfirmed.
class BlockSender {
 public:
  BlockSender(const Channel& channel, bool is_fifo) : channel_(channel), is_fifo_(is_fifo) {}
  BlockSender(const BlockSender&) = delete;
  ~BlockSender() { in_flight -= sent_ - confirmed_ + held_back_.size(); }

  void confirm(uint64_t total) {
    if (total <= confirmed_ || total > sent_) {
      throw Error(ErrorKind::kProtocol, "the peer confirmed blocks that it was never sent");
    }
    in_flight -= total - std::exchange(confirmed_, total);
  }

  // Whether the writer may go on. A FIFO reader is sent even what is over the budget, since a frame
  // that is being published cannot wait.
  bool update(const BlockList& blocks) {
    is_socket_full_ = !drop_all_but(blocks);
    const bool may_send = is_fifo_ || sent_ - confirmed_ < kLatestWindow;
    BlockList missing;
    for (const Block* block : blocks) {
      if (known_.count(block->id) == 0 && !(may_send && send(*block))) missing.push_back(block);
    }
    if (!is_fifo_) hold_back(missing);
    return missing.empty() && is_within_budget();
  }

  // Then no confirmation may come to prompt the next update().
  bool is_socket_full() const { return is_socket_full_; }

 private:
  static constexpr uint64_t kLatestWindow = 4, kAlwaysAllowed = 2;
  static inline uint64_t in_flight = 0;  // For all readers of this process.

  static bool has_budget() { return in_flight < max_descriptors_in_flight() / 4; }

  bool is_within_budget() const { return sent_ - confirmed_ < kAlwaysAllowed || has_budget(); }

  bool drop_all_but(const BlockList& blocks) {
    std::set<uint32_t> stale = known_;
    for (const Block* block : blocks) stale.erase(block->id);
    while (!stale.empty()) {
      DropBlocks drop{};
      while (!stale.empty() && drop.count < DropBlocks::kMaxCount) {
        drop.ids[drop.count++] = stale.extract(stale.begin()).value();
      }
      if (!channel_.send(drop)) return false;
      for (uint32_t i = 0; i < drop.count; ++i) known_.erase(drop.ids[i]);
    }
    return true;
  }

  bool send(const Block& block) {
    if (is_socket_full_ || (!is_fifo_ && !is_within_budget())) return false;
    if ((is_socket_full_ = !send_block(channel_, block))) return false;
    known_.insert(block.id);
    ++sent_;
    ++in_flight;
    return true;
  }

  // If we are killed, the newest frame may lie in one of these. We keep both ends of the socket,
  // and so can take back those that the pool has dropped. The new ones go in first.
  void hold_back(const BlockList& blocks) try {
    const auto is_same = [](const Block* block, uint32_t id) { return block->id == id; };
    if (std::equal(blocks.begin(), blocks.end(), held_back_.begin(), held_back_.end(), is_same))
      return;
    if (!blocks.empty() && !reserve_.first) {
      auto ends = Channel::create_pair();
      if (!channel_.send(HeldBackBlocks{}, {ends.second.get()})) return;
      reserve_ = std::move(ends);
    }
    const size_t old_count = std::exchange(held_back_, {}).size();
    in_flight -= old_count;
    for (const Block* block : blocks) {
      if (!has_budget() || !send_block(reserve_.first, *block)) break;
      held_back_.push_back(block->id);
      ++in_flight;
    }
    char ignored;
    for (size_t i = 0; i < old_count; ++i) recv(reserve_.second.get(), &ignored, 1, MSG_DONTWAIT);
    if (blocks.empty()) reserve_ = {};
  } catch (const Error&) {  // With no descriptors left, only that last frame is at stake.
  }

  const Channel& channel_;
  const bool is_fifo_;
  bool is_socket_full_ = false;
  std::set<uint32_t> known_;
  uint64_t sent_ = 0, confirmed_ = 0;
  std::pair<Channel, Descriptor> reserve_;
  std::vector<uint32_t> held_back_;
};

}  // namespace framelane
