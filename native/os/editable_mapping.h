// The mapping that views of a finished frame point into, so that a library which ignores the
// read-only flag edits a private copy and does not crash.
//
// It is shared and read-only, which costs readers nothing. The first write faults, and a SIGSEGV
// handler moves a copy-on-write mapping of the same pages into its place. That one no longer
// follows the writer, so it gets no new views until its last view has died.
#pragma once

#include <cstddef>
#include <cstdint>

namespace framelane {

struct GuardedRange;

// The caller serializes the calls of one instance.
class EditableMapping {
 public:
  // `shared` maps the same `size` bytes at `offset`, a multiple of the page size, and outlives
  // this.
  EditableMapping(int fd, size_t size, uint64_t offset, const uint8_t* shared);
  EditableMapping(const EditableMapping&) = delete;
  ~EditableMapping();

  // Where a view of the finished bytes at `shared_address` lies. Null while the edits of other
  // views are in the way, and the caller must copy. Anything else pairs with close_view().
  // `time_ns` is the frame's, on any clock, which spares a look at ours.
  uint8_t* open_view(const uint8_t* shared_address, uint64_t time_ns);
  void close_view();

  // The inverse of open_view(). Null for other addresses, and where the bytes may have been edited.
  const uint8_t* shared_address_of(const uint8_t* address) const;

 private:
  void discard_edits();

  const uint8_t* shared_;
  size_t size_;
  size_t views_ = 0;
  uint64_t checked_ns_ = 0;
  GuardedRange* range_;
};

// A read-only mapping that must keep following its writer. A write to it still ends the process,
// but with a message.
class ReadOnlyNotice {
 public:
  ReadOnlyNotice(uint8_t* address, size_t size);
  ReadOnlyNotice(const ReadOnlyNotice&) = delete;
  ~ReadOnlyNotice();

 private:
  GuardedRange* range_;
};

}  // namespace framelane
