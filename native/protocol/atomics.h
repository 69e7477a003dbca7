// Atomic access to plain words, so that the shared structs stay usable from C and CUDA.
#pragma once

#include <cstdint>

namespace framelane {

static_assert(__atomic_always_lock_free(sizeof(uint64_t), nullptr));

inline uint64_t load_relaxed(const uint64_t& word) {
  return __atomic_load_n(&word, __ATOMIC_RELAXED);
}

inline uint64_t load_acquire(const uint64_t& word) {
  return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
}

inline void store_relaxed(uint64_t& word, uint64_t value) {
  __atomic_store_n(&word, value, __ATOMIC_RELAXED);
}

inline void store_release(uint64_t& word, uint64_t value) {
  __atomic_store_n(&word, value, __ATOMIC_RELEASE);
}

inline bool compare_and_swap(uint64_t& word, uint64_t expected, uint64_t value) {
  return __atomic_compare_exchange_n(&word, &expected, value, false, __ATOMIC_SEQ_CST,
                                     __ATOMIC_SEQ_CST);
}

inline void atomic_add(uint64_t& word, int64_t change) {
  __atomic_fetch_add(&word, change, __ATOMIC_SEQ_CST);
}

// Orders a store before a later load. When two sides each store, fence and load, at least one of
// them sees the other's store.
inline void full_fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

}  // namespace framelane
