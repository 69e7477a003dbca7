#include "protocol/messages.h"

#include <algorithm>
#include <utility>

namespace framelane {
namespace {

constexpr uint64_t kMaxCount = uint64_t{1} << 62;

[[noreturn]] void reject(const char* reason) {
  throw Error(ErrorKind::kProtocol, "the peer sent a malformed message: ", reason);
}

template <class Struct>
std::string_view bytes_of(const Struct& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class Struct>
Struct struct_in(std::string_view bytes) {
  if (bytes.size() < sizeof(Struct)) reject("it is cut short");
  Struct value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

template <size_t Size>
bool is_terminated(const Text<Size>& text) {
  return text.view().size() < Size;
}

bool is_valid(const Welcome& welcome) { return welcome.start <= kMaxCount && !welcome.features; }

bool is_valid(const Refusal& refusal) {
  const ErrorKind kind = refusal.kind;
  return is_terminated(refusal.reason) &&
         (kind == ErrorKind::kAccessDenied || kind == ErrorKind::kLimitExceeded ||
          kind == ErrorKind::kProtocol);
}

bool is_valid(const AddBlock& block) {
  return block.id != 0 && block.is_on_host <= 1 && block.size >= 1 && block.size <= kMaxCount;
}

bool is_valid(const DropBlocks& drop) { return drop.count <= DropBlocks::kMaxCount; }
bool is_valid(const GotBlocks&) { return true; }
bool is_valid(const HeldBackBlocks&) { return true; }
bool is_valid(const Inquiry&) { return true; }
bool is_valid(const Sample&) { return true; }
bool is_valid(const Progress&) { return true; }
bool is_valid(const OwnerState& owner) { return owner.state <= kFailed; }

template <size_t Size>
bool holds_name(const Text<Size>& text) {
  return is_terminated(text) && is_name(text.view());
}

bool is_valid(const Introduction& hello) {
  return hello.state <= kFailed && holds_name(hello.name);
}
bool is_valid(const ReaderStatus& reader) { return is_valid(reader.join); }
bool is_valid(const ShareStatus& share) { return holds_name(share.name); }
bool is_valid(const SenderStatus& sender) { return holds_name(sender.name); }

// Takes `count` items of `size` bytes off the end of `rest`.
template <class Item>
std::vector<Item> take_last(std::string_view& rest, uint64_t count, uint64_t size) {
  if (count > kMaxReaders || (count > 0 && size < sizeof(Item)) || count * size > rest.size()) {
    reject("a value is out of range");
  }
  std::vector<Item> items(count);
  for (; count-- > 0; rest.remove_suffix(size)) {
    items[count] = struct_in<Item>(rest.substr(rest.size() - size));
    if (!is_valid(items[count])) reject("a value is out of range");
  }
  return items;
}

template <class Item>
std::string_view bytes_of_all(const std::vector<Item>& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(Item)};
}

WriterStatus with_sizes(const Status& status) {
  WriterStatus writer = status.writer;
  writer.reader_size = sizeof(ReaderStatus);
  writer.share_count = status.shares.size();
  writer.share_size = sizeof(ShareStatus);
  writer.sender_count = status.senders.size();
  writer.sender_size = sizeof(SenderStatus);
  return writer;
}

template <class Body>
Body decode_body(std::string_view fixed, std::string_view) {
  const auto body = struct_in<Body>(fixed);
  if (!is_valid(body)) reject("a value is out of range");
  return body;
}

template <>
Status decode_body(std::string_view fixed, std::string_view rest) {
  Status status{struct_in<WriterStatus>(fixed), {}};
  const WriterStatus& writer = status.writer;
  status.senders = take_last<SenderStatus>(rest, writer.sender_count, writer.sender_size);
  status.shares = take_last<ShareStatus>(rest, writer.share_count, writer.share_size);
  const size_t size = writer.reader_size;
  if (size < sizeof(ReaderStatus) || rest.size() % size != 0 || !is_terminated(writer.name) ||
      !is_printable(writer.name.view()) || !is_terminated(writer.outage) ||
      !is_printable(writer.outage.view())) {
    reject("a value is out of range");
  }
  status.readers = take_last<ReaderStatus>(rest, rest.size() / size, size);
  status.writer = with_sizes(status);
  return status;
}

template <>
ServiceMessage decode_body(std::string_view, std::string_view rest) {
  return {std::string(rest)};
}

template <size_t Index = 0>
Message decode_type(uint32_t type, std::string_view fixed, std::string_view rest) {
  if constexpr (Index == std::variant_size_v<Message>) {
    reject("its type is unknown");
  } else {
    if (type != Index) return decode_type<Index + 1>(type, fixed, rest);
    return decode_body<std::variant_alternative_t<Index, Message>>(fixed, rest);
  }
}

// The struct, and what follows it.
template <class Body>
std::pair<std::string, std::string> parts_of(const Body& body) {
  return {std::string(bytes_of(body)), {}};
}

std::pair<std::string, std::string> parts_of(const Status& status) {
  return {std::string(bytes_of(with_sizes(status))),
          concat(bytes_of_all(status.readers), bytes_of_all(status.shares),
                 bytes_of_all(status.senders))};
}

std::pair<std::string, std::string> parts_of(const ServiceMessage& message) {
  return {{}, message.bytes};
}

std::string describe_versions(uint64_t oldest, uint64_t newest) {
  return oldest == newest ? concat("version ", newest)
                          : concat("versions ", oldest, " to ", newest);
}

}  // namespace

std::string encode(const Message& message) {
  const auto [fixed, rest] = std::visit([](const auto& body) { return parts_of(body); }, message);
  const MessageHeader header{kMagic, kProtocolVersion, kOldestProtocolVersion,
                             static_cast<uint32_t>(message.index()),
                             static_cast<uint32_t>(fixed.size())};
  return concat(bytes_of(header), fixed, rest);
}

Message decode(std::string_view packet) {
  MessageHeader header{};
  packet.copy(reinterpret_cast<char*>(&header), sizeof header);
  if (header.magic != kMagic || packet.size() < offsetof(MessageHeader, oldest_version)) {
    throw Error(ErrorKind::kProtocol, "the peer does not speak framelane's protocol");
  }
  require_shared_version(header.oldest_version, header.newest_version, "the peer speaks");
  if (packet.size() < sizeof header + header.size) reject("it is cut short");
  packet.remove_prefix(sizeof header);
  return decode_type(header.type, packet.substr(0, header.size), packet.substr(header.size));
}

bool is_valid(const Join& join) {
  return join.pid <= kMaxCount && join.latency_us <= kMaxCount && join.mode <= Mode::kRecent &&
         join.depth >= 1 && join.depth <= kMaxDepth && join.max_held >= 2 &&
         join.max_held <= kMaxHeld && holds_name(join.name) &&
         (!join.has_share() || (holds_name(join.share) && join.is_fifo()));
}

void require_shared_version(uint64_t oldest, uint64_t newest, const std::string& owner,
                            const char* remedy) {
  if (newest < 2 || oldest == 0 || oldest > newest) oldest = newest;  // Version 1 gave no range.
  if (oldest <= kProtocolVersion && newest >= kOldestProtocolVersion) return;
  throw Error(ErrorKind::kProtocol, owner, " ", describe_versions(oldest, newest),
              " of the protocol, and this process speaks ",
              describe_versions(kOldestProtocolVersion, kProtocolVersion),
              ". Install the same framelane on both sides", remedy, ".");
}

Refusal refusal_for(const Error& error) {
  Refusal refusal{error.kind, {}};
  refusal.reason.assign(error.what());
  return refusal;
}

Error error_of(const Refusal& refusal) {
  return Error(refusal.kind, printable(refusal.reason.view()));
}

}  // namespace framelane
