// Hands one slot from the writer to a reader and back, in fixed turns. The turns order nothing in
// ThreadSanitizer's eyes, so it reports a race exactly when the protocol's own ordering is missing.
#include <pthread.h>
#include <sched.h>

#include <cstdlib>

#include "protocol/slots.h"

using namespace framelane;

namespace {

enum Turn : uint64_t { kStart, kCommitted, kUnmarked };

struct Handover {
  bool fifo;
  uint64_t turn;
  uint64_t payload;
  Control control;
  ReaderPage page;

  void await(Turn wanted) const {
    while (load_relaxed(turn) != wanted) sched_yield();
  }
};

void require(bool holds) {
  if (!holds) std::abort();
}

void* read_one_frame(void* argument) {
  Handover& shared = *static_cast<Handover*>(argument);
  ReaderSide side(&shared.control, &shared.page, shared.fifo, 1, 0);
  shared.await(kCommitted);
  Record record;
  require(side.has_frame() && side.mark_next(0, 0, record));
  side.advance(record.seq);
  require(shared.payload == 1);
  side.unmark(0);
  store_relaxed(shared.turn, kUnmarked);
  return nullptr;
}

void hand_over(Handover& shared, bool fifo) {
  shared.fifo = fifo;
  WriterSide side(&shared.control, 1, false);
  ReaderWatch watch(&shared.page, fifo ? 2 : 0, 1, 0);
  pthread_t reader;
  require(pthread_create(&reader, nullptr, read_one_frame, &shared) == 0);

  Record record{};
  shared.payload = record.seq = 1;
  side.commit(record);
  store_relaxed(shared.turn, kCommitted);

  shared.await(kUnmarked);
  record.seq = 2;
  side.commit(record);
  require(side.raise_horizon() == 2 && watch.refresh(side.head()) && watch.cursor() == 1);
  watch.for_each_mark([](uint64_t) { require(false); });
  shared.payload = 3;
  pthread_join(reader, nullptr);
}

}  // namespace

int main() {
  static Handover to_fifo, to_latest;
  hand_over(to_fifo, true);
  hand_over(to_latest, false);
}
