// Both ends of a lane in one process: the real Writer and Reader, over a transport with no socket.
// Blocks lie on the heap, so that sanitizers see every access to a frame.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <vector>

#include "lane/reader.h"
#include "lane/writer.h"
#include "os/copy.h"
#include "require.h"

namespace framelane::test {

struct PlainCaller final : Caller {};
inline PlainCaller caller;

// The words of a payload or of meta. No two frames have one in common.
inline uint64_t word_of(uint64_t seq, size_t index) { return seq << 32 | index; }

inline std::vector<uint64_t> words_of(uint64_t seq, size_t count) {
  std::vector<uint64_t> words(count);
  for (size_t i = 0; i < count; ++i) words[i] = word_of(seq, i);
  return words;
}

// Most of these fit in a record, and the longest need a slot for notes.
inline std::string meta_of(uint64_t seq) {
  const auto words = words_of(seq, seq % (kInlineNotes / 8));
  return {reinterpret_cast<const char*>(words.data()), 8 * words.size()};
}

inline std::shared_ptr<const Layout> layout_of(int64_t words) {
  return Layout::create({{"", {1, 8}, {words}}}, false);
}

inline Descriptor shared_file(size_t size) {
  Descriptor file(checked(memfd_create("lane", 0), "memfd_create"));
  checked(ftruncate(file.get(), size), "ftruncate");
  return file;
}

// By id. Never resized, so that readers need no lock, which would hide races.
using BlockTable = std::vector<std::shared_ptr<Region>>;

class HeapTransport : public WriterTransport {
 public:
  HeapTransport(Writer& writer, BlockTable& blocks) : WriterTransport(writer), blocks_(blocks) {}

  std::optional<BlockMemory> allocate(uint64_t size, bool) override {
    require(++newest_ < blocks_.size(), "the pool grows without bound");
    return BlockMemory{newest_, blocks_[newest_] = allocate_private(size), {}};
  }

 private:
  BlockTable& blocks_;
  uint32_t newest_ = 0;
};

class HeapConnection : public Connection {
 public:
  HeapConnection(Reader& reader, Shared shared, const BlockTable& blocks)
      : Connection(reader, std::move(shared)), table_(blocks) {}

 private:
  bool has_block(uint32_t id) override { return id < table_.size() && table_[id]; }
  void map_block(uint32_t id) override {
    add_block(id, {table_[id], table_[id]->address, table_[id]->size});
  }
  bool lost_nothing() const override { return side_.state() == kClosed && !has_frame(); }
  std::string explain_end() const override { return explain_failure().value_or("died"); }
  void let_go() override {}

  const BlockTable& table_;
};

struct Lane {
  explicit Lane(uint64_t max_bytes = 0)
      : writer(Writer::create("test", {nullptr, max_bytes, {}}, 1, control.get(), 0)) {
    const LinkLock link;
    writer->start(std::make_unique<HeapTransport>(*writer, blocks));
  }
  ~Lane() { writer->close(std::nullopt); }

  // Empty where the writer would wait.
  Slot try_loan(const Layout& layout) {
    Wait wait(caller, 0);
    return writer->loan(layout, wait);
  }

  void fill(Slot slot, const Layout& layout, uint64_t seq) {
    copy_frame(slot.data(), words_of(seq, layout.size / 8).data(), layout.size);
  }

  // With `work`, the caller fills the slot afterwards, as a GPU would.
  void publish(Slot slot, const Layout& layout, const GpuWork& work = {}) {
    const uint64_t seq = ++frames;
    if (work.empty()) fill(slot, layout, seq);
    Outgoing frame(*writer, layout, meta_of(seq), caller);
    frame.timestamp_ns = seq;
    require(writer->publish(frame, slot, Writer::Filled::kByWrite, work) == seq, "wrong seq");
    writer->release(slot);
  }

  BlockTable blocks{1 << 13};
  const Descriptor control = shared_file(sizeof(Control));
  const std::shared_ptr<Writer> writer;
  uint64_t frames = 0;
  std::atomic<uint32_t> reader_ids{0};
};

// A reader of a Lane, which checks all that it takes.
class CheckingReader {
 public:
  static constexpr uint32_t kMaxViews = 3;

  // A depth of 0 stands for a latest reader.
  CheckingReader(Lane& lane, uint32_t depth) : lane_(lane), id_(++lane.reader_ids) {
    const Mode mode = depth ? Mode::kFifo : Mode::kLatest;
    core = Reader::create("test", {"checker", mode, std::max(depth, 1u), kMaxViews});
    const LinkLock link;
    core->start(std::make_unique<ReaderTransport>());
    Writer& writer = *lane.writer;
    last_seq = writer.add_reader(
        {id_, core->join, page.get(), 0, Bell::create(), page.get(), nullptr, 0, true});
    writer.connect_reader(id_, core->fd());
    Connection::Shared shared{lane.control.get(),   0,        page.get(), 0,
                              writer.create_bell(), last_seq, 0};
    core->adopt(std::make_shared<HeapConnection>(*core, std::move(shared), lane.blocks), 0);
  }
  CheckingReader(const CheckingReader&) = delete;
  ~CheckingReader() { leave(); }

  size_t held() const { return views_.size(); }

  // False when there is no frame. Throws the lane's ending.
  bool take() {
    auto view = std::make_unique<View>();
    Frame frame(view->hold);
    Wait wait(caller, 0);
    if (!next(frame, wait)) return false;
    require(frame.timestamp_ns == static_cast<int64_t>(frame.seq), "torn record");
    require(frame.meta() == meta_of(frame.seq), "torn record");
    require(frame.seq > last_seq, "repeated frame");
    require(frame.dropped == frame.seq - last_seq - 1, "miscounted drops");
    require(core->accept(frame), "refused frame");
    last_seq = view->seq = frame.seq;
    view->words = frame.size / 8;
    check(*views_.emplace_back(std::move(view)));
    return true;
  }

  void release_oldest() {
    check(*views_.front());
    views_.pop_front();
  }

  void check_views() const {
    for (const auto& view : views_) check(*view);
  }

  // The views live on.
  void leave() {
    core->close();
    const LinkLock link;
    lane_.writer->remove_reader(id_);
  }

  const Descriptor page = shared_file(sizeof(ReaderPage));
  std::shared_ptr<Reader> core;
  uint64_t last_seq;

 private:
  struct View {
    Hold hold;
    uint64_t seq, words;
  };

  // What the writer publishes is well formed, so a complaint means that the record changed.
  bool next(Frame& frame, Wait& wait) try {
    return core->next(frame, wait);
  } catch (const Error& error) {
    require(error.kind != ErrorKind::kProtocol, "torn record");
    throw;
  }

  static void check(const View& view) {
    const auto* payload = reinterpret_cast<const uint64_t*>(view.hold.data);
    for (size_t i = 0; i < view.words; ++i) {
      require(payload[i] == word_of(view.seq, i), "overwritten frame");
    }
  }

  Lane& lane_;
  const uint32_t id_;
  std::deque<std::unique_ptr<View>> views_;
};

}  // namespace framelane::test
