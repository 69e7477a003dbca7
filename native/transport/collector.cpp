// A reader that owns an address, and reads a private lane of each writer that connects to it.
#include <list>

#include "transport/connector.h"
#include "transport/listener.h"
#include "transport/open.h"
#include "transport/socket_connection.h"

namespace framelane {
namespace {

constexpr size_t kMaxWriters = kMaxReaders;

class Collector : public ReaderTransport {
 public:
  Collector(Reader& reader, const Address& address) : reader_(reader) {
    acceptor_.emplace(
        address, std::nullopt,
        Acceptor::Owner{[this](Channel& channel, Received& first) { greet(channel, first); },
                        {},
                        [this](const Profiler& profiler) { pass_on(profiler); }});
  }

  void close() override {
    for (Handshake& handshake : handshakes_) handshake.stop();
    acceptor_.reset();
  }

 private:
  void greet(Channel& channel, Received& first) {
    if (first.as<Inquiry>()) return void(channel.send(reader_.lane_status()));
    const Introduction* const hello = first.as<Introduction>();
    if (!hello) {
      throw Error(ErrorKind::kProtocol,
                  "this address is a collector's. Send to it with Writer(connect=True).");
    }
    SenderStatus sender{};
    sender.pid = channel.peer().pid;
    sender.name = hello->name;
    sender.id = ++greeted_;
    handshakes_.remove_if([](const Handshake& handshake) { return !handshake.is_running(); });
    // One that has ended cannot try again, and keeps no more than its frames.
    const size_t limit = hello->state == kOpen ? kMaxWriters : 4 * kMaxWriters;
    if (reader_.connection_count() + handshakes_.size() >= limit) {
      if (reader_.has_ended_connection()) return;  // Reading makes room, and it tries again.
      return channel.refuse(Error(ErrorKind::kLimitExceeded, "a collector has at most ",
                                  kMaxWriters, " writers at a time"));
    }
    const auto adopt = [this, sender](Channel channel, Received answer) {
      const auto connection = SocketConnection::create(reader_, std::move(channel), answer, false);
      connection->sender = sender;
      writers_.remove_if([](const auto& writer) { return writer.expired(); });
      writers_.push_back(connection);
      reader_.adopt(connection, 0);
    };
    const auto turn_away = [this, sender](const Error& error) {
      reader_.log_dropped_writer(sender, error);
    };
    handshakes_
        .emplace_back(Handshake::Owner{reader_.join, {reader_.fd()}, adopt, turn_away}, [] {})
        .start(std::move(channel));
  }

  void pass_on(const Profiler& profiler) {
    for (const auto& writer : writers_) {
      if (const auto connection = writer.lock()) connection->pass_on(profiler);
    }
  }

  Reader& reader_;
  uint64_t greeted_ = 0;
  std::optional<Acceptor> acceptor_;
  std::list<Handshake> handshakes_;
  std::list<std::weak_ptr<SocketConnection>> writers_;
};

}  // namespace

std::shared_ptr<Reader> open_collector(const Address& address, const ReaderOptions& options,
                                       Caller& caller) {
  const auto reader = Reader::create(address.name, options);
  allow_descriptors();
  outlast_handover(caller, [&] { reader->start(std::make_unique<Collector>(*reader, address)); });
  return reader;
}

}  // namespace framelane
