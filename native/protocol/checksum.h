// A quick 64-bit checksum. It shows accidents, and is no defence against intent.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace framelane {

inline uint64_t checksum(const void* data, size_t size, uint64_t seed = 0) {
  // Each step is invertible, so a change to one word always changes the result.
  const auto mix = [](uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    return state ^ state >> 29;
  };
  constexpr size_t kChains = 8;  // They are independent, so the CPU overlaps them.
  uint64_t chains[kChains] = {1, 2, 3, 4, 5, 6, 7, 8}, words[kChains];
  const auto add_words = [&] {
    for (size_t i = 0; i < kChains; ++i) chains[i] = mix(chains[i], words[i]);
  };
  const auto* bytes = static_cast<const char*>(data);
  size_t left = size;
  for (; left >= sizeof words; left -= sizeof words, bytes += sizeof words) {
    std::memcpy(words, bytes, sizeof words);
    add_words();
  }
  std::memset(words, 0, sizeof words);
  if (left > 0) std::memcpy(words, bytes, left);
  add_words();
  uint64_t result = mix(seed, size);
  for (const uint64_t chain : chains) result = mix(result, chain);
  return mix(result, 0);
}

inline uint64_t checksum(std::string_view text) { return checksum(text.data(), text.size()); }

}  // namespace framelane
