#include "os/editable_mapping.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <string_view>
#include <utility>

#include "os/descriptor.h"
#include "os/thread.h"

namespace framelane {

// The handler walks these without a lock, so they are reused and never freed.
struct GuardedRange {
  enum State { kShared, kSwitching, kPrivate };

  std::atomic<bool> taken{true};
  std::atomic<uint8_t*> start{nullptr};  // Null while the other fields are not valid.
  std::atomic<size_t> size{0};
  uint8_t* spare = nullptr;  // The copy-on-write mapping. Null where edits are refused.
  std::atomic<State> state{kShared};
  GuardedRange* next = nullptr;
};

namespace {

std::atomic<GuardedRange*> ranges{nullptr};

GuardedRange* find_range(uintptr_t address) {
  for (GuardedRange* range = ranges; range; range = range->next) {
    const auto start = reinterpret_cast<uintptr_t>(range->start.load());
    if (start != 0 && address - start < range->size) return range;
  }
  return nullptr;
}

void say(std::string_view text) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, text.data(), text.size());
}

// Whether the write that faulted can now be repeated.
bool make_private(GuardedRange& range) {
  if (!range.spare) {
    say("framelane: something wrote to an array of a read-only Memory. Edit a copy, or pass "
        "writable=True to Memory.from_fd.\n");
    return false;
  }
  auto state = GuardedRange::kShared;
  if (!range.state.compare_exchange_strong(state, GuardedRange::kSwitching)) return true;
  const bool moved = mprotect(range.spare, range.size, PROT_READ | PROT_WRITE) == 0 &&
                     mremap(range.spare, range.size, range.size, MREMAP_MAYMOVE | MREMAP_FIXED,
                            range.start.load()) != MAP_FAILED;
  range.state = moved ? GuardedRange::kPrivate : GuardedRange::kShared;
  if (!moved) say("framelane: there is no memory for an in-place edit of a frame.\n");
  return moved;
}

// A handler that came after ours, such as Python's faulthandler, passes a fault on by raising the
// signal again. The address is then only in the saved registers.
uintptr_t fault_address(const siginfo_t& info, [[maybe_unused]] const ucontext_t& context) {
  if (info.si_code == SEGV_ACCERR) return reinterpret_cast<uintptr_t>(info.si_addr);
  if (info.si_code != SI_TKILL || info.si_pid != getpid()) return 0;
#if defined(__x86_64__)
  return context.uc_mcontext.gregs[REG_CR2];
#elif defined(__aarch64__)
  return context.uc_mcontext.fault_address;
#else
  return 0;
#endif
}

void pass_on(const struct sigaction& next, siginfo_t* info, void* context) {
  if (next.sa_handler == SIG_DFL || next.sa_handler == SIG_IGN) {
    const bool was_sent = info->si_code <= 0;  // A real fault recurs by itself.
    if (was_sent && next.sa_handler == SIG_IGN) return;
    signal(SIGSEGV, SIG_DFL);
    if (was_sent) raise(SIGSEGV);
  } else if (next.sa_flags & SA_SIGINFO) {
    next.sa_sigaction(SIGSEGV, info, context);
  } else {
    next.sa_handler(SIGSEGV);
  }
}

// A later handler may pass faults back to ours. So each time that we go in front of one we do so
// with another function, and the chain never loops.
constexpr size_t kHandlerCount = 8;
struct sigaction displaced[kHandlerCount];

template <size_t Index>
void handle_fault(int, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  GuardedRange* range = find_range(fault_address(*info, *static_cast<ucontext_t*>(context)));
  const bool handled = range && make_private(*range);
  errno = saved_errno;
  if (!handled) pass_on(displaced[Index], info, context);
}

using Handler = void (*)(int, siginfo_t*, void*);
constexpr Handler kHandlers[kHandlerCount] = {handle_fault<0>, handle_fault<1>, handle_fault<2>,
                                              handle_fault<3>, handle_fault<4>, handle_fault<5>,
                                              handle_fault<6>, handle_fault<7>};

