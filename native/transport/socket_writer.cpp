// The writer of a socket lane: it lets readers in, keeps them supplied with blocks, and forgets
// them.
#include <algorithm>
#include <map>
#include <set>

#include "transport/announcement.h"
#include "transport/block_sender.h"
#include "transport/connector.h"
#include "transport/open.h"

namespace framelane {
namespace {

Error out_of_turn() { return Error(ErrorKind::kProtocol, "the peer sent a message out of turn"); }

class SocketWriter : public WriterTransport {
 public:
  SocketWriter(Writer& writer, Descriptor control)
      : WriterTransport(writer), control_(std::move(control)) {}

  void listen(const Address& address) {
    acceptor_.emplace(
        address, writer_.options.group,
        Acceptor::Owner{[this](Channel& channel, Received& first) { greet(channel, first); },
                        [this] { writer_.wake(); },
                        [this](const Profiler& profiler) { pass_on(profiler); }});
  }

  void invite(std::vector<WaitingReader> readers) {
    for (WaitingReader& reader : readers) {
      try {
        if (reader.channel) {
          admit(reader.channel, reader.join, -1);
        } else {
          absent_.push_back(std::move(reader));
          watches_commits = true;
        }
      } catch (const Error&) {  // It connects by itself, and counts what it has missed.
      }
    }
  }

  void connect_to_collector(const Address& address) {
    collector_path_ = address.path;
    const auto on_answer = [this](Channel channel, Received answer) {
      const Join* const join = answer.as<Join>();
      if (!join || !join->is_fifo() || join->has_share()) throw out_of_turn();
      admit(channel, *join, epoll_in(answer));
      if (attached_.empty()) connector_->retry_later();
    };
    connector_.emplace(
        address.path,
        Handshake::Owner{introduction(kOpen), {}, on_answer, [this](const Error& error) {
                           writer_.fail(error);
                         }});
    connector_->start();
    if (!writer_.is_open()) throw writer_.ending();
  }

  void await_only_reader(Channel channel) {
    only_reader_ = std::move(channel);
    only_watch_.start(only_reader_.fd(), [this] { hear_only_reader(); });
  }

  void blocks_changed() override {
    if (attached_.empty()) return;
    const BlockList blocks = writer_.blocks();
    for (auto& entry : attached_) supply(entry.second, blocks);
  }

  void before_commit(const Record& record, Slot, Slot, uint64_t) override {
    std::lock_guard lock(absent_lock_);
    for (const WaitingReader& reader : absent_) {
      // A latest reader may yet join, and get this one.
      reader.count_missed(record.seq - (reader.join.mode == Mode::kLatest));
    }
  }

  std::optional<std::string> shortage() const override {
    return acceptor_ ? acceptor_->shortage() : std::nullopt;
  }

  void before_clean_end(uint64_t) override { tell_of_clean_close(followers_); }

  void stop_admitting() override {
    if (acceptor_) followers_ = acceptor_->take_followers();  // How it ends is not yet known.
    acceptor_.reset();
    connector_.reset();
    only_watch_.stop();
    only_reader_.close();
  }

  void close() override {
    followers_.clear();
    retry_.stop();
    if (!collector_path_.empty() && attached_.empty() && !writer_.is_inherited()) take_leave();
    attached_.clear();
    if (!writer_.is_inherited()) {
      for (const WaitingReader& reader : absent_) reader.count_missed(writer_.committed());
    }
    absent_.clear();
    control_.close();
  }

 private:
  struct Attached {
    Attached(uint32_t id, const Join& join, Channel connected)
        : id(id), join(join), channel(std::move(connected)), blocks(channel, join.is_fifo()) {}

    uint32_t id;
    Join join;
    Channel channel;
    BlockSender blocks;
    Watch watch;
    bool owes_join = false;  // It was invited, and its epoll is still to come.
    std::set<uint64_t> profilers;
  };

  Introduction introduction(LaneState state) const {
    Introduction hello{state, {}};
    hello.name.assign(*writer_.options.sender_name);
    return hello;
  }

  // A collector that has not answered yet is handed the ended lane, which needs no reply from it.
  void take_leave() {
    try {
      if (auto channel = Channel::connect(collector_path_);
          channel && channel->send(introduction(kClosed))) {
        admit(*channel, Join{0, 0, 0, 0, Mode::kFifo, kMaxDepth, 2, 0, {"collector"}, {}}, -1);
      }
    } catch (const Error&) {  // It would not have admitted us earlier either.
    }
    if (!attached_.empty()) return;
    const uint64_t lost = writer_.uncollected();
    if (lost > 0) {
      log_warning(concat("lane \"", writer_.name, "\" lost ", lost,
                         " frames: their collector left, and this writer closed before the next"));
    } else if (last_id_ == 0) {
      log_warning(concat("a writer of lane \"", writer_.name,
                         "\" closed before there was a collector, which will not count it"));
    }
  }

