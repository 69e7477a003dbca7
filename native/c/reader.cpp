// Readers and frames, for C.
#include "lane/reader.h"

#include <cerrno>
#include <mutex>

#include "c/support.h"
#include "lane/wait_set.h"
#include "transport/open.h"

using namespace framelane;

struct fl_reader {
  std::shared_ptr<Reader> core;
  InterruptibleCaller caller;
  // For an event loop.
  Birth birth;
  Descriptor epoll;
  std::optional<Reader::Watched> armed;

  void disarm() {
    if (!armed || birth.inherited()) return;  // In a fork its descriptor may be another's by now.
    Waiter::sleep(armed->ticket, 0);
    std::exchange(armed, std::nullopt)->disarm();
  }
};

struct fl_frame {
  Hold hold;
  std::shared_ptr<const Layout> layout;
  fl_frame_info info;
  Arrays arrays;
  std::string meta, writer;
  std::unique_ptr<Duty> duty;
  std::atomic<uint32_t> references{1};
  SpinLock lock;
  GpuWork work;  // Of the releases so far.
};

namespace {

std::string program_name() {
  const std::string_view name = shortened(program_invocation_short_name, kMaxNameLength);
  return is_name(name) ? std::string(name) : "program";
}

// An event loop is the first sleeper, and so gets the reader's own epoll.
bool arm_unless_ready(fl_reader& reader) {
  reader.armed = reader.core->arm();
  if (!reader.core->is_ready()) return true;
  reader.disarm();
  return false;
}

bool read(fl_reader& reader, Wait& wait, fl_frame& result) {
  Frame frame(result.hold);
  do {
    while (!reader.core->next(frame, wait)) {
      if (!reader.epoll || arm_unless_ready(reader)) return false;
    }
    result.layout = std::move(frame.layout);
    result.meta = result.layout->without_outline(frame.meta());
    result.arrays.describe(*result.layout, result.hold.data, result.hold.region->gpu);
  } while (!reader.core->accept(frame));
  result.duty = std::move(frame.duty);
  result.writer = result.hold.connection->sender.name.view();
  result.info = {frame.seq,
                 result.hold.connection->epoch,
                 frame.dropped,
                 frame.timestamp_ns,
                 result.meta.empty() ? nullptr : result.meta.data(),
                 result.meta.size(),
                 result.layout->arrays.size(),
                 frame.attempt,
                 result.writer.empty() ? nullptr : result.writer.c_str()};
  if (!result.hold.has_slot()) result.hold.connection = nullptr;
  return true;
}

struct AnyReadersCaller final : Caller {
  AnyReadersCaller(fl_reader* const* readers, size_t count) : readers(readers), count(count) {}
  void check_interrupt() override {
    for (size_t i = 0; i < count; ++i) readers[i]->caller.check_interrupt();
  }
  fl_reader* const* readers;
  size_t count;
};

}  // namespace

fl_status fl_reader_open(const char* address, const fl_reader_options* given, fl_reader** result) {
  return guarded([&] {
    require(result, "reader");
    *result = nullptr;
    require(address, "address");
    const auto options = with_defaults<fl_reader_options>(FL_READER_OPTIONS_INIT, given);
    uint32_t mode;  // C allows any number there.
    std::memcpy(&mode, &options.mode, sizeof mode);
    constexpr uint32_t kFlags = FL_RECONNECT | FL_NO_WAIT | FL_NO_COPY | FL_WRITABLE | FL_COLLECT;
    if (mode > FL_RECENT || options.flags & ~kFlags) {
      throw Error(ErrorKind::kInvalid, "the mode, or one of the flags, is unknown");
    }
    ReaderOptions chosen;
    chosen.name = options.name ? options.name : program_name();
    chosen.mode = static_cast<Mode>(mode);
    chosen.depth = options.depth;
    chosen.max_held = options.max_held;
    chosen.latency_us = options.latency_us;
    chosen.spin_ns = std::min(options.spin_ns, INT64_MAX / 2);
    chosen.reconnect = options.flags & FL_RECONNECT;
    chosen.copy = !(options.flags & FL_NO_COPY);
    chosen.writable = options.flags & FL_WRITABLE;
    if (options.share) chosen.share = options.share;
    if (options.flags & FL_COLLECT) chosen.collect = std::min<uint64_t>(options.writers, INT64_MAX);
    if (options.writers != 0 && !chosen.collect) {
      throw Error(ErrorKind::kInvalid, "only a reader with FL_COLLECT counts writers");
    }
    auto reader = std::make_unique<fl_reader>();
    Wait wait(reader->caller, as_timeout(options.connect_timeout_ns));
    reader->core = open_reader(parse_address(address), chosen, reader->caller);
    try {
      if (!(options.flags & FL_NO_WAIT)) reader->core->wait_for_writer(wait);
    } catch (const std::exception&) {
      reader->core->close();
      throw;
    }
    *result = reader.release();
    return FL_OK;
  });
}

