// Opens the ends of lanes. They stay open until they are closed.
#pragma once

#include "lane/reader.h"
#include "lane/writer.h"
#include "transport/address.h"
#include "transport/channel.h"

namespace framelane {

std::shared_ptr<Writer> open_socket_writer(const Address&, const WriterOptions&, Caller&);
std::shared_ptr<Reader> open_socket_reader(const Address&, const ReaderOptions&);
std::shared_ptr<Reader> open_collector(const Address&, const ReaderOptions&, Caller&);
std::shared_ptr<Writer> open_ivshmem_writer(const Address&, const WriterOptions&, Caller&);
std::shared_ptr<Reader> open_ivshmem_reader(const Address&, const ReaderOptions&);

inline Error no_fmvk(const Address& address) {
  return Error(ErrorKind::kInvalid, "only Python opens ", address.quoted(), ". Use \"ivshmem:\".");
}

// Shares and collectors need a socket, which tells of a death at once.
inline void require_socket(const Address& address, bool is_needed) {
  if (!is_needed || address.kind == Address::Kind::kSocket) return;
  throw Error(ErrorKind::kInvalid, "lane ", address.quoted(),
              " crosses a VM boundary, where there are no shares or collectors. Relay its frames "
              "into an ordinary lane.");
}

inline std::shared_ptr<Writer> open_writer(const Address& address, const WriterOptions& options,
                                           Caller& caller) {
  require_socket(address, options.sender_name.has_value());
  if (address.kind == Address::Kind::kFmvk) throw no_fmvk(address);
  const bool has_socket = address.kind == Address::Kind::kSocket;
  return (has_socket ? open_socket_writer : open_ivshmem_writer)(address, options, caller);
}

// It attaches in the background.
inline std::shared_ptr<Reader> open_reader(const Address& address, const ReaderOptions& options,
                                           Caller& caller) {
  require_socket(address, options.share || options.collect);
  if (options.collect) return open_collector(address, options, caller);
  if (address.kind == Address::Kind::kFmvk) throw no_fmvk(address);
  const bool has_socket = address.kind == Address::Kind::kSocket;
  return (has_socket ? open_socket_reader : open_ivshmem_reader)(address, options);
}

// A lane to one peer, over a socket that is already connected.
std::shared_ptr<Writer> open_private_writer(std::string name, Channel channel, const WriterOptions&,
                                            std::function<void()> on_change);
std::shared_ptr<Reader> open_private_reader(std::string name, Channel channel, ReaderOptions,
                                            std::function<void()> on_change);

}  // namespace framelane
