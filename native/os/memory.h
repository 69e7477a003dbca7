// Memory that this process can address, and the anonymous files behind the shared kind.
#pragma once

#include <memory>
#include <optional>

#include "os/descriptor.h"
#include "os/editable_mapping.h"
#include "os/thread.h"

namespace framelane {

class Gpu;

size_t page_size();

// A file of fixed size whose pages all exist, so that touching it never raises SIGBUS. It needs no
// /dev/shm, and vanishes with its last user.
Descriptor create_memory_file(uint64_t size, const char* purpose);
// From now on only the mappings that exist can change the file.
void forbid_new_writers(int fd);
// Whether `size` bytes exist, and no peer can take them away.
bool is_safe_to_map(int fd, uint64_t size);
bool is_open_for_writing(int fd);

// A shared mapping of a file, from any offset. It keeps no descriptor.
class Mapping {
 public:
  Mapping(int fd, size_t size, uint64_t offset, bool writable, bool populate = false);
  // The same pages at another address.
  explicit Mapping(const Mapping* original);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  template <class T>
  T* as() const {
    return static_cast<T*>(address_);
  }
  uint8_t* first_page() const { return as<uint8_t>() - lead_; }
  size_t mapped_size() const { return size_; }

  // Lets go of the file and leaves zeros in its place, so that late users touch nothing shared.
  void discard();
  // Keeps the content, but no write reaches the file from now on.
  void make_private(int fd, uint64_t offset);

 private:
  void* address_;
  size_t lead_;  // From the start of the first page.
  size_t size_;
};

// It stays addressable for as long as this object lives.
class Region : public std::enable_shared_from_this<Region> {
 public:
  Region(uint8_t* address, size_t size, const Gpu* gpu) : address(address), size(size), gpu(gpu) {}
  Region(const Region&) = delete;
  virtual ~Region() = default;

  // Where the bytes of a view lie within this region. Null if it has a private copy.
  const uint8_t* shared_address(const uint8_t* view) const;

  uint8_t* address;
  size_t size;
  const Gpu* gpu;                       // Null on the host.
  EditableMapping* editable = nullptr;  // Where views of finished frames lie, if they need one.
};

// Aligned memory on this process's heap.
std::shared_ptr<Region> allocate_private(size_t size);

// What happens to a write through a view that is flagged read-only, which torch allows.
enum class Edits { kNone, kPrivate, kFatalWithMessage };

class HostRegion : public Region {
 public:
  HostRegion(int fd, size_t size, uint64_t offset, bool writable, Edits edits,
             bool populate = false);

  Mapping mapping;
  const bool writable;

  // For pinned_address() in cuda/memory.h.
  std::atomic<bool> has_tried_pinning{false};
  std::atomic<uint8_t*> pinned_address{nullptr};
  std::shared_ptr<void> pin;

 private:
  std::optional<EditableMapping> editable_;
  std::optional<ReadOnlyNotice> notice_;
};

}  // namespace framelane
