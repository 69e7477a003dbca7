// What a writer and a member of a share have in common, beyond a FIFO reader's words.
// tests/protocol/shares.pml models the steps.
//
// Each member has a Control of its own, whose ring the writer deals records into. There they are
// numbered from 1, and `skipped` leads back to the lane's seq. The member takes them as a FIFO
// reader does, and logs an outcome for each. When it is gone, its page tells the writer all:
//   with an outcome        done, given back, or passed on unread
//   up to the cursor       taken and never finished, which counts as an attempt
//   beyond the cursor      never seen
// The `nap` of a member's Control is not 0 while the writer wants every step reported by socket.
#pragma once

#include <algorithm>
#include <optional>

#include "protocol/layout.h"

namespace framelane {

inline constexpr uint32_t kMaxShares = 64;
inline constexpr uint32_t kMaxAttempts = 3;
// So that neither its ring nor its log can overrun.
inline constexpr uint32_t kMaxOwed = kRingSize - 1;

// How many frames a member is dealt before it has to finish one.
inline uint32_t max_owed(uint32_t depth, uint32_t max_held) {
  return std::min(depth + max_held, kMaxOwed);
}

enum class Outcome : uint64_t { kDone = 0, kGivenBack = 1, kPassedOn = uint64_t{1} << 63 };

struct MemberPage {
  ReaderPage page;
  alignas(kApart) uint64_t outcome_count;
  uint64_t outcomes[kRingSize];  // Twice the frame's number, plus its Outcome.

  // The member's step.
  void log(uint64_t seq, Outcome outcome) {
    const uint64_t count = load_relaxed(outcome_count);
    store_relaxed(outcomes[count % kRingSize], 2 * seq + static_cast<uint64_t>(outcome));
    store_release(outcome_count, count + 1);
  }

  struct Entry {
    uint64_t seq;
    Outcome outcome;
  };

  // The writer's step, after it has read `seen` outcomes. It checks what it gets.
  std::optional<Entry> entry_after(uint64_t seen) const {
    if (load_acquire(outcome_count) == seen) return std::nullopt;
    const uint64_t word = load_relaxed(outcomes[seen % kRingSize]);
    const uint64_t outcome =
        word & static_cast<uint64_t>(word % 2 ? Outcome::kGivenBack : Outcome::kPassedOn);
    return Entry{(word - outcome) / 2, Outcome{outcome}};
  }
};

}  // namespace framelane
