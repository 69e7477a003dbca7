#include "protocol/text.h"

#include "protocol/error.h"

namespace framelane {
namespace {

constexpr char32_t kMalformed = 0x110000;

bool is_continuation(char byte) { return (byte & 0xc0) == 0x80; }

// Takes one character off `text`, or one byte that begins none.
char32_t take_character(std::string_view& text) {
  const auto first = static_cast<unsigned char>(text[0]);
  text.remove_prefix(1);
  if (first < 0x80) return first;
  const size_t more = first >= 0xf0 ? 3 : first >= 0xe0 ? 2 : 1;
  if (first < 0xc2 || first > 0xf4 || text.size() < more) return kMalformed;
  char32_t character = first & (0x3f >> more);
  for (size_t i = 0; i < more; ++i) {
    if (!is_continuation(text[i])) return kMalformed;
    character = character << 6 | (text[i] & 0x3f);
  }
  constexpr char32_t kSmallest[] = {0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = character >= 0xd800 && character < 0xe000;
  if (character < kSmallest[more] || character >= kMalformed || is_surrogate) return kMalformed;
  text.remove_prefix(more);
  return character;
}

bool is_control(char32_t c) { return c < 0x20 || (c >= 0x7f && c < 0xa0); }

bool reorders_or_breaks_text(char32_t c) {
  return c == 0x61c || (c >= 0x200e && c <= 0x200f) || (c >= 0x2028 && c <= 0x202e) ||
         (c >= 0x2066 && c <= 0x2069);
}

}  // namespace

std::optional<size_t> count_characters(std::string_view text) {
  size_t count = 0;
  for (; !text.empty(); ++count) {
    if (take_character(text) == kMalformed) return std::nullopt;
  }
  return count;
}

bool is_printable(std::string_view text) {
  while (!text.empty()) {
    const char32_t character = take_character(text);
    if (character == kMalformed || is_control(character)) return false;
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::string_view before = text;
    const char32_t character = take_character(text);
    if (character == '\n') {
      result += "\\n";
    } else if (character == kMalformed || is_control(character)) {
      const auto byte = static_cast<unsigned char>(character == kMalformed ? before[0] : character);
      result += "\\x" + hexadecimal(byte).substr(14);
    } else if (reorders_or_breaks_text(character)) {
      result += "\\u" + hexadecimal(character).substr(12);
    } else {
      result += before.substr(0, before.size() - text.size());
    }
  }
  return result;
}

std::string_view shortened(std::string_view text, size_t size) {
  if (text.size() <= size) return text;
  while (size > 0 && is_continuation(text[size])) --size;
  return text.substr(0, size);
}

void require_name(std::string_view text, const char* what) {
  if (is_name(text)) return;
  throw Error(ErrorKind::kInvalid, what, " has 1 to ", kMaxNameLength,
              " characters and no control characters, unlike '", printable(shortened(text, 80)),
              "'");
}

std::string hexadecimal(unsigned long long number) {
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016llx", number);
  return digits;
}

}  // namespace framelane