  void greet(Channel& channel, Received& first) {
    if (first.as<Introduction>()) {
      throw Error(ErrorKind::kProtocol, "this address is another writer's, and no collector's");
    }
    if (first.as<Inquiry>()) return void(channel.send(writer_.status()));
    if (first.as<ServiceMessage>()) {
      throw Error(ErrorKind::kProtocol, "this is a lane. Read it with a Reader.");
    }
    const Join* const join = first.as<Join>();
    if (!join) throw out_of_turn();
    const auto is_invited = [&](const auto& entry) {
      return entry.second.join.token == join->token;
    };
    // After a GPU fault, a reader that reconnects would join and leave without pause.
    if (!writer_.is_open() || std::any_of(attached_.begin(), attached_.end(), is_invited)) return;
    admit(channel, *join, epoll_in(first));
  }

  static int epoll_in(const Received& join) {
    if (join.files.size() == 1) return join.files[0].get();
    throw Error(ErrorKind::kProtocol, "the peer sent a malformed request to join");
  }

  void connect(uint32_t id, int epoll_fd) try {
    writer_.connect_reader(id, epoll_fd);
  } catch (const Error& error) {
    if (error.kind != ErrorKind::kSystem) throw;
    throw Error(ErrorKind::kProtocol, "the peer sent a descriptor that is not an epoll");
  }

  // With an `epoll_fd` of -1 the reader has yet to speak.
  void admit(Channel& channel, Join join, int epoll_fd) {
    if (attached_.size() >= kMaxReaders) {
      return channel.refuse(
          Error(ErrorKind::kLimitExceeded, "a lane has at most ", kMaxReaders,
                " readers. Close one, or relay the frames through a second lane."));
    }
    if (channel.peer().pid != 0) join.pid = channel.peer().pid;
    const bool is_member = join.has_share();
    const Descriptor page =
        create_memory_file(is_member ? sizeof(MemberPage) : sizeof(ReaderPage), "page");
    const Descriptor own_control =
        is_member ? create_memory_file(sizeof(Control), "control") : Descriptor();
    const Descriptor bell = writer_.create_bell();
    const uint32_t id = ++last_id_;
    Welcome welcome{};
    Descriptor readers_bell = Bell::create();
    try {
      welcome.start =
          writer_.add_reader({id, join, page.get(), 0, std::move(readers_bell), channel.fd(),
                              nullptr, 0, false, own_control.get(), channel.peer().pid});
    } catch (const Error& error) {
      if (error.kind != ErrorKind::kLimitExceeded || !is_member) throw;
      return channel.refuse(error);
    }
    try {
      std::vector<int> files{control_.get(), page.get(), bell.get()};
      if (is_member) {
        forbid_new_writers(own_control.get());
        files.push_back(std::exchange(files[0], own_control.get()));
      }
      if (epoll_fd >= 0) connect(id, epoll_fd);
      if (const Gpu* gpu = writer_.options.gpu) {
        welcome.flags |= Welcome::kOnGpu;
        std::copy(gpu->uuid.begin(), gpu->uuid.end(), welcome.gpu_uuid);
      }
      if (stop_counting_missed(join.token, welcome.start))
        welcome.flags |= Welcome::kCountedMissedFrames;
      if (!channel.send(welcome, files)) {
        return writer_.remove_reader(id);
      }
      Attached& reader = attached_.try_emplace(id, id, join, std::move(channel)).first->second;
      reader.owes_join = epoll_fd < 0;
      reader.watch.start(reader.channel.fd(), [this, &reader] { hear(reader); });
      supply(reader, writer_.blocks());
    } catch (...) {
      writer_.remove_reader(id);
      attached_.erase(id);
      throw;
    }
    writer_.list_reader(id);
  }

  bool stop_counting_missed(uint64_t token, uint64_t frames) {
    std::lock_guard lock(absent_lock_);
    const auto is_it = [&](const WaitingReader& reader) { return reader.join.token == token; };
    const auto found = std::find_if(absent_.begin(), absent_.end(), is_it);
    if (found == absent_.end()) return false;
    found->count_missed(frames);
    absent_.erase(found);
    return true;
  }

