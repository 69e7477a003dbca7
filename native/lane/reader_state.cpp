// What a reader does off the per-frame path: its start, its writers, its statistics and its end.
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "lane/reader.h"

namespace framelane {
namespace {

// So that a connect_timeout of 0 finds a writer that is there.
constexpr int64_t kHandshakeGraceNs = 250 * kMillisecond;

void require_within(const char* name, int64_t value, int64_t lowest, int64_t highest) {
  if (lowest <= value && value <= highest) return;
  throw Error(ErrorKind::kInvalid, name, " must be ", lowest, " to ", highest, ", not ", value);
}

Join join_for(const ReaderOptions& options) {
  require_name(options.name, "a reader's name");
  require_within("depth", options.depth, 1, kMaxDepth);
  require_within("max_held", options.max_held, 2, kMaxHeld);
  require_within("latency_us", options.latency_us, 0, 1'000'000'000'000);
  if ((options.share || options.collect) && options.mode != Mode::kFifo) {
    throw Error(ErrorKind::kInvalid,
                "shares and collectors lose no frame, so their mode is \"fifo\"");
  }
  if (options.collect && options.share) {
    throw Error(ErrorKind::kInvalid,
                "a collector is the only reader of its writers, and has no share");
  }
  if (options.collect.value_or(0) != 0 && options.reconnect) {
    throw Error(ErrorKind::kInvalid,
                "a collector cannot both end after so many writers and reconnect. Leave one out.");
  }
  if (options.collect) require_within("collect", *options.collect, 0, INT32_MAX);
  if (options.share) require_name(*options.share, "a share's name");
  if (options.share && options.share->size() > kMaxShareNameSize) {
    throw Error(ErrorKind::kInvalid, "a share's name takes at most ", kMaxShareNameSize, " bytes");
  }
  Join join{};
  join.share.assign(options.share.value_or(""));
  join.token = random_token();
  join.pid = getpid();
  join.latency_us = options.latency_us;
  join.mode = options.mode;
  join.depth = options.depth;
  join.max_held = options.max_held;
  join.name.assign(options.name);
  return join;
}

size_t page_size(const Connection::Shared& shared) {
  if (shared.grant) return sizeof(Seat);
  return shared.lane_control_fd >= 0 ? sizeof(MemberPage) : sizeof(ReaderPage);
}

}  // namespace

Connection::Connection(Reader& reader, Shared shared)
    : reader_(reader.shared_from_this()),
      control_(shared.control_fd, sizeof(Control), shared.control_offset, false),
      page_(shared.page_fd, page_size(shared), shared.page_offset, true),
      side_(control_.as<Control>(), page_.as<ReaderPage>(), reader.join.is_fifo(),
            reader.join.max_held, shared.start, reader.join.window()),
      writer_bell_(std::move(shared.writer_bell)),
      start_(shared.start),
      grant_(shared.grant) {
  epoch = load_relaxed(control_.as<Control>()->epoch);
  if (shared.lane_control_fd < 0) return;
  lane_control_.emplace(shared.lane_control_fd, sizeof(Control), 0, false);
  side_.watch_writer_in(lane_control_->as<Control>());
}

void Connection::add_block(uint32_t id, MappedBlock block) {
  std::lock_guard lock(reader_->lock_);
  if (!is_detached_) blocks_.try_emplace(id, std::move(block));
}

void Connection::drop_block(uint32_t id) {
  decltype(blocks_)::node_type dropped;  // It is unmapped after the lock.
  std::lock_guard lock(reader_->lock_);
  dropped = blocks_.extract(id);
}

std::optional<std::string> Connection::explain_failure() const {
  std::string cause = printable(side_.cause());
  cause.erase(cause.find_last_not_of('.') + 1);
  return cause.empty() ? std::nullopt : std::optional("failed: " + cause);
}

uint64_t Connection::unread() const {
  const uint64_t head = side_.head();
  return head > side_.cursor() && !is_revoked() ? head - side_.cursor() : 0;
}

std::shared_ptr<Reader> Reader::create(std::string lane, const ReaderOptions& options) {
  return std::shared_ptr<Reader>(new Reader(std::move(lane), options));
}

Reader::Reader(std::string lane, const ReaderOptions& options)
    : lane(std::move(lane)),
      options(options),
      join(join_for(options)),
      reads_all_(options.share || options.collect),
      waiter_(options.spin_ns) {}

void Reader::start(std::unique_ptr<ReaderTransport> transport) {
  require_link_thread();
  transport_ = std::move(transport);
  add_resident(shared_from_this());
}

void Reader::adopt(std::shared_ptr<Connection> connection, uint64_t missed) {
  while (join.mode == Mode::kLatest && !connections_.empty()) forget(*connections_.front());
  count_missed(missed);
  waiter_.expect_gpu(connection->is_on_gpu_ || options.feeds_gpu);
  connection->missed_ = std::exchange(missed_, 0);
  has_had_writer_ = true;
  {
    std::lock_guard lock(lock_);
    connections_.push_back(std::move(connection));
  }
  waiter_.nudge();
  if (on_change) on_change();
}

void Reader::count_missed(uint64_t frames) {
  missed_ += frames;
  dropped_before_ += frames;
}

void Reader::lose(Connection& connection) {
  connection.has_hung_up_ = true;
  if (options.collect && !connection.has_frame()) finish(connection);
  if (options.reconnect && !connection.is_detached_) {
    if (!connection.has_frame()) forget(connection);
    transport_->connection_ended();
  }
  waiter_.nudge();
}

void Reader::reject(Connection& connection, const Error& error) {
  if (!options.collect || error.kind != ErrorKind::kProtocol) return fail(error);
  if (connection.is_detached_) return;
  const SenderStatus sender = connection.sender;
  log_dropped_writer(sender, error);
  forget(connection);
  count_ended_writer(sender.name.view(), "broke the protocol");
}

void Reader::log_dropped_writer(const SenderStatus& sender, const Error& error) const {
  log_warning(concat("lane \"", lane, "\" dropped writer \"", sender.name.view(), "\" (pid ",
                     sender.pid, "): ", error.what()));
}

void Reader::count_ended_writer(std::string_view name, const std::optional<std::string>& failure) {
  ++writers_ended_;
  if (failure && writers_failed_++ == 0) first_failure_ = concat("\"", name, "\" ", *failure);
  const uint64_t awaited = *options.collect;
  if (awaited == 0 || writers_ended_ < awaited || !connections_.empty()) return;
  if (writers_failed_ == 0) return end(end_of_stream());
  end(Error(ErrorKind::kPeerDied, writers_failed_, " of the ", writers_ended_,
            " writers of lane \"", lane, "\" did not close it. The first was ", first_failure_));
}

Error Reader::end_of_stream() const {
  const char* who = options.collect ? "every writer" : "the writer";
  return Error(ErrorKind::kEndOfStream, who, " closed lane \"", lane, "\"");
}

bool Reader::has_live_connection() const {
  return std::any_of(connections_.begin(), connections_.end(),
                     [](const auto& connection) { return !connection->has_hung_up_; });
}

// `connection` has ended, and holds no frame that can still be read.
void Reader::finish(Connection& connection) {
  const LinkLock link;
  if (connection.is_detached_) return;
  if (options.collect) {
    const SenderStatus sender = connection.sender;
    const auto failure =
        connection.lost_nothing() ? std::nullopt : std::optional(connection.explain_end());
    forget(connection);
    count_ended_writer(sender.name.view(), failure);
  } else if (options.reconnect) {
    forget(connection);
    transport_->connection_ended();
  } else if (connection.lost_nothing()) {
    end(end_of_stream());
  } else {
    end(Error(ErrorKind::kPeerDied, "the writer of lane \"", lane, "\" ", connection.explain_end(),
              ". Pass reconnect=True to go on after that."));
  }
}

// The marks stay as they are in the writer's eyes, which keeps the views valid from here on.
void Reader::forget(Connection& connection) {
  std::shared_ptr<Connection> keep_alive;
  decltype(connection.blocks_) blocks;
  {
    std::lock_guard lock(lock_);
    const auto is_it = [&](const auto& entry) { return entry.get() == &connection; };
    const auto place = std::find_if(connections_.begin(), connections_.end(), is_it);
    keep_alive = *place;
    const auto successor = connections_.erase(place);
    // In a region, the next grant tells what was lost.
    const uint64_t unread = ending_ || connection.is_revocable() ? 0 : connection.unread();
    (successor == connections_.end() ? missed_ : (*successor)->missed_) +=
        connection.missed_ + unread;
    const ReaderSide& side = connection.side_;
    received_before_ += side.received();
    if (options.collect && !birth_.inherited()) {
      latencies_before_.add(side.latencies());
      newest_before_ns_ = std::max(newest_before_ns_, connection.newest_frame_ns());
    }
    dropped_before_ +=
        side.cursor() - connection.start_ - side.received() + connection.skipped_since_;
    dropped_before_ += unread;
    connection.is_detached_ = connection.has_hung_up_ = true;
    blocks.swap(connection.blocks_);
  }
  connection.page_.discard();
  connection.control_.discard();
  if (connection.lane_control_) connection.lane_control_->discard();
  connection.writer_bell_.close();
  connection.let_go();
  waiter_.nudge();
}

// A living writer keeps its unread frames for the next collector, and one that has gone cannot.
void Reader::count_abandoned() {
  uint64_t lost = 0;
  for (const auto& connection : connections_)
    lost += connection->has_ended() ? connection->unread() : 0;
  dropped_before_ += lost;
  if (lost > 0)
    log_warning(concat(title(), " closed with ", lost, " unread frames of writers that had ended"));
}

bool Reader::has_ended_connection() const {
  return std::any_of(connections_.begin(), connections_.end(),
                     [](const auto& connection) { return connection->has_ended(); });
}

void Reader::end(const Error& error) {
  const auto keep_alive = shared_from_this();
  {
    std::lock_guard lock(lock_);
    const bool had_ended = ending_.has_value();
    if (!had_ended || error.kind == ErrorKind::kClosed) ending_ = error;
    if (had_ended) return;
  }
  if (options.collect && !birth_.inherited()) count_abandoned();
  while (!connections_.empty()) forget(*connections_.front());
  transport_->close();
  waiter_.close();
  copies_->close();
  remove_resident(this);
  if (on_change && !birth_.inherited()) on_change();
}

void Reader::fail(const Error& error) {
  end(Error(error.kind, "lane \"", lane, "\": ", error.what()));
}

void Reader::close() {
  if (birth_.inherited()) return;
  const LinkLock link;
  end(Error(ErrorKind::kClosed, title(), " is closed"));
}

void Reader::abandon() { end(*ending()); }

std::optional<Error> Reader::ending() {
  if (birth_.inherited()) {
    return Error(ErrorKind::kClosed, title(),
                 " belongs to the process that this one forked from. Open a Reader after forking.");
  }
  std::lock_guard lock(lock_);
  return ending_;
}

std::string Reader::title() const {
  return concat("reader \"", options.name, "\" of lane \"", lane, "\"");
}

void Reader::wait_for_writer(Wait& wait) {
  Wait grace(wait.caller, kHandshakeGraceNs);
  wait.never_poll();
  grace.never_poll();
  for (bool is_late = false, is_over = false;;) {
    const uint64_t nudges = waiter_.nudges();
    {
      const LinkLock link;
      if (const auto error = ending()) throw *error;
      if (has_had_writer_ || options.collect) break;
      if (is_over || (is_late && transport_->finds_nobody())) {
        throw Error(ErrorKind::kTimeout, "could not join lane \"", lane, "\" within ",
                    static_cast<double>(wait.timeout_ns) / kSecond,
                    " s: ", transport_->explain_wait());
      }
    }
    const auto has_news = [&] { return waiter_.nudges() != nudges; };
    if (!(is_late ? grace : wait).until(waiter_, nullptr, has_news)) {
      is_over = std::exchange(is_late, true);
    }
  }
  run_slowly(wait.caller, [&] { gpu(); });
}

const Gpu* Reader::gpu() {
  std::unique_lock lock(lock_);
  const auto first = connections_.empty() ? nullptr : connections_.front();
  lock.unlock();
  return first ? first->gpu() : nullptr;
}

uint64_t Reader::held() {
  if (birth_.inherited()) return 0;
  std::lock_guard lock(lock_);
  return taken_ - released_;
}

bool Reader::is_capped() {
  if (birth_.inherited()) return false;
  std::lock_guard lock(lock_);
  return std::any_of(connections_.begin(), connections_.end(),
                     [](const auto& connection) { return connection->side_.lane_is_capped(); });
}

ReaderStatus Reader::status() {
  ReaderStatus status{};
  status.join = join;
  status.held = held();
  const LinkLock link;
  status.received = received_before_;
  status.dropped = dropped_before_;
  status.writers = options.collect ? connections_.size() : 0;
  status.writers_ended = writers_ended_;
  status.writers_failed = writers_failed_;
  for (const auto& connection : connections_) {
    status.is_attached |= connection->is_live();
    std::lock_guard lock(lock_);
    const ReaderSide& side = connection->side_;
    const uint64_t unread = connection->unread(), cursor = side.cursor();
    status.received += side.received();
    status.dropped += cursor - connection->start_ - side.received() + connection->skipped_since_;
    status.unread += unread;
    status.owed += options.share ? unread + connection->duties_ : 0;
    if (connection == connections_.front()) status.latency_ns = side.latency_ns();
    if (unread == 0) continue;
    const uint64_t since =
        oldest_unread_ns(*connection->control_.as<Control>(), cursor + unread, cursor);
    const int64_t behind = now_ns() - since - connection->clock_offset_ns();
    status.behind_ns = std::max(status.behind_ns, behind);
  }
  return status;
}

int64_t Connection::newest_frame_ns() const {
  const uint64_t head = side_.head();
  return head == 0 ? 0 : newest_published_ns(*control_.as<Control>(), head);
}

Status Reader::lane_status() {
  const LinkLock link;
  Status lane_status{{}, {status()}};
  WriterStatus& sum = lane_status.writer;
  ReaderStatus& own = lane_status.readers[0];
  own.join.token = 0;
  sum.is_collector = true;
  sum.pid = join.pid;
  sum.epoch = join.token >> 1;
  sum.gpu_ordinal = -1;
  sum.frames = own.received + own.dropped + own.unread;
  sum.name.assign(lane);
  std::lock_guard lock(lock_);
  own.latencies = latencies_before_;
  int64_t newest_ns = newest_before_ns_;
  for (const auto& connection : connections_) {
    own.latencies.add(connection->side_.latencies());
    newest_ns = std::max(newest_ns, connection->newest_frame_ns());
    SenderStatus& sender = lane_status.senders.emplace_back(connection->sender);
    sender.frames = connection->side_.head();
    sender.unread = connection->unread();
    for (const auto& [id, block] : connection->blocks_) {
      sum.pool_bytes += block.size;
      if (block.region->gpu) sum.gpu_ordinal = block.region->gpu->ordinal;
    }
  }
  sum.idle_ns = std::max<int64_t>(now_ns() - newest_ns, 0);
  return lane_status;
}

Error Reader::timed_out(int64_t timeout_ns) {
  std::unique_lock lock(lock_);
  const bool has_writer = !connections_.empty();
  lock.unlock();
  return Error(ErrorKind::kTimeout, "no frame came on lane \"", lane, "\" within ",
               static_cast<double>(timeout_ns) / kSecond, " s",
               has_writer ? "" : ": it has no writer");
}

}  // namespace framelane
