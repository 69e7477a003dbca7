// Both ends of a lane in one process: the real core, with a little C++ where Python would be.
#pragma once

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "core/copy.h"
#include "core/reader_core.h"
#include "core/writer_core.h"

namespace framelane::test {

inline void require(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", otherwise);
  std::_Exit(1);
}

// The words of a payload or of notes. No two frames have one in common.
inline uint64_t word_of(uint64_t seq, size_t index) { return seq << 32 | index; }
inline uint32_t meta_words_of(uint64_t seq) { return seq % (kInlineNotes / 8); }

struct SharedFile {
  explicit SharedFile(size_t size) : fd(checked(memfd_create("lane", 0), "memfd_create")) {
    checked(ftruncate(fd, size), "ftruncate");
  }
  SharedFile(const SharedFile&) = delete;
  ~SharedFile() { close(fd); }
  int fd;
};

class Lane {
 public:
  explicit Lane(bool capped) : core(WriterCore::create(control.fd, 1, capped)) {}

  void add_block(size_t words, uint32_t slots) {
    require(++newest_block_ < blocks_.size(), "the pool grows without bound");
    blocks_[newest_block_].reset(new uint64_t[words * slots]);
    const auto address = reinterpret_cast<uintptr_t>(blocks_[newest_block_].get());
    core->add_block(
        {newest_block_, false, address, 8 * words, 8 * words, 8 * words, slots, nullptr});
  }

  // An `unfinished` frame is filled after it is published, as a GPU would do.
  void publish(Slot slot, size_t words, bool unfinished = false) {
    const uint64_t seq = ++frames;
    source_.resize(words);
    for (size_t i = 0; i < words; ++i) source_[i] = word_of(seq, i);
    Record record{};
    record.timestamp_ns = seq;
    record.layout_id = words;
    record.meta_size = 8 * meta_words_of(seq);
    for (size_t i = 0; i < meta_words_of(seq); ++i) {
      const uint64_t word = word_of(seq, i);
      std::memcpy(record.notes + 8 * i, &word, 8);
    }
    if (!unfinished) copy_frame(slot.data(), source_.data(), 8 * words);
    require(
        core->publish(record, slot, {}, 8 * words, WriterCore::Filled::kByWrite, unfinished) == seq,
        "wrong seq");
    if (unfinished) {
      copy_frame(slot.data(), source_.data(), 8 * words);
      core->finish(seq, true);
    }
    core->release(slot);
  }

  const uint64_t* payload(const Record& record) const {
    return blocks_[record.block].get() + record.offset / 8;
  }

  SharedFile control{sizeof(Control)};
  std::shared_ptr<WriterCore> core;
  uint64_t frames = 0;
  std::atomic<uint32_t> reader_ids{0};

 private:
  // Never resized, so that readers need no lock, which would hide races. Blocks outlive all views.
  std::vector<std::unique_ptr<uint64_t[]>> blocks_{1 << 14};
  uint32_t newest_block_ = 0;
  std::vector<uint64_t> source_;
};

class Reader {
 public:
  static constexpr uint32_t kMarks = 3;

  // A depth of 0 stands for a latest reader.
  Reader(Lane& lane, uint32_t depth) : lane_(lane), id_(++lane.reader_ids) {
    const SharedFile page(sizeof(ReaderPage));
    const int bell = checked(eventfd(0, EFD_NONBLOCK), "eventfd");
    connect_bell(bell, lane.core->waiter().fd());
    const uint64_t start = lane.core->add_reader(id_, page.fd, waiter.fd(), -1, depth, kMarks);
    core_ = std::make_unique<ReaderCore>(lane.control.fd, page.fd, bell, depth != 0, kMarks, start);
    close(bell);
  }

  ReaderSide& side() { return core_->side(); }
  size_t held() const { return views_.size(); }

  // Needs has_frame() and a free mark. False when a newer frame overtook it.
  bool take() {
    View view{side().free_mark(), {}};
    Record& record = view.record;
    if (!side().mark_next(view.mark, 0, record)) {
      core_->unmarked();
      return false;
    }
    require(record.timestamp_ns == static_cast<int64_t>(record.seq), "torn record");
    require(record.meta_size == 8 * meta_words_of(record.seq), "torn record");
    for (size_t i = 0; i < meta_words_of(record.seq); ++i) {
      const uint64_t word = word_of(record.seq, i);
      require(std::memcmp(record.notes + 8 * i, &word, 8) == 0, "torn record");
    }
    require(record.seq > side().cursor(), "repeated frame");
    views_.push_back(view);
    core_->advance(record.seq);
    check(view);
    return true;
  }

  void release_oldest() {
    check(views_.front());
    core_->unmark(views_.front().mark);
    views_.pop_front();
  }

  void check_views() const {
    for (const View& view : views_) check(view);
  }

  // The views live on.
  void leave() {
    core_->detach();
    lane_.core->remove_reader(id_);
  }

  Waiter waiter{0};

 private:
  struct View {
    uint32_t mark;
    Record record;
  };

  void check(const View& view) const {
    const uint64_t* payload = lane_.payload(view.record);
    for (size_t i = 0; i < view.record.layout_id; ++i) {
      require(payload[i] == word_of(view.record.seq, i), "overwritten frame");
    }
  }

  Lane& lane_;
  uint32_t id_;
  std::unique_ptr<ReaderCore> core_;
  std::deque<View> views_;
};

}  // namespace framelane::test
