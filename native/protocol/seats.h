// A lane in a region that two kernels share, such as the BAR of QEMU's ivshmem device.
// tests/protocol/seats.pml models the steps.
//
//   0 MiB   another protocol's, and never written
//   1 MiB   a Bar: the header, the control block of layout.h, and a seat for each reader
//   2 MiB   blocks. A block's id is its offset in the region, in units of kBarPage.
//
// Heartbeats stand in for the socket. A seat goes through these states:
//   claimed   a reader swapped its random token into `claim`, and stored `join` and `request`
//   granted   a writer keeps frames for it, and has stored a new random number in `grant`
//   ready     the reader has cleared its page, and stored that number in `ready`
//   revoked   a writer cleared `grant` and fenced, and only then reused the reader's slots
// So whatever a reader saw is valid if it then fences and still finds its number in `grant`. A new
// writer revokes every seat before it touches anything else, and grants those that still request.
#pragma once

#include <optional>

#include "protocol/checksum.h"
#include "protocol/layout.h"
#include "protocol/messages.h"

namespace framelane {

inline constexpr uint64_t kBarMagic = 0x5241424e414c5246;  // "FRLANBAR"
inline constexpr uint64_t kBarOffset = 1 << 20;
inline constexpr uint64_t kBarBlocksOffset = 2 << 20;
inline constexpr uint64_t kBarPage = 4096;
inline constexpr uint32_t kSeats = 32;
inline constexpr size_t kJoinWords = 64;

struct BarHeader {
  alignas(kApart) uint64_t magic;
  uint64_t newest_version;
  uint64_t owner;  // The writer's epoch, put there by compare-and-swap. 0 once it has left.
  uint64_t oldest_version;
  uint64_t owner_kernel;    // Its epoch, XOR a number for this boot of its kernel.
  uint64_t earlier_frames;  // How many all earlier writers published.
  // How many writers were replaced without proof of their death, and may still wake up and write.
  // Each takes itself off once it has noticed.
  uint64_t replaced_writers;

  alignas(kApart) uint64_t beat;  // The writer's monotonic clock.
};
static_assert(offsetof(BarHeader, owner) == 16 && offsetof(BarHeader, beat) == 128);

struct Grant {
  uint64_t number;
  uint64_t epoch;
  uint64_t start;           // The seq before the reader's first frame.
  uint64_t earlier_frames;  // As in the header.
  uint64_t has_checksums;   // While a replaced writer may wake up, every frame has one.
};

struct Seat {
  ReaderPage page;

  // Written by the reader.
  alignas(kApart) uint64_t claim;  // Its token, or 0 while the seat is free.
  uint64_t request;                // Its token, while `join` is complete and it wants a writer.
  uint64_t ready;
  uint64_t ping;  // Its monotonic clock.
  uint64_t join[kJoinWords];

  // Written by the writer.
  alignas(kApart) Grant grant;
  // A checksum of the grant and its reader's token. A replaced writer that wakes up may store any
  // part of a grant of its own.
  uint64_t grant_check;
  uint64_t echo;        // A ping that was read before the clock in `beat` was.
  uint64_t void_token;  // It gets no more grants. Its seat is taken over only when none is free.
  uint64_t evicted;     // The last grant that was revoked for a silence or a fault.
  uint64_t farewell;    // The grant, after a clean close. It outlasts the next writer's start.
  uint64_t last_seq;    // Of the writer that closed.

  // The reader's steps.

  void request_with(uint64_t token, const Join& wish) {
    uint64_t words[kJoinWords] = {};
    std::memcpy(words, &wish, sizeof wish);
    for (size_t i = 0; i < kJoinWords; ++i) store_relaxed(join[i], words[i]);
    store_release(request, token);
  }

  // None unless there is a whole one for this token.
  std::optional<Grant> read_grant(uint64_t token) const {
    const Grant found{load_acquire(grant.number), load_relaxed(grant.epoch),
                      load_relaxed(grant.start), load_relaxed(grant.earlier_frames),
                      load_relaxed(grant.has_checksums)};
    const bool is_ours = load_relaxed(grant_check) == checksum(&found, sizeof found, token);
    return is_ours && is_granted(found.number) ? std::optional(found) : std::nullopt;
  }

  void get_ready(uint64_t number) {
    auto* const words = reinterpret_cast<uint64_t*>(&page);
    for (size_t i = 0; i < sizeof page / 8; ++i) store_relaxed(words[i], 0);
    store_release(ready, number);
  }

  // If so, all that was read before this call is valid.
  bool is_granted(uint64_t number) const {
    full_fence();
    return number != 0 && load_acquire(grant.number) == number;
  }

  // The writer's steps.

  // The caller checks it.
  Join read_join() const {
    uint64_t words[kJoinWords];
    for (size_t i = 0; i < kJoinWords; ++i) words[i] = load_relaxed(join[i]);
    Join result;
    std::memcpy(&result, words, sizeof result);
    return result;
  }

  // Follows revoke().
  void give(uint64_t token, const Grant& given) {
    store_relaxed(grant_check, checksum(&given, sizeof given, token));
    store_relaxed(grant.epoch, given.epoch);
    store_relaxed(grant.start, given.start);
    store_relaxed(grant.earlier_frames, given.earlier_frames);
    store_relaxed(grant.has_checksums, given.has_checksums);
    store_release(grant.number, given.number);
  }

  void revoke() {
    store_release(grant.number, 0);
    full_fence();
  }
};
static_assert(sizeof(Join) <= 8 * kJoinWords);
static_assert(offsetof(Seat, page) == 0 && offsetof(Seat, claim) == 8704);
static_assert(offsetof(Seat, grant) == 9344 && sizeof(Seat) == 9472);

struct Bar {
  BarHeader header;
  Control control;
  Seat seats[kSeats];
  uint64_t checksums[kRingSize];  // Of the frame whose record has the same index.
};
static_assert(offsetof(Bar, control) == 256 && offsetof(Bar, seats) == 256 + sizeof(Control));
static_assert(kBarOffset + sizeof(Bar) <= kBarBlocksOffset);

inline constexpr uint64_t kBarControlOffset = kBarOffset + offsetof(Bar, control);

constexpr uint64_t seat_offset(uint32_t seat) {
  return kBarOffset + offsetof(Bar, seats) + seat * sizeof(Seat);
}

inline uint64_t frame_checksum(uint64_t epoch, const Record& record, const void* notes,
                               const void* data, uint64_t size) {
  const uint64_t of_record = checksum(&record, offsetof(Record, notes), epoch);
  const uint64_t notes_size = uint64_t{record.layout_size} + record.meta_size;
  return checksum(data, size, checksum(notes, notes_size, of_record));
}

}  // namespace framelane
