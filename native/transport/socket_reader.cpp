// The reader of a socket lane: it finds writers, one after another, and takes in their blocks.
#include <fcntl.h>

#include <algorithm>
#include <map>

#include "cuda/memory.h"
#include "transport/announcement.h"
#include "transport/connector.h"
#include "transport/open.h"

namespace framelane {
namespace {

// Each keeps memory and descriptors. Further writers wait in the announcement's backlog.
constexpr size_t kMaxConnections = 16;
// A server or a client has blocks only for its calls, and must not use up the other's descriptors.
constexpr size_t kMaxPrivateBlocks = 2048;

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw Error(ErrorKind::kProtocol, parts...);
}

class SocketConnection : public Connection, public std::enable_shared_from_this<SocketConnection> {
 public:
  static std::shared_ptr<SocketConnection> create(Reader& reader, Channel channel, Received& answer,
                                                  bool is_private) {
    const Welcome* const welcome = answer.as<Welcome>();
    if (!welcome || answer.files.size() != 3) reject("the peer did not answer as a writer does");
    const int control = answer.files[0].get(), page = answer.files[1].get();
    if (!is_safe_to_map(control, sizeof(Control)) || !is_safe_to_map(page, sizeof(ReaderPage))) {
      reject("the writer's shared memory is too small, or not sealed");
    }
    try {
      checked(fcntl(answer.files[2].get(), F_SETFL, O_NONBLOCK), "fcntl");
      Shared shared{control, 0, page, 0, std::move(answer.files[2]), welcome->start, 0};
      return std::make_shared<SocketConnection>(reader, std::move(shared), std::move(channel),
                                                *welcome, is_private);
    } catch (const Error& error) {
      if (error.kind != ErrorKind::kSystem) throw;
      reject("the writer's shared memory is unusable: ", error.what());
    }
  }

  SocketConnection(Reader& reader, Shared shared, Channel channel, const Welcome& welcome,
                   bool is_private)
      : Connection(reader, std::move(shared)),
        channel_(std::move(channel)),
        is_private_(is_private) {
    const Control& control = *control_.as<Control>();
    if (control.magic != kMagic || control.version < kOldestProtocolVersion ||
        control.version > kProtocolVersion) {
      reject("the writer's shared memory has another layout");
    }
    is_on_gpu_ = welcome.flags & Welcome::kOnGpu;
    std::copy_n(welcome.gpu_uuid, gpu_uuid_.size(), gpu_uuid_.begin());
    watch_.start(channel_.fd(), [this] { hear(); });
  }

  // Not on the link thread, for which making a context is too slow.
  const Gpu* gpu() override {
    if (is_on_gpu_ && !gpu_) gpu_ = &Gpu::by_uuid(gpu_uuid_);
    return gpu_;
  }

  void hear() {
    if (!channel_) return;
    const auto keep_alive = shared_from_this();
    try {
      if (!receive_all()) return;  // A reader that asks for a missing block must not wake itself.
      reader_->wake();
    } catch (const HungUp&) {
      take_held_back_blocks();
      hang_up();
      reader_->lose(*this);
    } catch (const Error& error) {
      reader_->fail(error);
    }
  }

 private:
  struct Offer {
    AddBlock block;
    Descriptor file;
  };

  bool receive_all() {
    const uint64_t before = blocks_received_;
    size_t count = 0;
    // Bounded, so that one chatty peer cannot keep the link thread from the others.
    for (std::optional<Received> next; count < 1024 && (next = channel_.receive()); ++count) {
      handle(*next);
    }
    if (blocks_received_ > before) channel_.send(GotBlocks{blocks_received_});
    return count > 0;
  }

  void handle(Received& received) {
    if (const auto* block = received.as<AddBlock>(); block && !offers_.count(block->id)) {
      take_offer(received);
    } else if (const auto* drop = received.as<DropBlocks>()) {
      for (uint32_t i = 0; i < drop->count; ++i) {
        offers_.erase(drop->ids[i]);
        drop_block(drop->ids[i]);
      }
    } else if (received.as<HeldBackBlocks>() && received.files.size() == 1) {
      held_back_ = Channel(std::move(received.files[0]));
    } else if (received.as<Sample>() && !is_private_) {
      try {
        admit_profiler(channel_, received);
      } catch (const Error& error) {
        if (error.kind == ErrorKind::kProtocol) throw;  // The rest is no reason to stop reading.
      }
    } else if (const auto* refusal = received.as<Refusal>()) {
      throw error_of(*refusal);
    } else {
      reject("the writer sent a message out of turn");
    }
  }

