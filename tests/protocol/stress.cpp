// One writer against steady readers, readers that come and go, and one that scribbles on its page.
// Usage: stress capped|growing|drafts
// Link with --allow-multiple-definition, ahead of the core.
#include <poll.h>
#include <sys/socket.h>

#include <random>
#include <string_view>
#include <thread>

#include "cuda/fence.h"
#include "lane.h"

using namespace framelane;
using namespace framelane::test;

namespace {

constexpr uint64_t kLeastFrames = 2 * kRingSize + 100;
constexpr int kVisits = 100;
constexpr size_t kSmallWords = 40;
// Large enough for helper threads and streaming stores, and no multiple of a cache line.
constexpr size_t kLargeWords = (4 << 20) / 8 + 3;
constexpr uint32_t kCappedSlots = 4;
constexpr int64_t kPatienceNs = 20 * kSecond;

std::function<void(bool)> finish_gpu_work;

// As an event loop sleeps. A blocking call sleeps in slices, which would hide a lost wake-up.
void sleep_until_rung(Waiter::Ticket ticket) {
  const int64_t start = now_ns();
  Waiter::sleep(ticket, kPatienceNs);
  require(now_ns() - start < kPatienceNs, "lost wake-up");
}

void write_frame(Lane& lane, const Layout& layout) {
  Slot slot = lane.try_loan(layout);
  while (!slot) {
    const Waiter::Ticket ticket = lane.writer->arm();
    if (!(slot = lane.try_loan(layout))) sleep_until_rung(ticket);
    lane.writer->disarm(ticket);
  }
  if (lane.frames % 7 != 0) return lane.publish(slot, layout);
  lane.publish(slot, layout, {GpuStream{}});
  lane.fill(slot, layout, lane.frames);
  std::exchange(finish_gpu_work, nullptr)(true);
}

// Stops early when the lane ends.
void read_frames(CheckingReader& reader, uint64_t count, bool capped, std::mt19937_64& random) try {
  for (uint64_t taken = 0; taken < count;) {
    for (const size_t keep = random() % CheckingReader::kMaxViews; reader.held() > keep;) {
      reader.release_oldest();
    }
    if (reader.take()) {
      ++taken;
      continue;
    }
    // Or the readers together could hold the whole pool.
    while (capped && reader.held() > 0) reader.release_oldest();
    Reader::Watched watched = reader.core->arm();
    if (!reader.core->is_ready()) sleep_until_rung(watched.ticket);
    watched.disarm();
  }
} catch (const Error& error) {
  require(error.kind == ErrorKind::kEndOfStream, error.what());
}

void visit(Lane& lane, bool capped) {
  std::mt19937_64 random(1);
  std::unique_ptr<CheckingReader> previous;
  for (int i = 0; i < kVisits; ++i) {
    auto reader = std::make_unique<CheckingReader>(lane, random() % 3);
    read_frames(*reader, random() % 8, capped, random);
    reader->leave();
    if (previous) previous->check_views();
    previous = std::move(reader);
  }
}

void scribble(Lane& lane) {
  std::mt19937_64 random(2);
  Writer& writer = *lane.writer;
  for (int i = 0; i < kVisits; ++i) {
    const Descriptor file = shared_file(sizeof(ReaderPage));
    const Mapping page(file.get(), sizeof(ReaderPage), 0, true);
    const auto fill = [&](uint64_t base, uint64_t spread) {
      for (size_t at = 0; at < sizeof(ReaderPage) / 8; ++at) {
        store_relaxed(page.as<uint64_t>()[at], base + random() % spread);
      }
      std::this_thread::yield();
    };
    int sockets[2];
    checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets), "socketpair");
    const Descriptor ours(sockets[0]), theirs(sockets[1]);
    Join join{};
    join.mode = i % 2 ? Mode::kFifo : Mode::kLatest;
    join.depth = 1 + random() % kMaxDepth;
    join.max_held = 1 + random() % kMaxHeld;
    const uint32_t id = ++lane.reader_ids;
    uint64_t start;
    {
      const LinkLock link;
      start = writer.add_reader(
          {id, join, file.get(), 0, Bell::create(), ours.get(), nullptr, 0, true});
    }
    fill(start, 4);  // Plausible values get further than wild ones.
    fill(0, UINT64_MAX);
    const LinkLock link;
    char byte;
    require(writer.is_faulty(id) && read(ours.get(), &byte, 1) == 0, "garbage was believed");
    writer.remove_reader(id);
  }
}

// One thread waits for a slot, and the only one to be freed is freed by another thread's frame.
void publish_beside_a_sleeper() {
  const auto layout = layout_of(kSmallWords);
  Lane lane(2 * layout->nbytes);
  write_frame(lane, *layout);
  const Slot draft = lane.try_loan(*layout);
  const Waiter::Ticket ticket = lane.writer->arm();
  require(draft && !lane.try_loan(*layout), "the cap is not two slots");
  Waiter::sleep(ticket, 0);
  lane.publish(draft, *layout);
  pollfd descriptor{ticket.fd, POLLIN, 0};
  require(poll(&descriptor, 1, 0) == 1, "lost wake-up");
  lane.writer->disarm(ticket);
  write_frame(lane, *layout);
}

}  // namespace

// In place of a GPU: all work is pending until the test finishes it.
GpuFence::GpuFence(const GpuWork& work) : markers_(work.size()) {}
void GpuFence::then(std::function<void(bool)> action) && { finish_gpu_work = std::move(action); }

int main(int, char** arguments) {
  const std::string_view scenario = arguments[1];
  if (scenario == "drafts") return publish_beside_a_sleeper(), 0;
  const bool capped = scenario == "capped";
  const auto small = layout_of(kSmallWords), large = layout_of(kLargeWords);
  Lane lane(capped ? kCappedSlots * small->nbytes : 0);
  CheckingReader steady[] = {{lane, 1}, {lane, 5}, {lane, 0}, {lane, 0}};
  std::vector<std::thread> readers;
  for (CheckingReader& reader : steady) {
    readers.emplace_back([&, seed = readers.size()] {
      std::mt19937_64 random(seed);
      read_frames(reader, UINT64_MAX, capped, random);
    });
  }
  std::atomic<int> guests{2};
  std::thread visitor([&] { visit(lane, capped), --guests; });
  std::thread scribbler([&] { scribble(lane), --guests; });

  while (lane.frames < kLeastFrames || guests > 0) {
    const bool is_large = !capped && lane.frames < kLeastFrames && lane.frames % 1500 == 100;
    write_frame(lane, is_large ? *large : *small);
  }
  visitor.join();
  scribbler.join();
  lane.writer->close(std::nullopt);
  for (CheckingReader& reader : steady) reader.core->wake();  // As the hang-up does.
  for (std::thread& reader : readers) reader.join();

  for (CheckingReader& reader : steady) {
    reader.check_views();
    require(reader.last_seq == lane.frames, "a reader missed the last frame");
    const ReaderStatus status = reader.core->status();
    require(status.received + status.dropped == lane.frames, "miscounted frames");
    require(!status.join.is_fifo() || status.dropped == 0, "missed frame");
  }
}
