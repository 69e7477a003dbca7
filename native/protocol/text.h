// Building messages, and checking text that comes from users and peers.
#pragma once

#include <cstdio>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

namespace framelane {

template <class Part>
void append(std::string& text, const Part& part) {
  if constexpr (std::is_integral_v<Part>) {
    text += std::to_string(part);
  } else if constexpr (std::is_floating_point_v<Part>) {
    char digits[32];
    text.append(digits, std::snprintf(digits, sizeof digits, "%g", part));
  } else {
    text += part;
  }
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

// None unless `text` is UTF-8.
std::optional<size_t> count_characters(std::string_view text);

// Whether `text` is UTF-8 with no control characters.
bool is_printable(std::string_view text);

// `text` on one line, with whatever a terminal would act on spelled out, as in \x1b.
std::string printable(std::string_view text);

// At most `size` bytes of `text`, cut between two characters.
std::string_view shortened(std::string_view text, size_t size);

inline constexpr size_t kMaxNameLength = 64;
inline bool is_name(std::string_view text) {
  return !text.empty() && is_printable(text) && *count_characters(text) <= kMaxNameLength;
}

// Throws unless `text` is a name. `what` begins the message.
void require_name(std::string_view text, const char* what);

inline bool starts_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

inline bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

// Sixteen digits.
std::string hexadecimal(unsigned long long number);

}  // namespace framelane