  void take_offer(Received& received) {
    const AddBlock& block = *received.as<AddBlock>();
    if (received.files.size() != 1) reject("the writer sent a block without its descriptor");
    if (is_private_ && offers_.size() >= kMaxPrivateBlocks) {
      reject("the writer sent more blocks than its calls can need");
    }
    if (block.is_on_host && !is_safe_to_map(received.files[0].get(), block.size)) {
      reject("the writer sent a block that is too small, or not sealed");
    }
    if (!block.is_on_host && !is_on_gpu_) reject("the writer sent GPU memory on a host lane");
    offers_.try_emplace(block.id,
                        std::make_shared<Offer>(Offer{block, std::move(received.files[0])}));
    ++blocks_received_;
  }

  void take_held_back_blocks() try {
    std::optional<Received> next;
    for (size_t count = 0; held_back_ && count < 1024 && (next = held_back_.receive()); ++count) {
      if (next->as<AddBlock>()) take_offer(*next);
    }
  } catch (const std::exception&) {  // Its end, usually.
  }

  bool has_block(uint32_t id) override {
    if (!offers_.count(id)) hear();
    // Its peer waits for each call's blocks to be sent, and would otherwise stall a server for
    // good.
    if (is_private_ && channel_ && !offers_.count(id)) {
      reader_->fail(Error(ErrorKind::kProtocol, "a frame lies in a block that was never sent"));
    }
    return offers_.count(id);
  }

  void map_block(uint32_t id) override {
    const auto find_offer = [&] {
      const auto found = offers_.find(id);
      return found == offers_.end() ? nullptr : found->second;
    };
    std::shared_ptr<Offer> offer;
    if (const LinkLock link; !(offer = find_offer())) return;
    const auto region = map(*offer);
    const LinkLock link;
    if (find_offer() != offer) return;
    add_block(id, {region, region->address, region->size});
    offers_[id] = nullptr;
  }

  std::shared_ptr<Region> map(const Offer& offer) try {
    const int fd = offer.file.get();
    if (!offer.block.is_on_host) return GpuRegion::open(*gpu(), fd, offer.block.size, 0, false);
    return std::make_shared<HostRegion>(fd, offer.block.size, 0, false, reader_->options.edits);
  } catch (const Error& error) {
    if (error.kind != ErrorKind::kSystem && error.kind != ErrorKind::kInvalid) throw;
    reject("the writer sent a block that cannot be mapped: ", error.what());
  }

  bool lost_nothing() const override { return side_.state() == kClosed && !has_frame(); }

  std::string explain_end() const override {
    const pid_t pid = channel_.peer().pid;
    return (pid ? concat("(pid ", pid, ") ") : "") + explain_failure().value_or("died or failed");
  }

  void hang_up() {
    watch_.stop();
    channel_.close();
    held_back_.close();
  }

  void let_go() override {
    hang_up();
    offers_.clear();
  }

  Channel channel_, held_back_;
  Watch watch_;
  const bool is_private_;
  GpuUuid gpu_uuid_;
  std::atomic<const Gpu*> gpu_{nullptr};
  // A block that is mapped needs its descriptor no longer, and is null here.
  std::map<uint32_t, std::shared_ptr<Offer>> offers_;
  uint64_t blocks_received_ = 0;
};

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
    impatience_.start(10 * kMillisecond, [this] { renew_announcement(); });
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
    impatience_.stop();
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
  Timer impatience_;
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
                                            const ReaderOptions& options,
                                            std::function<void()> on_change) {
  const LinkLock link;
  const auto reader = Reader::create(std::move(name), options);
  reader->on_change = std::move(on_change);
  return open(reader, std::make_unique<PrivateReader>(*reader),
              [&](PrivateReader& transport) { transport.handshake.start(std::move(channel)); });
}

}  // namespace framelane