  void supply(Attached& reader, const BlockList& blocks) {
    const bool has_all = reader.blocks.update(blocks);
    writer_.note_missing_blocks(reader.id, reader.join.is_fifo() && !has_all);
    if (reader.blocks.is_socket_full() && !retry_.is_running()) {
      retry_.start(20 * kMillisecond, [this] { blocks_changed(); });
    }
  }

  void hear(Attached& reader) {
    try {
      std::optional<Received> received = reader.channel.receive();
      if (!received) return;
      if (received->as<Join>() && std::exchange(reader.owes_join, false)) {
        return connect(reader.id, epoll_in(*received));
      }
      if (received->as<Progress>()) return writer_.attend_to_shares();
      if (received->as<Sample>() && !collector_path_.empty()) {
        return admit_passed_profiler(reader.channel, *received);
      }
      if (!received->as<GotBlocks>()) throw out_of_turn();
      reader.blocks.confirm(received->as<GotBlocks>()->total);
      supply(reader, writer_.blocks());
    } catch (const HungUp&) {
      // The writer hangs up by itself on a reader whose page makes no sense.
      remove(reader, writer_.is_faulty(reader.id)
                         ? "its shared page holds an impossible cursor or log"
                         : "");
    } catch (const Error& error) {
      remove(reader, error.what());
    }
  }

  void remove(Attached& reader, const std::string& offence) {
    if (!offence.empty()) {
      log_warning(concat("lane \"", writer_.name, "\" dropped reader \"", reader.join.name.view(),
                         "\" (pid ", reader.join.pid, "): ", offence));
      reader.channel.refuse(
          Error(ErrorKind::kProtocol, "the writer dropped this reader: ", offence));
    }
    const uint32_t id = reader.id;
    writer_.remove_reader(id);
    attached_.erase(id);
    if (connector_) connector_->start();
  }

  void pass_on(const Profiler& profiler) {
    for (auto& [id, reader] : attached_) {
      pass_profiler_on(profiler, reader.channel, reader.profilers);
    }
  }

  void hear_only_reader() {
    try {
      std::optional<Received> first = only_reader_.receive();
      if (!first) return;
      only_watch_.stop();
      greet(only_reader_, *first);
    } catch (const std::exception&) {
    }
    if (attached_.empty()) writer_.close("its reader did not join");
  }

  Descriptor control_;
  std::optional<Acceptor> acceptor_;
  std::vector<Channel> followers_;
  std::optional<Connector> connector_;
  std::string collector_path_;
  Channel only_reader_;
  Watch only_watch_;
  std::map<uint32_t, Attached> attached_;
  uint32_t last_id_ = 0;
  Timer retry_;
  SpinLock absent_lock_;
  std::vector<WaitingReader> absent_;
};

// Needs the link lock.
template <class Prepare>
std::shared_ptr<Writer> open(std::string name, const WriterOptions& options, Prepare prepare) {
  Descriptor control;
  const auto writer = Writer::create(std::move(name), options, control);
  auto owned = std::make_unique<SocketWriter>(*writer, std::move(control));
  SocketWriter& transport = *owned;
  writer->start(std::move(owned));
  try {
    prepare(transport);
  } catch (...) {
    writer->close("it could not open");
    throw;
  }
  return writer;
}

}  // namespace

std::shared_ptr<Writer> open_socket_writer(const Address& address, const WriterOptions& options,
                                           Caller& caller) {
  if (options.sender_name) {
    require_name(*options.sender_name, "a writer's name");
    if (options.group) {
      throw Error(ErrorKind::kInvalid,
                  "a writer that connects has no readers of its own, and so no group");
    }
    const LinkLock link;
    require_link_thread();
    return open(address.name, options,
                [&](SocketWriter& transport) { transport.connect_to_collector(address); });
  }
  std::shared_ptr<Writer> writer;
  outlast_handover(caller, [&] {
    writer = open(address.name, options, [&](SocketWriter& transport) {
      transport.listen(address);
      transport.invite(find_waiting_readers(address, options.group));
    });
  });
  return writer;
}

std::shared_ptr<Writer> open_private_writer(std::string name, Channel channel,
                                            const WriterOptions& options,
                                            std::function<void()> on_change) {
  const LinkLock link;
  const auto writer = open(std::move(name), options, [&](SocketWriter& transport) {
    transport.await_only_reader(std::move(channel));
  });
  writer->on_change = std::move(on_change);
  return writer;
}

}  // namespace framelane
