// What goes over a lane's socket. Frames never do.
//
// A packet is a MessageHeader and one of the structs below, in the machine's byte order. A later
// release may lengthen a struct, and what a receiver does not know of it is ignored.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "protocol/error.h"
#include "protocol/layout.h"

namespace framelane {

struct MessageHeader {
  // These two never move, so that any two releases can tell whether they differ.
  uint64_t magic;
  uint32_t newest_version;
  uint32_t oldest_version;
  uint32_t type;  // The index in Message.
  uint32_t size;  // Of the struct. A Status and a ServiceMessage have more behind it.
};

// UTF-8, and then at least one zero.
template <size_t Size>
struct Text {
  char bytes[Size];

  std::string_view view() const { return {bytes, strnlen(bytes, Size)}; }
  void assign(std::string_view text) {
    std::memset(bytes, 0, Size);
    shortened(text, Size - 1).copy(bytes, Size);
  }
};

enum class Mode : uint32_t { kFifo = 0, kLatest = 1, kRecent = 2 };

inline constexpr size_t kMaxShareNameSize = 127;

// A reader's first message, with the epoll that it sleeps on.
struct Join {
  uint64_t features;  // Bits for what this reader can do, and later releases add. None so far.
  uint64_t token;     // Random, and the same in its announcement.
  uint64_t pid;
  uint64_t latency_us;
  Mode mode;
  uint32_t depth;
  uint32_t max_held;
  uint32_t reserved;
  Text<4 * kMaxNameLength + 8> name;
  Text<kMaxShareNameSize + 1> share;  // Empty for none.

  bool is_fifo() const { return mode == Mode::kFifo; }
  bool has_share() const { return share.bytes[0] != 0; }
  // How many of the newest frames a reader that is not FIFO may take.
  uint32_t window() const { return mode == Mode::kRecent ? depth : 1; }
};

// A writer's first message, with the control block, the reader's page and the writer's bell.
// A member of a share gets a control block of its own there, and the lane's comes last.
struct Welcome {
  static constexpr uint32_t kOnGpu = 1;
  static constexpr uint32_t kCountedMissedFrames = 2;  // In this reader's announcement.

  uint64_t features;  // Those of the Join that this writer will use.
  uint64_t start;     // The seq before the reader's first frame.
  uint32_t flags;
  uint32_t reserved;
  uint8_t gpu_uuid[16];
};

// Says why its sender is about to hang up.
struct Refusal {
  ErrorKind kind;
  Text<508> reason;
};

// Comes with the block's descriptor.
struct AddBlock {
  uint32_t id;
  uint32_t is_on_host;
  uint64_t size;
};

struct DropBlocks {
  static constexpr uint32_t kMaxCount = 63;
  uint32_t count;
  uint32_t ids[kMaxCount];
};

struct GotBlocks {
  uint64_t total;
};

// Comes with a second socket. There the writer keeps an AddBlock for each block that it is holding
// back from a paused latest reader, which takes them only once the writer has gone.
struct HeldBackBlocks {
  uint64_t reserved;
};

// Asks for a Status in place of joining.
struct Inquiry {
  static constexpr uint64_t kFollows = 1;  // For an OwnerState now, and one at a clean close.
  uint64_t flags;
};

// To a follower. A socket that hangs up after kOpen with no kClosed means death or failure.
struct OwnerState {
  uint64_t state;
};

// A profiler's Inquiry, with a socket for the samples. A writer passes it on to its readers.
struct Sample {
  static constexpr uint64_t kHasInterval = 1, kWithGpu = 2;
  double interval_us;
  uint64_t flags;
};

struct ReaderStatus {
  Join join;
  uint64_t is_attached, received, dropped, unread, held;
  int64_t behind_ns, latency_ns, stalled_ns;
  uint64_t owed;                                    // Of a member of a share.
  uint64_t writers, writers_ended, writers_failed;  // Of a collector.
  uint64_t id;                                      // No other reader of this writer has had it.
  Latencies latencies;
};

struct ShareStatus {
  uint64_t members, waiting, owed, done, retried, given_up, dropped;
  Text<kMaxShareNameSize + 1> name;
};

// One of a collector's writers.
struct SenderStatus {
  uint64_t pid, frames, unread;
  Text<4 * kMaxNameLength + 8> name;
  uint64_t id;  // No other writer of this collector has had it.
};

struct WriterStatus {
  uint64_t pid, epoch, frames, bytes_published, bytes_copied, drafts_copied, pool_bytes, slots;
  int64_t waited_ns;
  int32_t gpu_ordinal;   // -1 on the host.
  uint32_t reader_size;  // Of each ReaderStatus that follows.
  Text<1024> name;
  // The readers follow, then so many shares, and then so many senders.
  uint32_t share_count, share_size, sender_count, sender_size;
  uint64_t is_collector;  // Then this sums up its writers, and it is the only reader.
  int64_t outage_ns;      // How long the writer's own source has been down.
  Text<512> outage;       // Why. Empty while it is up.
  int64_t idle_ns;        // Since its newest frame, or with none since it opened.
};

struct Status {
  WriterStatus writer;
  std::vector<ReaderStatus> readers;
  std::vector<ShareStatus> shares{};
  std::vector<SenderStatus> senders{};
};

// A writer's first message to a collector, which answers with a Join.
struct Introduction {
  uint64_t state;  // If not kOpen, it has ended, and its Welcome follows with no Join.
  Text<4 * kMaxNameLength + 8> name;
};

// From a member of a share: its page has news that the writer should act on now.
struct Progress {
  uint64_t reserved;
};

// Between a server and its clients. The core only carries it.
struct ServiceMessage {
  std::string bytes;
};

// New types go at the end.
using Message =
    std::variant<Join, Welcome, Refusal, AddBlock, DropBlocks, GotBlocks, HeldBackBlocks, Inquiry,
                 Sample, Status, ServiceMessage, Introduction, Progress, OwnerState>;

static_assert(sizeof(MessageHeader) == 24 && sizeof(Join) == 440 && sizeof(Welcome) == 40);
static_assert(sizeof(Refusal) == 512 && sizeof(AddBlock) == 16 && sizeof(DropBlocks) == 256);
static_assert(sizeof(Sample) == 16 && sizeof(ReaderStatus) == 712 && sizeof(WriterStatus) == 1656);
static_assert(sizeof(ShareStatus) == 184 && sizeof(SenderStatus) == 296);
static_assert(sizeof(Introduction) == 272);

inline constexpr size_t kMaxMessageSize = 16 << 10, kMaxStatusSize = 256 << 10;

std::string encode(const Message& message);
// Throws kProtocol for anything but a whole message whose values are within the limits.
Message decode(std::string_view packet);

bool is_valid(const Join& join);
// Throws kProtocol unless that range overlaps ours. `owner` begins the message.
void require_shared_version(uint64_t oldest, uint64_t newest, const std::string& owner,
                            const char* remedy = "");

Refusal refusal_for(const Error& error);
Error error_of(const Refusal& refusal);

}  // namespace framelane
