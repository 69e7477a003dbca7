#include "transport/region_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <system_error>

#include "lane/writer.h"
#include "transport/access.h"

namespace framelane {
namespace {

constexpr uint64_t kSmallestFmvk = kBarOffset + 64, kSmallestLane = 4 << 20;
constexpr uint32_t kFmvkMagic = 0x4b564d46;
constexpr size_t kLookingGlassOffsets[] = {0, 8064};  // Up to its release B7, and since.

// None before the first frame, or when its record was reused meanwhile.
std::optional<uint64_t> size_of_newest_frame(const RegionFile& file) try {
  ReaderPage unused;
  const ReaderSide side(&file.bar().control, &unused, false, 0, 0);
  Record record{};
  side.peek(record);
  const uint64_t start = record.notes_block * kBarPage + record.notes_offset;
  const bool is_inside = record.notes_block == 0
                             ? record.layout_size <= kInlineNotes
                             : start >= kBarBlocksOffset && start + record.layout_size <= file.size;
  if (!is_inside || record.layout_size > kMaxNoteSize) return std::nullopt;
  const void* notes = record.notes_block == 0 ? record.notes : file.at(start);
  return Layout::parse(std::string(static_cast<const char*>(notes), record.layout_size))->nbytes;
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

std::optional<std::string> RegionFile::explain_absence(const Address& address) {
  const auto status = status_of(address.path);
  if (!status && errno == ENOENT) {
    return concat("there is no ", address.path,
                  ". Start the guest, or make the file with truncate.");
  }
  if (status && S_ISREG(status->st_mode) && status->st_size == 0) {
    return concat(address.path, " is empty. Start the guest, or size it with truncate.");
  }
  return std::nullopt;
}

RegionFile::RegionFile(const Address& address, bool writable)
    : address(address), file_(open(writable ? O_RDWR : O_RDONLY)), status_(file_.status()) {
  size = status_.st_size;
  if (!S_ISREG(status_.st_mode)) {
    throw Error(ErrorKind::kDevice, address.path,
                " is not a file. Name the one in QEMU's mem-path.");
  }
  if (size == 0) throw Error(ErrorKind::kDevice, explain_absence(address).value_or("it is empty"));
  const uint64_t smallest = address.kind == Address::Kind::kFmvk ? kSmallestFmvk : kSmallestLane;
  if (size < smallest) {
    throw Error(ErrorKind::kLimitExceeded, address.path, " has ", size, " bytes, but at least ",
                smallest, " are needed. Give the ivshmem device a larger size.");
  }
  try {
    first_mib_.emplace(fd(), kBarOffset, 0, false);
    memory_.emplace(fd(), size - kBarOffset, kBarOffset, writable);
  } catch (const Error& error) {
    explain(error);
  }
}

Descriptor RegionFile::open(int access) const try {
  return Descriptor::open(address.path, access | O_NONBLOCK);
} catch (const Error& error) {
  explain(error);
}

void RegionFile::explain(const Error& error) const {
  if (error.kind != ErrorKind::kSystem) throw error;
  if (const auto absence = explain_absence(address)) throw Error(ErrorKind::kDevice, *absence);
  if (error.number == EACCES || error.number == EPERM) {
    throw Error(ErrorKind::kAccessDenied, "this user may not map ", address.path,
                ". Change its owner or mode. In a guest it is root's, and a kernel in lockdown "
                "(Secure Boot) refuses it to everyone.");
  }
  throw Error(ErrorKind::kDevice, address.path, " cannot be mapped (",
              std::generic_category().message(error.number), "). Check the address.");
}

std::shared_ptr<HostRegion> RegionFile::map(uint64_t offset, size_t bytes, bool writable,
                                            Edits edits) const try {
  return std::make_shared<HostRegion>(fd(), bytes, offset, writable, edits);
} catch (const Error& error) {
  explain(error);
}

bool RegionFile::is_in_use(ErrorKind refusal) const {
  for (const size_t offset : kLookingGlassOffsets) {
    if (std::memcmp(first_mib_->as<char>() + offset, "LGMP", 4) != 0) continue;
    throw Error(refusal, address.path,
                " is in use by Looking Glass, which takes all of it. Give framelane an ivshmem "
                "device of its own.");
  }
  const BarHeader& header = bar().header;
  const uint64_t magic = load_acquire(header.magic);
  const bool is_fmvk = static_cast<uint32_t>(magic) == kFmvkMagic;
  if (static_cast<uint32_t>(magic) == 0) return false;
  if (!is_fmvk && magic != kBarMagic) {
    throw Error(ErrorKind::kProtocol, address.path, " has the unknown magic ",
                hexadecimal(__builtin_bswap64(magic)),
                " at offset 0x100000. Check the address. If nothing uses this region any more, "
                "fill it with zeros.");
  }
  if (is_fmvk != (address.kind == Address::Kind::kFmvk)) {
    throw Error(refusal, address.path, " is in use by ", is_fmvk ? "FMVK" : "framelane",
                ". Open it with \"", is_fmvk ? "fmvk" : "ivshmem",
                ":\", or use another ivshmem device. If nothing uses it any more, fill it with "
                "zeros.");
  }
  if (!is_fmvk) {
    require_shared_version(load_relaxed(header.oldest_version), load_relaxed(header.newest_version),
                           address.path + " holds a lane of", ", and fill the region with zeros");
  }
  return true;
}

bool RegionFile::is_replaced() const {
  const auto status = status_of(address.path);
  return !status || !is_same_file(*status, status_);
}

Descriptor RegionFile::lock() const {
  Descriptor lock = open(O_RDWR);  // Its own, since a mapping would keep the lock alive.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    throw errno == EWOULDBLOCK ? taken() : system_error(errno, "flock");
  }
  return lock;
}

uint64_t RegionFile::lock_identity() const {
  const auto boot = read_file("/proc/sys/kernel/random/boot_id");
  return boot ? checksum(concat(*boot, status_.st_dev, ":", status_.st_ino)) : random_token();
}

void RegionFile::reserve(uint64_t end) const {
  if (uint64_t(status_.st_blocks) * 512 >= size || starts_with(address.path, "/sys/")) return;
  int result;
  while ((result = fallocate(fd(), 0, kBarOffset, end - kBarOffset)) != 0 && errno == EINTR) {
  }
  if (result != 0 && (errno == ENOSPC || errno == ENOMEM)) {
    throw Error(ErrorKind::kLimitExceeded, address.path, " needs ", size,
                " bytes, which its file system lacks. Free some, or mount it with a larger size.");
  }
}

Error RegionFile::taken() const {
  return Error(ErrorKind::kNameInUse, "lane ", address.quoted(),
               " already has a live writer. Stop it, or use another ivshmem device: a region holds "
               "one lane.");
}

void require_options_for_region(const Address& address, bool has_gpu, bool has_group) {
  if (has_gpu) {
    throw Error(ErrorKind::kInvalid, "the frames of lane ", address.quoted(),
                " lie in host memory. Leave out device: write() takes GPU arrays all the same.");
  }
  if (has_group) {
    throw Error(ErrorKind::kInvalid, "group does not apply to lane ", address.quoted(),
                ". Set the group of its file.");
  }
}

std::optional<RegionStatus> inspect_lane(const RegionFile& file) {
  const Bar& bar = file.bar();
  if (!file.is_in_use(ErrorKind::kProtocol) || load_acquire(bar.header.owner) == 0)
    return std::nullopt;
  RegionStatus found{{}, load_relaxed(bar.header.beat), size_of_newest_frame(file)};
  WriterStatus& writer = found.status.writer;
  writer.epoch = load_relaxed(bar.header.owner);
  writer.frames = load_acquire(bar.control.head);
  writer.idle_ns = -1;  // A region does not tell when its writer opened it.
  if (writer.frames > 0) {
    const uint64_t idle = found.beat - newest_published_ns(bar.control, writer.frames);
    writer.idle_ns = std::max<int64_t>(idle, 0);
  }
  writer.pool_bytes = file.size;
  writer.gpu_ordinal = -1;
  for (const Seat& seat : bar.seats) {
    const Join join = seat.read_join();
    const auto grant = seat.read_grant(load_acquire(seat.claim));
    if (!grant || !is_valid(join) || load_acquire(seat.ready) != grant->number) continue;
    ReaderWatch watch(&seat.page, join.is_fifo() ? join.depth : 0, join.max_held, grant->start);
    watch.refresh(UINT64_MAX);
    const uint64_t head = std::max(writer.frames, watch.cursor());
    found.status.readers.push_back(describe_reader(join, watch, bar.control, head));
    found.status.readers.back().id = grant->number >> 12;  // JSON keeps 53 bits.
    found.status.readers.back().behind_ns = 0;             // The writer's clock is not ours.
  }
  return found;
}

}  // namespace framelane
