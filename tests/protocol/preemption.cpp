// Stops one side of the real core before each of its shared accesses in turn, and lets the other
// side run meanwhile. It all happens on one thread, so no race is left to luck.
#include <functional>
#include <utility>

#include "lane.h"

namespace framelane::test {
namespace {

thread_local std::function<void()> intruder;
thread_local int accesses_left;

const Layout& small_layout() {
  static const auto layout = layout_of(4);
  return *layout;
}

// False when `victim` ended before its access number `point`.
bool preempt(int point, const std::function<void()>& victim, std::function<void()> other_side) {
  accesses_left = point;
  intruder = std::move(other_side);
  victim();
  return !std::exchange(intruder, nullptr);
}

Slot loan(Lane& lane) {
  const Slot slot = lane.try_loan(small_layout());
  require(bool(slot), "the writer is stuck");
  return slot;
}

void write_frames(Lane& lane, uint32_t count) {
  while (count-- > 0) lane.publish(loan(lane), small_layout());
}

// Enough to use every slot of a block again.
void cycle_the_pool(Lane& lane) { write_frames(lane, 300); }

// With no meta, since claiming a slot for notes would reclaim.
void write_without_reclaiming(Lane& lane) {
  Slot slot = loan(lane);
  // Publishing in the last slot of a block reclaims too.
  for (; slot.block->free.empty(); slot = loan(lane)) lane.writer->abandon_draft();
  lane.fill(slot, small_layout(), ++lane.frames);
  Outgoing frame(*lane.writer, small_layout(), {}, caller);
  frame.timestamp_ns = lane.frames;
  lane.writer->publish(frame, slot, Writer::Filled::kByWrite, {}, true);
}

bool reuse_the_slot(int point) {
  Lane lane(3 * small_layout().nbytes);
  CheckingReader reader(lane, 0);
  write_frames(lane, 1);
  const auto take = [&] { require(reader.take(), "the reader is stuck"); };
  const bool preempted = preempt(point, take, [&] { write_frames(lane, 4); });
  write_frames(lane, 4);
  reader.check_views();
  return preempted;
}

// With so many slots nothing is reclaimed, and the horizon gives no warning.
bool lap_the_ring(int point) {
  Lane lane;
  std::vector<Slot> slots(kRingSize + 512);
  for (Slot& slot : slots) slot = loan(lane), lane.writer->abandon_draft();
  for (const Slot slot : slots) lane.writer->release(slot);
  CheckingReader reader(lane, 0);
  write_frames(lane, 1);
  const auto take = [&] { require(reader.take(), "the reader is stuck"); };
  const bool preempted = preempt(point, take, [&] {
    while (lane.frames <= kRingSize || !meta_of(lane.frames).empty())
      write_without_reclaiming(lane);
  });
  reader.check_views();
  return preempted;
}

bool take_during_a_reclaim(int point) {
  Lane lane(3 * small_layout().nbytes);
  CheckingReader reader(lane, 8);
  write_frames(lane, 3);
  Slot slot;
  const bool preempted = preempt(
      point, [&] { slot = lane.try_loan(small_layout()); }, [&] { reader.take(); });
  if (slot) lane.publish(slot, small_layout());
  reader.check_views();
  return preempted;
}

bool write_while_a_reader_takes_and_leaves(int point) {
  Lane lane;
  CheckingReader reader(lane, 8);
  write_frames(lane, 1);
  const bool preempted = preempt(
      point, [&] { reader.take(); }, [&] { write_frames(lane, 3); });
  reader.leave();
  cycle_the_pool(lane);
  reader.check_views();
  return preempted;
}

}  // namespace
}  // namespace framelane::test

using namespace framelane::test;

void before_shared_access() {
  if (intruder && accesses_left-- == 0) std::exchange(intruder, nullptr)();
}

int main() {
  const framelane::LinkLock keep_the_link_thread_out;
  for (const auto scenario : {reuse_the_slot, take_during_a_reclaim,
                              write_while_a_reader_takes_and_leaves, lap_the_ring}) {
    int point = 0;
    while (scenario(point)) ++point;
    require(point > 3, "the protocol's accesses are not being intercepted");
  }
}