fl_status fl_reader_read(fl_reader* reader, int64_t timeout_ns, fl_frame** result) {
  return guarded([&] {
    require(result, "frame");
    *result = nullptr;
    require(reader, "reader");
    reader->disarm();
    std::unique_ptr<fl_frame> frame(new fl_frame);
    Wait wait(reader->caller, as_timeout(timeout_ns));
    if (!read(*reader, wait, *frame)) return fail(reader->core->timed_out(timeout_ns));
    *result = frame.release();
    return FL_OK;
  });
}

// A descriptor of its own, since the reader's goes when the lane ends.
int fl_reader_fd(fl_reader* reader) {
  const fl_status status = guarded([&] {
    require(reader, "reader");
    if (reader->epoll) return FL_OK;
    const LinkLock link;
    const bool has_ended = reader->core->ending().has_value();
    reader->epoll = has_ended ? Bell::create() : Descriptor::duplicate(reader->core->fd());
    return FL_OK;
  });
  return status == FL_OK ? reader->epoll.get() : -1;
}

fl_status fl_wait(fl_reader* const* readers, size_t count, int64_t timeout_ns, uint8_t* ready) {
  return guarded([&] {
    require(readers, "readers");
    require(ready, "ready");
    if (count == 0) throw Error(ErrorKind::kInvalid, "there must be a reader to wait for");
    std::vector<Reader*> cores(count);
    for (size_t i = 0; i < count; ++i) {
      require(readers[i], "a reader");
      readers[i]->disarm();
      cores[i] = readers[i]->core.get();
      ready[i] = 0;
    }
    AnyReadersCaller caller(readers, count);
    Wait wait(caller, as_timeout(timeout_ns));
    const std::vector<size_t> found = wait_for_any(cores, wait);
    for (const size_t index : found) ready[index] = 1;
    return found.empty() ? fail(Error(ErrorKind::kTimeout, "no reader had a frame in time"))
                         : FL_OK;
  });
}

fl_status fl_reader_get_stats(fl_reader* reader, fl_reader_stats* stats) {
  return guarded([&] {
    require(reader, "reader");
    const ReaderStatus own = reader->core->status();
    return copy_stats<fl_reader_stats>(
        {0, own.is_attached, own.received, own.dropped, own.unread, own.held, own.writers,
         own.writers_ended, own.writers_failed},
        stats);
  });
}

void fl_reader_interrupt(fl_reader* reader) {
  if (!reader) return;
  reader->caller.is_interrupted = true;
  reader->core->wake();
}

void fl_reader_close(fl_reader* reader) {
  if (!reader) return;
  guarded([&] {
    reader->disarm();
    reader->core->close();
    explain_fault();
    return FL_OK;
  });
  delete reader;
}

const fl_frame_info* fl_frame_get_info(const fl_frame* frame) {
  return frame ? &frame->info : nullptr;
}

const fl_array* fl_frame_array(const fl_frame* frame, size_t index) {
  return frame ? frame->arrays.at(index) : nullptr;
}

const DLTensor* fl_frame_find(const fl_frame* frame, const char* name) {
  const fl_array* array;
  for (size_t i = 0; (array = fl_frame_array(frame, i)); ++i) {
    if (name && array->name ? std::strcmp(name, array->name) == 0 : name == array->name) break;
  }
  return array ? &array->tensor : nullptr;
}

int fl_frame_is_valid(const fl_frame* frame) {
  return frame && !(frame->hold.connection && frame->hold.connection->is_revoked());
}

void fl_frame_done(fl_frame* frame) {
  if (frame && frame->duty) frame->duty->settle(true);
}

void fl_frame_retain(fl_frame* frame) {
  if (frame) frame->references.fetch_add(1, std::memory_order_relaxed);
}

void fl_frame_release(fl_frame* frame, void* stream) {
  if (!frame) return;
  guarded([&] {
    if (!stream && !frame->hold.region->gpu) return FL_OK;
    const GpuWork work = work_on(stream, frame->hold.region->gpu);
    std::lock_guard lock(frame->lock);
    for (const GpuStream& one : work) {
      if (std::count(frame->work.begin(), frame->work.end(), one) == 0) frame->work.push_back(one);
    }
    return FL_OK;
  });
  // The only holder needs no atomic step.
  if (frame->references.load(std::memory_order_acquire) != 1 && --frame->references != 0) return;
  guarded([&] {
    frame->hold.release(frame->work);
    return FL_OK;
  });
  delete frame;
}
