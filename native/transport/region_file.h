// This process's mapping of a region that a guest shares with its host.
#pragma once

#include "os/memory.h"
#include "protocol/seats.h"
#include "transport/address.h"

namespace framelane {

class RegionFile {
 public:
  // Why there is nothing to open yet, as until QEMU starts. None if there may be.
  static std::optional<std::string> explain_absence(const Address& address);

  RegionFile(const Address& address, bool writable);

  int fd() const { return file_.get(); }
  // What lies before kBarOffset is another protocol's, and never mapped to write.
  uint8_t* at(uint64_t offset) const { return memory_->as<uint8_t>() + offset - kBarOffset; }
  Bar& bar() const { return *memory_->as<Bar>(); }
  std::shared_ptr<HostRegion> map(uint64_t offset, size_t size, bool writable, Edits edits) const;

  // Whether the address's own format is there. Throws `refusal` if another one is, and kProtocol
  // for an unknown one or another version.
  bool is_in_use(ErrorKind refusal) const;
  // Whether the path leads elsewhere by now, as after a guest's restart with a new file.
  bool is_replaced() const;
  // Keeps out other writers under this kernel, even while paused, until the result is closed.
  Descriptor lock() const;
  // Equal for two processes only if their locks exclude each other.
  uint64_t lock_identity() const;
  // Gives a sparse backing file its pages up to `end`, so that a full /dev/shm raises no SIGBUS.
  void reserve(uint64_t end) const;
  Error taken() const;
  // The mappings stay.
  void close_descriptor() { file_.close(); }

  const Address address;
  uint64_t size;

 private:
  Descriptor open(int access) const;
  [[noreturn]] void explain(const Error& error) const;

  Descriptor file_;
  struct stat status_;
  std::optional<Mapping> first_mib_, memory_;
};

// Throws kInvalid for a writer's options that do not apply there.
void require_options_for_region(const Address& address, bool has_gpu, bool has_group);

// What a region shows to a bystander, who claims no seat. The words are read one by one while they
// change, so the figures may be a frame apart.
struct RegionStatus {
  Status status;
  uint64_t beat;                        // It changes while the writer runs.
  std::optional<uint64_t> frame_bytes;  // Of the newest frame.
};

// None when no writer uses the lane.
std::optional<RegionStatus> inspect_lane(const RegionFile& file);

}  // namespace framelane
