// Everything that a writer and its readers share, apart from the frames' own bytes.
//
// Every word has one writing process, so a death at any instruction leaves nothing locked or
// miscounted. Places are block numbers and offsets, never pointers. Nothing here needs a socket or
// a futex: a side that cannot be woken polls instead.
//
// The life of frame `seq`:
//   committed   its record is in ring[seq % kRingSize], and head >= seq
//   protected   while it is the newest, a FIFO reader's cursor is below it, a recent reader's is
//               and it lies in that reader's window, or a mark names it
//   reclaimed   the writer raised the horizon above it, fenced, and then found it unprotected
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>

#include "protocol/atomics.h"

namespace framelane {

inline constexpr uint64_t kMagic = 0x454e414c4d415246;  // "FRAMLANE"
// Two processes can talk if their ranges of versions overlap, and use the newest in both. Words and
// fields may be added without a new version, where a peer that ignores them still works.
inline constexpr uint32_t kProtocolVersion = 2, kOldestProtocolVersion = 2;

inline constexpr uint32_t kRingSize = 2048;
inline constexpr uint32_t kMaxDepth = 1024;
inline constexpr uint32_t kMaxHeld = 1024;
inline constexpr uint32_t kMaxDrafts = 512;
inline constexpr uint32_t kMaxReaders = 256;
// Publishing never waits, so every open draft may land on top of a full queue.
static_assert(kMaxDepth + kMaxDrafts < kRingSize);

// CPUs fetch cache lines in pairs, so words with different traffic stand two lines apart.
inline constexpr size_t kApart = 128;
inline constexpr size_t kInlineNotes = 192;
inline constexpr uint32_t kMaxNoteSize = 1 << 20;  // For a layout, and for meta.
inline constexpr uint64_t kSlotAlignment = 256;
inline constexpr size_t kCauseWords = 64;

// A record's flag: its timestamp is on the writer's monotonic clock, and not one that a user chose.
inline constexpr uint32_t kMonotonicTimestamp = 1;
// In the flags of a record that is dealt to a share, the attempt lies from this bit on.
inline constexpr uint32_t kAttemptShift = 8;

// Describes one frame. Its notes are the encoded layout of its arrays, then its encoded meta.
struct Record {
  // First cache line: all that a reader touches while the layout repeats and there is no meta.
  uint64_t seq;
  int64_t timestamp_ns;
  int64_t published_ns;
  uint64_t skipped;  // Frames lost before they reached the writer, so far. Users' seqs count them.
  uint32_t offset;
  uint32_t flags;
  uint32_t layout_id;  // Equal ids mean equal layouts. 0 equals none.
  uint32_t notes_offset;
  uint32_t block;        // Never 0.
  uint32_t notes_block;  // 0 when the notes are inline.
  uint32_t layout_size;
  uint32_t meta_size;

  uint8_t notes[kInlineNotes];
};
inline constexpr size_t kRecordWords = sizeof(Record) / 8;
inline constexpr size_t kRecordHeadWords = offsetof(Record, notes) / 8;
static_assert(sizeof(Record) == 256 && kRecordHeadWords == 8 && offsetof(Record, seq) == 0);

// How many words of a record are in use. Safe for any content.
inline size_t used_words(const Record& record) {
  const uint64_t notes = uint64_t{record.layout_size} + record.meta_size;
  if (record.notes_block != 0 || notes > kInlineNotes) return kRecordHeadWords;
  return kRecordHeadWords + (notes + 7) / 8;
}

enum LaneState : uint64_t { kOpen = 0, kClosed = 1, kFailed = 2 };

// Written by the writer. Readers map it read-only.
struct Control {
  // Fixed before any reader attaches.
  alignas(kApart) uint64_t magic;
  uint64_t version;
  uint64_t epoch;
  uint64_t capped;  // Not 0 when the writer may wait for a held slot.
  // Stored once, after the last commit.
  uint64_t state;

  // 0 while the writer is awake, and a new number for each sleep.
  alignas(kApart) uint64_t nap;

  alignas(kApart) uint64_t head;  // The newest committed seq.
  uint64_t horizon;               // Frames below it may have been reclaimed.

  alignas(kApart) uint64_t ring[kRingSize][kRecordWords];

  uint64_t cause[kCauseWords];  // Why the lane failed, as UTF-8 and then zeros. Precedes `state`.
};
static_assert(offsetof(Control, nap) == 128 && offsetof(Control, head) == 256);
static_assert(offsetof(Control, ring) == 384 && sizeof(Control) == 896 + kRingSize * 256);

// When the frame after `cursor` was published, or the oldest that the ring remembers.
inline int64_t oldest_unread_ns(const Control& control, uint64_t head, uint64_t cursor) {
  const uint64_t seq = head - cursor < kRingSize ? cursor + 1 : head + 2 - kRingSize;
  return load_relaxed(control.ring[seq % kRingSize][offsetof(Record, published_ns) / 8]);
}

// When the newest frame was published. Needs one.
inline int64_t newest_published_ns(const Control& control, uint64_t head) {
  return oldest_unread_ns(control, head, head - 1);
}

inline constexpr uint64_t kLatencyBoundsUs[] = {
    10,     25,     50,      100,     250,     500,       1'000,     2'500,     5'000,     10'000,
    25'000, 50'000, 100'000, 250'000, 500'000, 1'000'000, 2'500'000, 5'000'000, 10'000'000};
inline constexpr size_t kLatencyBuckets = std::size(kLatencyBoundsUs) + 1;

// A reader's frames, by the time from publishing to taking. Each is counted under the first bound
// that it does not exceed, or else last.
struct Latencies {
  uint64_t total_ns;
  uint64_t counts[kLatencyBuckets];

  // `other` may be changing.
  void add(const Latencies& other) {
    total_ns += load_relaxed(other.total_ns);
    for (size_t i = 0; i < kLatencyBuckets; ++i) counts[i] += load_relaxed(other.counts[i]);
  }
};

// Written by one reader, and zero at first. The writer believes none of it without a check.
struct ReaderPage {
  // 0 while the reader is awake, and a new number for each sleep.
  alignas(kApart) uint64_t nap;

  alignas(kApart) uint64_t cursor;  // The last seq taken, or 0 before the first.
  uint64_t received;                // How many frames were taken. For statistics only.
  uint64_t marks[kMaxHeld];         // The seq of each held frame, or 0.
  uint64_t latency_ns;              // Recently, from publishing to taking. For statistics only.
  // A fork may have views of frames up to this seq. It is stored before their marks are cleared.
  uint64_t forked_seq;

  alignas(kApart) Latencies latencies;  // For statistics only.
};
static_assert(offsetof(ReaderPage, cursor) == 128 && offsetof(ReaderPage, marks) == 144);
static_assert(offsetof(ReaderPage, latencies) == 8448 && sizeof(ReaderPage) == 8704);

}  // namespace framelane
