// Where a frame's arrays lie in its slot: dense, in order, and aligned.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace framelane {

inline constexpr size_t kMaxArrays = 4096;
inline constexpr size_t kMaxDimensions = 16;
inline constexpr size_t kMaxArrayNameLength = 256;

struct ElementType {
  uint8_t code;  // DLPack's.
  uint8_t size;  // In bytes.

  bool operator==(const ElementType& other) const {
    return code == other.code && size == other.size;
  }
  bool is_long_double() const { return (code == 2 && size == 16) || (code == 5 && size == 32); }
};

// An encoded layout is a LayoutHeader, and then for each array an ArrayHeader, its lengths as
// int64, and its name. Offsets follow from these, so a peer sends none and can forge none.
struct LayoutHeader {
  uint16_t array_count;
  uint16_t form;  // 0 for one array with no name, 1 for named arrays, and 2 for a nested value's.
  uint32_t reserved;
};

struct ArrayHeader {
  ElementType type;
  uint16_t dimensions;
  uint32_t name_size;
};
static_assert(sizeof(LayoutHeader) == 8 && sizeof(ArrayHeader) == 8);

struct Array {
  std::string name;
  ElementType type;
  std::vector<int64_t> shape;
  // These follow from the rest.
  std::vector<int64_t> strides{};  // In elements.
  uint64_t offset = 0, size = 0;
};

struct Layout {
  // Throws kInvalid or kLimitExceeded.
  static std::shared_ptr<const Layout> create(std::vector<Array> arrays, bool is_named,
                                              bool is_nested = false);
  // Throws kProtocol.
  static std::shared_ptr<const Layout> parse(std::string_view encoded);

  // The user's part of a record's meta. A nested value puts its outline first, behind a uint32 of
  // the outline's size. Only Python reads that, in lane/values.py. Throws kProtocol.
  std::string_view without_outline(std::string_view meta) const;

  uint64_t id;  // No other in this process has it. Its low half is never 0.
  std::vector<Array> arrays;
  bool is_named;
  bool is_nested;       // Then the names are paths.
  uint64_t size = 0;    // With the padding between arrays,
  uint64_t nbytes = 0;  // and without.
  std::string encoded{};
};

constexpr uint64_t round_up(uint64_t size, uint64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

}  // namespace framelane
