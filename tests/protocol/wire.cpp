// Shows the core's encodings. Bytes go in and out in hexadecimal.
//   wire encode NAME    an example message
//   wire decode BYTES   a packet, decoded and encoded again
//   wire types          how many types of message there are
//   wire layout         the example layout
//   wire offsets BYTES  where the arrays of a layout lie
#include "examples.h"

using namespace framelane;
using namespace framelane::test;

namespace {

void print(std::string_view bytes) {
  for (const unsigned char byte : bytes) std::printf("%02x", byte);
}

std::string from_hexadecimal(const std::string& digits) {
  std::string bytes;
  for (size_t at = 0; at < digits.size(); at += 2) {
    bytes += static_cast<char>(std::stoi(digits.substr(at, 2), nullptr, 16));
  }
  return bytes;
}

}  // namespace

int main(int, char** arguments) try {
  const std::string_view command = arguments[1];
  if (command == "encode") print(encode(example_messages().at(arguments[2])));
  if (command == "decode") print(encode(decode(from_hexadecimal(arguments[2]))));
  if (command == "types") std::printf("%zu", std::variant_size_v<Message>);
  if (command == "layout") print(example_layout()->encoded);
  if (command == "offsets") {
    const auto layout = Layout::parse(from_hexadecimal(arguments[2]));
    for (const Array& array : layout->arrays) std::puts(concat(array.offset).c_str());
  }
} catch (const Error& error) {
  std::printf("%s: %s", error.kind == ErrorKind::kProtocol ? "protocol" : "other", error.what());
  return 1;
}
