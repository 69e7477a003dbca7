#include "transport/socket_connection.h"

#include <fcntl.h>

#include <algorithm>
#include <map>
#include <set>

#include "cuda/memory.h"
#include "transport/profilers.h"

namespace framelane {
namespace {

// A server or a client has blocks only for its calls, and must not use up the other's descriptors.
constexpr size_t kMaxPrivateBlocks = 2048;

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw Error(ErrorKind::kProtocol, parts...);
}

class ChannelConnection : public SocketConnection,
                          public std::enable_shared_from_this<ChannelConnection> {
 public:
  static std::shared_ptr<SocketConnection> create(Reader& reader, Channel channel, Received& answer,
                                                  bool is_private) {
    const Welcome* const welcome = answer.as<Welcome>();
    const bool is_member = reader.join.has_share();
    if (!welcome || answer.files.size() != 3u + is_member) {
      reject("the peer did not answer as a writer does");
    }
    const int control = answer.files[0].get(), page = answer.files[1].get();
    const int lane = is_member ? answer.files[3].get() : -1;
    if (!is_safe_to_map(control, sizeof(Control)) ||
        !is_safe_to_map(page, is_member ? sizeof(MemberPage) : sizeof(ReaderPage)) ||
        (is_member && !is_safe_to_map(lane, sizeof(Control)))) {
      reject("the writer's shared memory is too small, or not sealed");
    }
    try {
      checked(fcntl(answer.files[2].get(), F_SETFL, O_NONBLOCK), "fcntl");
      Shared shared{control, 0, page, 0, std::move(answer.files[2]), welcome->start, 0, lane};
      return std::make_shared<ChannelConnection>(reader, std::move(shared), std::move(channel),
                                                 *welcome, is_private);
    } catch (const Error& error) {
      if (error.kind != ErrorKind::kSystem) throw;
      reject("the writer's shared memory is unusable: ", error.what());
    }
  }

  ChannelConnection(Reader& reader, Shared shared, Channel channel, const Welcome& welcome,
                    bool is_private)
      : SocketConnection(reader, std::move(shared)),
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

  void hear() override {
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
      reader_->reject(*this, error);
    }
  }

  void pass_on(const Profiler& profiler) override {
    pass_profiler_on(profiler, channel_, profilers_);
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
      admit_passed_profiler(channel_, received);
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
    // A private lane's writer sends each block first, so waiting would only stall a server.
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
    const ReaderOptions& options = reader_->options;
    const bool writable = options.edits_in_place();
    if (!offer.block.is_on_host) return GpuRegion::open(*gpu(), fd, offer.block.size, 0, writable);
    return std::make_shared<HostRegion>(fd, offer.block.size, 0, writable,
                                        writable ? Edits::kNone : options.edits);
  } catch (const Error& error) {
    if (error.kind != ErrorKind::kSystem && error.kind != ErrorKind::kInvalid) throw;
    reject("the writer sent a block that cannot be mapped: ", error.what());
  }

  bool lost_nothing() const override {
    return (side_.state() == kClosed || is_lane_closed()) && !has_frame();
  }

  // If it cannot be sent, earlier ones are waiting, or the writer looks within a second.
  void report_progress() override try {
    if (channel_) channel_.send(Progress{});
  } catch (const std::exception&) {
  }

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
  std::set<uint64_t> profilers_;
};

}  // namespace

std::shared_ptr<SocketConnection> SocketConnection::create(Reader& reader, Channel channel,
                                                           Received& answer, bool is_private) {
  return ChannelConnection::create(reader, std::move(channel), answer, is_private);
}

}  // namespace framelane
