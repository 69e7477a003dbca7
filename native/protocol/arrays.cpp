#include "protocol/arrays.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "protocol/error.h"
#include "protocol/layout.h"

namespace framelane {
namespace {

constexpr uint64_t kMaxBytes = uint64_t{1} << 56;

bool is_known(ElementType type) {
  const auto has_size = [&](int smallest, int largest) {
    return smallest <= type.size && type.size <= largest && (type.size & (type.size - 1)) == 0;
  };
  switch (type.code) {
    case 0:  // Signed and unsigned integers.
    case 1:
      return has_size(1, 8);
    case 2:  // Floats.
      return has_size(2, 16);
    case 4:  // bfloat16.
      return type.size == 2;
    case 5:  // Complex numbers.
      return has_size(8, 32);
    default:  // Booleans, and the float8 types.
      return type.code >= 6 && type.code <= 14 && type.size == 1;
  }
}

std::string describe(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t length : shape) text += concat(text.empty() ? "" : ", ", length);
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

void check_and_measure(Array& array) {
  const auto name_length = count_characters(array.name);
  if (!name_length) throw Error(ErrorKind::kInvalid, "an array's name must be UTF-8");
  if (*name_length > kMaxArrayNameLength) {
    throw Error(ErrorKind::kLimitExceeded, "an array's name has at most ", kMaxArrayNameLength,
                " characters");
  }
  if (!is_known(array.type)) {
    throw Error(ErrorKind::kInvalid, "the type with DLPack's code ", array.type.code, " and ",
                array.type.size, " bytes is not supported");
  }
  const auto& shape = array.shape;
  if (shape.size() > kMaxDimensions) {
    throw Error(ErrorKind::kLimitExceeded, "an array has at most ", kMaxDimensions,
                " dimensions, not ", shape.size(), ". Reshape it.");
  }
  if (std::any_of(shape.begin(), shape.end(), [](int64_t length) { return length < 0; })) {
    throw Error(ErrorKind::kInvalid, "a shape has no negative lengths, but this one is ",
                describe(shape));
  }
  uint64_t extent = array.type.size;  // Strides overflow even when another axis is empty.
  array.strides.resize(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    array.strides[axis] = extent / array.type.size;
    if (__builtin_mul_overflow(extent, std::max<int64_t>(shape[axis], 1), &extent) ||
        extent > kMaxBytes) {
      throw Error(ErrorKind::kLimitExceeded, "shape ", describe(shape),
                  " needs more bytes than any machine has");
    }
  }
  array.size = std::count(shape.begin(), shape.end(), 0) > 0 ? 0 : extent;
}

void check_names(const std::vector<Array>& arrays, bool is_named) {
  std::vector<std::string_view> names;
  for (const Array& array : arrays) names.push_back(array.name);
  std::sort(names.begin(), names.end());
  if (is_named ? std::adjacent_find(names.begin(), names.end()) != names.end()
               : names.size() != 1 || !names[0].empty()) {
    throw Error(ErrorKind::kInvalid, "each array of a frame needs a name of its own");
  }
}

uint64_t next_id() {
  static std::atomic<uint64_t> last{0};
  const uint64_t id = ++last;
  return static_cast<uint32_t>(id) == 0 ? ++last : id;
}

void take(std::string_view& encoded, void* to, size_t size) {
  if (size > encoded.size()) throw Error(ErrorKind::kProtocol, "it is cut short");
  if (size > 0) std::memcpy(to, encoded.data(), size);
  encoded.remove_prefix(size);
}

}  // namespace

std::shared_ptr<const Layout> Layout::create(std::vector<Array> arrays, bool is_named,
                                             bool is_nested) {
  if (arrays.size() > kMaxArrays) {
    throw Error(ErrorKind::kLimitExceeded, "a frame holds at most ", kMaxArrays, " arrays, not ",
                arrays.size(), ". Stack some of them.");
  }
  check_names(arrays, is_named);
  Layout layout{next_id(), std::move(arrays), is_named, is_nested};
  const auto put = [&](const void* data, size_t size) {
    if (size > 0) layout.encoded.append(static_cast<const char*>(data), size);
  };
  const LayoutHeader header{static_cast<uint16_t>(layout.arrays.size()),
                            static_cast<uint16_t>(is_nested ? 2 : is_named), 0};
  put(&header, sizeof header);
  for (Array& array : layout.arrays) {
    check_and_measure(array);
    array.offset = round_up(layout.size, kSlotAlignment);
    layout.size = array.offset + array.size;
    layout.nbytes += array.size;
    if (layout.size > kMaxBytes) {  // Before the sum can overflow.
      throw Error(ErrorKind::kLimitExceeded,
                  "a frame's arrays need more bytes than any machine has");
    }
    const ArrayHeader entry{array.type, static_cast<uint16_t>(array.shape.size()),
                            static_cast<uint32_t>(array.name.size())};
    put(&entry, sizeof entry);
    put(array.shape.data(), 8 * array.shape.size());
    put(array.name.data(), array.name.size());
  }
  if (layout.encoded.size() > kMaxNoteSize) {
    throw Error(ErrorKind::kLimitExceeded, "the names and shapes of a frame's arrays take ",
                layout.encoded.size(), " bytes, and the limit is ", kMaxNoteSize,
                ". Shorten the names.");
  }
  return std::make_shared<const Layout>(std::move(layout));
}

std::shared_ptr<const Layout> Layout::parse(std::string_view encoded) try {
  LayoutHeader header;
  take(encoded, &header, sizeof header);
  if (header.form > 2 || header.reserved != 0 || header.array_count > kMaxArrays) {
    throw Error(ErrorKind::kProtocol, "its header is impossible");
  }
  std::vector<Array> arrays(header.array_count);
  for (Array& array : arrays) {
    ArrayHeader entry;
    take(encoded, &entry, sizeof entry);
    if (entry.dimensions > kMaxDimensions || entry.name_size > 4 * kMaxArrayNameLength) {
      throw Error(ErrorKind::kProtocol, "an array is over the limits");
    }
    array.type = entry.type;
    array.shape.resize(entry.dimensions);
    array.name.resize(entry.name_size);
    take(encoded, array.shape.data(), 8 * array.shape.size());
    take(encoded, array.name.data(), array.name.size());
  }
  if (!encoded.empty()) throw Error(ErrorKind::kProtocol, "bytes follow its last array");
  return create(std::move(arrays), header.form != 0, header.form == 2);
} catch (const Error& error) {
  throw Error(ErrorKind::kProtocol, "a frame has a malformed layout: ", error.what());
}

std::string_view Layout::without_outline(std::string_view meta) const {
  if (!is_nested) return meta;
  uint32_t size = 0;
  if (meta.size() >= sizeof size) std::memcpy(&size, meta.data(), sizeof size);
  if (meta.size() < sizeof size + size) {
    throw Error(ErrorKind::kProtocol, "a frame has a malformed value: its outline is cut short");
  }
  return meta.substr(sizeof size + size);
}

}  // namespace framelane
