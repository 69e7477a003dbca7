#include "os/memory.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

#include "os/headroom.h"
#include "protocol/arrays.h"
#include "protocol/layout.h"

namespace framelane {
namespace {

// The kernel's numbers. An old libc has no names for them.
constexpr int kAddSeals = 1033, kGetSeals = 1034;
constexpr int kSealSeal = 1, kSealShrink = 2, kSealGrow = 4, kSealWrite = 8, kSealFutureWrite = 16;

// Only anonymous files have seals.
int seals_of(int fd) { return std::max(fcntl(fd, kGetSeals), 0); }

struct PrivateRegion : Region {
  using Region::Region;
  ~PrivateRegion() override { std::free(address); }
};

}  // namespace

size_t page_size() {
  static const size_t size = sysconf(_SC_PAGESIZE);
  return size;
}

Descriptor create_memory_file(uint64_t size, const char* purpose) {
  require_headroom(size);  // First, since it needs a descriptor, and the file may take the last.
  const std::string name = concat("framelane-", purpose);
  const long fd = syscall(SYS_memfd_create, name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  Descriptor file(checked(static_cast<int>(fd), "memfd_create"));
  // In steps, since a signal undoes the call that it interrupts.
  constexpr uint64_t kStep = 2 << 20;
  for (uint64_t done = 0; done < size;) {
    const int failure = posix_fallocate(file.get(), done, std::min(size - done, kStep));
    if (failure == 0) done += kStep;
    if (failure != 0 && failure != EINTR) throw system_error(failure, "fallocate", size);
  }
  checked(fcntl(file.get(), kAddSeals, kSealShrink | kSealGrow), "fcntl");
  return file;
}

void forbid_new_writers(int fd) {
  checked(fcntl(fd, kAddSeals, kSealFutureWrite | kSealSeal), "fcntl");
}

bool is_safe_to_map(int fd, uint64_t size) {
  struct stat status;
  return (seals_of(fd) & kSealShrink) && fstat(fd, &status) == 0 &&
         static_cast<uint64_t>(status.st_size) >= size;
}

bool is_open_for_writing(int fd) {
  return (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR &&
         !(seals_of(fd) & (kSealWrite | kSealFutureWrite));
}

Mapping::Mapping(int fd, size_t size, uint64_t offset, bool writable, bool populate)
    : lead_(offset % page_size()), size_(lead_ + size) {
  void* pages =
      mmap(nullptr, size_, PROT_READ | (writable ? PROT_WRITE : 0),
           MAP_SHARED | (populate ? MAP_POPULATE : 0), fd, static_cast<off_t>(offset - lead_));
  checked(pages == MAP_FAILED ? -1 : 0, "mmap", size);
  address_ = static_cast<char*>(pages) + lead_;
}

Mapping::Mapping(const Mapping* original) : lead_(original->lead_), size_(original->size_) {
  void* pages = mremap(original->first_page(), 0, size_, MREMAP_MAYMOVE);
  checked(pages == MAP_FAILED ? -1 : 0, "mremap", size_);
  address_ = static_cast<char*>(pages) + lead_;
}

Mapping::~Mapping() { munmap(first_page(), size_); }

void Mapping::discard() {
  // If this fails, the file stays mapped until the destructor, which is harmless.
  mmap(first_page(), size_, PROT_READ | PROT_WRITE,
       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void Mapping::make_private(int fd, uint64_t offset) {
  if (mmap(first_page(), size_, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_NORESERVE, fd,
           static_cast<off_t>(offset - lead_)) == MAP_FAILED) {
    discard();
  }
}

const uint8_t* Region::shared_address(const uint8_t* view) const {
  if (static_cast<size_t>(view - address) < size) return view;
  return editable ? editable->shared_address_of(view) : nullptr;
}

std::shared_ptr<Region> allocate_private(size_t size) {
  auto region = std::make_shared<PrivateRegion>(nullptr, size, nullptr);
  void* const bytes = std::aligned_alloc(kSlotAlignment, round_up(size + 1, kSlotAlignment));
  region->address = static_cast<uint8_t*>(bytes);
  if (!bytes) throw system_error(ENOMEM, "malloc", size);
  return region;
}

HostRegion::HostRegion(int fd, size_t size, uint64_t offset, bool writable, Edits edits,
                       bool populate)
    : Region(nullptr, size, nullptr),
      mapping(fd, size, offset, writable, populate),
      writable(writable) {
  address = mapping.as<uint8_t>();
  uint8_t* const first = mapping.first_page();
  if (edits == Edits::kPrivate) {
    editable = &editable_.emplace(fd, mapping.mapped_size(), offset - (address - first), first);
  } else if (edits == Edits::kFatalWithMessage) {
    notice_.emplace(first, mapping.mapped_size());
  }
}

}  // namespace framelane