void put_handler_first() {
  static size_t used = 0;
  static SpinLock installing;
  const std::unique_lock lock(installing, std::try_to_lock);
  if (!lock) return;
  struct sigaction current;
  sigaction(SIGSEGV, nullptr, &current);
  size_t index = 0;
  for (; index < used && displaced[index].sa_handler != current.sa_handler; ++index) {
  }
  for (const Handler ours : kHandlers) {
    if (current.sa_sigaction == ours) return;
  }
  if (index == kHandlerCount) return;
  if (index == used) displaced[used++] = current;
  struct sigaction action {};
  action.sa_sigaction = kHandlers[index];
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  sigaction(SIGSEGV, &action, nullptr);
}

GuardedRange* guard(uint8_t* start, size_t size, uint8_t* spare) {
  GuardedRange* range = ranges;
  while (range && (range->taken.load(std::memory_order_relaxed) || range->taken.exchange(true))) {
    range = range->next;
  }
  if (!range) {
    range = new GuardedRange;
    range->next = ranges;
    while (!ranges.compare_exchange_weak(range->next, range)) {
    }
  }
  range->size = size;
  range->spare = spare;
  range->state = GuardedRange::kShared;
  range->start = start;
  put_handler_first();
  return range;
}

void unguard(GuardedRange& range) {
  range.start = nullptr;
  range.taken = false;
}

}  // namespace

EditableMapping::EditableMapping(int fd, size_t size, uint64_t offset, const uint8_t* shared)
    : shared_(shared), size_(size) {
  const auto map = [&](int flags) {
    return mmap(nullptr, size, PROT_READ, flags, fd, static_cast<off_t>(offset));
  };
  void* views = map(MAP_SHARED);
  checked(views == MAP_FAILED ? -1 : 0, "mmap", size);
  void* spare = map(MAP_PRIVATE | MAP_NORESERVE);
  if (spare == MAP_FAILED) munmap(views, size);  // It succeeds, and so leaves errno alone.
  checked(spare == MAP_FAILED ? -1 : 0, "mmap", size);
  range_ = guard(static_cast<uint8_t*>(views), size, static_cast<uint8_t*>(spare));
}

EditableMapping::~EditableMapping() {
  uint8_t* const views = range_->start;
  if (range_->state == GuardedRange::kShared) munmap(range_->spare, size_);
  unguard(*range_);
  munmap(views, size_);
}

// An edit that begins after the check copies pages in which this view's bytes are already whole.
uint8_t* EditableMapping::open_view(const uint8_t* shared_address, uint64_t time_ns) {
  // Any library may replace the handler. Looking takes a system call, so it is done only so often.
  constexpr uint64_t kEveryNs = 20'000'000;
  if (time_ns - checked_ns_ >= kEveryNs) {
    checked_ns_ = time_ns;
    put_handler_first();
  }
  if (range_->state != GuardedRange::kShared) return nullptr;
  ++views_;
  return range_->start + (shared_address - shared_);
}

void EditableMapping::close_view() {
  if (--views_ == 0 && range_->state == GuardedRange::kPrivate) discard_edits();
}

const uint8_t* EditableMapping::shared_address_of(const uint8_t* address) const {
  const size_t offset = address - range_->start;
  return offset < size_ && range_->state == GuardedRange::kShared ? shared_ + offset : nullptr;
}

// The private mapping becomes the spare again. A PCI device's memory allows none of this, and its
// frames are copied from then on.
void EditableMapping::discard_edits() {
  if (madvise(range_->start, size_, MADV_DONTNEED) != 0) return;
  void* views = mremap(const_cast<uint8_t*>(shared_), 0, size_, MREMAP_MAYMOVE);
  if (views == MAP_FAILED) return;
  mprotect(views, size_, PROT_READ);
  range_->spare = range_->start.exchange(static_cast<uint8_t*>(views));
  range_->state = GuardedRange::kShared;
}

ReadOnlyNotice::ReadOnlyNotice(uint8_t* address, size_t size)
    : range_(guard(address, size, nullptr)) {}

ReadOnlyNotice::~ReadOnlyNotice() { unguard(*range_); }

}  // namespace framelane
