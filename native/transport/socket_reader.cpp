// The reader of a socket lane: it finds writers, one after another.
#include "transport/announcement.h"
#include "transport/connector.h"
#include "transport/open.h"
#include "transport/socket_connection.h"

namespace framelane {
namespace {

// Each keeps memory and descriptors. Further writers wait in the announcement's backlog.
constexpr size_t kMaxConnections = 16;

Handshake::Owner joining(Reader& reader, std::function<void(Channel, Received)> on_answer) {
  return {reader.join, {reader.fd()}, std::move(on_answer), [&reader](const Error& error) {
            reader.fail(error);
          }};
}

class SocketReader : public ReaderTransport {
 public:
  SocketReader(Reader& reader, const Address& address)
      : reader_(reader),
        address_(address),
        connector_(
            address.path,
            joining(reader, [this](Channel channel,
                                   Received answer) { take_answer(std::move(channel), answer); }),
            [this] { note_nobody(); }),
        invitation_(
            joining(reader, [this](Channel channel,
                                   Received answer) { take_invited(std::move(channel), answer); }),
            [this] { take_invitations(kMaxConnections); }) {}

  void start() {
    connector_.start();
    if (reader_.options.reconnect) renew_announcement();
    // A writer that does not answer may be about to be killed and replaced.
    late_announcement_.start(10 * kMillisecond, [this] { renew_announcement(); });
  }

  void connection_ended() override {
    take_invitations(kMaxConnections);
    const bool has_room = reader_.connection_count() < kMaxConnections;
    const bool has_writer = found_ || reader_.has_live_connection();
    if (wants_writers_ && has_room && !has_writer && !connector_.is_looking()) connector_.start();
  }

  bool finds_nobody() const override {
    return connector_.finds_nobody() && !invitation_.is_running();
  }
  std::string explain_wait() const override { return connector_.explain_wait("writer"); }

  void close() override {
    wants_writers_ = false;
    late_announcement_.stop();
    connector_.stop();
    invitation_.stop();
    invitations_.stop();
    announcement_.reset();
  }

 private:
  void note_nobody() {
    // A writer that has opened since we looked has not seen it.
    if (renew_announcement()) connector_.start();
  }

  // Whether it made a new one. A folder may appear, or be emptied, at any time.
  bool renew_announcement() {
    if (is_taking_) return false;
    const bool is_in_place = announcement_ && announcement_->is_in_place();
    if (!wants_writers_ || (is_in_place && !announcement_->is_fallback)) return false;
    if (!is_in_place) {
      take_invitations(SIZE_MAX);
      invitations_.stop();
      announcement_.reset();
    }
    auto made = wants_writers_ ? Announcement::make(address_, reader_.join, is_in_place) : nullptr;
    if (!made) return false;
    if (announcement_) announcement_->refuse_more();
    take_invitations(SIZE_MAX);
    if (!wants_writers_) return false;
    invitations_.stop();
    announcement_ = std::move(made);
    take_invitations(kMaxConnections);
    return wants_writers_ && !reader_.has_live_connection();
  }

  // One at a time, which keeps the writers in their order.
  void take_invitations(size_t max_connections) try {
    if (is_taking_) return;
    is_taking_ = true;
    invitations_.stop();
    for (invitation_.poll(); announcement_ && !invitation_.is_running(); invitation_.poll()) {
      if (!found_ && reader_.connection_count() >= max_connections) break;
      reader_.count_missed(announcement_->take_missed_frames());
      std::optional<Channel> writer = announcement_->accept();
      if (!writer) {
        invitations_.start(announcement_->fd(), [this] { take_invitations(kMaxConnections); });
        break;
      }
      invitation_.start(std::move(*writer));
    }
    is_taking_ = false;
    attach(std::move(found_), missed_of_found_);
  } catch (const Error& error) {
    reader_.fail(error);
  }

  // A reader that was paused may have answers from several writers. Their epochs give the order.
  void take_answer(Channel channel, Received& answer) {
    found_ = SocketConnection::create(reader_, std::move(channel), answer, false);
    const Welcome& welcome = *answer.as<Welcome>();
    const bool missed_start =
        found_->epoch > opened_ns_ && !(welcome.flags & Welcome::kCountedMissedFrames);
    missed_of_found_ = missed_start ? welcome.start : 0;
    if (is_ordering_) return;
    take_invitations(SIZE_MAX);
    renew_announcement();
  }

  void take_invited(Channel channel, Received& answer) {
    auto invited = SocketConnection::create(reader_, std::move(channel), answer, false);
    is_ordering_ = true;
    connector_.poll();
    is_ordering_ = false;
    if (found_ && found_->epoch < invited->epoch) attach(std::move(found_), missed_of_found_);
    attach(std::move(invited), 0);
    take_invitations(kMaxConnections);
  }

  // `missed` frames came before its first, and were due to this reader.
  void attach(const std::shared_ptr<SocketConnection> connection, uint64_t missed) {
    if (!connection || !wants_writers_) return;
    reader_.adopt(connection, missed);
    if (!reader_.options.reconnect) return close();
    connection->hear();  // It may have come and gone already.
    if (reader_.has_live_connection()) connector_.stop();
  }

  Reader& reader_;
  const Address address_;
  const uint64_t opened_ns_ = now_ns(CLOCK_REALTIME);  // As is the epoch of a writer.
  Connector connector_;
  Timer late_announcement_;
  std::unique_ptr<Announcement> announcement_;
  Watch invitations_;
  Handshake invitation_;
  // The connector's writer, until its place among those that invited us is known.
  std::shared_ptr<SocketConnection> found_;
  uint64_t missed_of_found_ = 0;
  bool wants_writers_ = true, is_taking_ = false, is_ordering_ = false;
};

class PrivateReader : public ReaderTransport {
 public:
  explicit PrivateReader(Reader& reader)
      : handshake(
            joining(reader,
                    [&reader](Channel channel, Received answer) {
                      reader.adopt(
                          SocketConnection::create(reader, std::move(channel), answer, true), 0);
                    }),
            [&reader] {
              reader.fail(Error(ErrorKind::kPeerDied, "the other end left during the handshake"));
            }) {}

  bool finds_nobody() const override { return false; }
  void close() override { handshake.stop(); }

  Handshake handshake;
};

template <class Transport, class Start>
std::shared_ptr<Reader> open(std::shared_ptr<Reader> reader, std::unique_ptr<Transport> owned,
                             Start start) {
  Transport& transport = *owned;
  reader->start(std::move(owned));
  try {
    start(transport);
  } catch (const Error& error) {
    reader->fail(error);
  }
  return reader;
}

}  // namespace

std::shared_ptr<Reader> open_socket_reader(const Address& address, const ReaderOptions& options) {
  const LinkLock link;
  const auto reader = Reader::create(address.name, options);
  return open(reader, std::make_unique<SocketReader>(*reader, address),
              [](SocketReader& transport) { transport.start(); });
}

std::shared_ptr<Reader> open_private_reader(std::string name, Channel channel,
                                            ReaderOptions options,
                                            std::function<void()> on_change) {
  const LinkLock link;
  options.is_private = true;
  const auto reader = Reader::create(std::move(name), options);
  reader->on_change = std::move(on_change);
  return open(reader, std::make_unique<PrivateReader>(*reader),
              [&](PrivateReader& transport) { transport.handshake.start(std::move(channel)); });
}

}  // namespace framelane
