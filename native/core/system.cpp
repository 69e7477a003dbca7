#include "system.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <system_error>
#include <thread>

namespace framelane {

uint32_t fork_count = 0;
std::atomic<uint32_t> forks_begun{0};
[[maybe_unused]] static const int counting_forks =
    pthread_atfork([] { ++forks_begun; }, nullptr, [] { ++fork_count; });

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

void start_thread(const char* name, std::function<void()> body) {
  std::thread([name, body = std::move(body)] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  }).detach();
}

Mapping::Mapping(int fd, size_t size, uint64_t offset, bool writable, bool populate)
    : lead_(offset % sysconf(_SC_PAGESIZE)), size_(lead_ + size) {
  void* pages =
      mmap(nullptr, size_, PROT_READ | (writable ? PROT_WRITE : 0),
           MAP_SHARED | (populate ? MAP_POPULATE : 0), fd, static_cast<off_t>(offset - lead_));
  checked(pages == MAP_FAILED ? -1 : 0, "mmap");
  address_ = static_cast<char*>(pages) + lead_;
}

Mapping::Mapping(const Mapping* original) : lead_(original->lead_), size_(original->size_) {
  void* pages = mremap(original->first_page(), 0, size_, MREMAP_MAYMOVE);
  checked(pages == MAP_FAILED ? -1 : 0, "mremap");
  address_ = static_cast<char*>(pages) + lead_;
}

Mapping::~Mapping() { munmap(first_page(), size_); }

void Mapping::discard() {
  // If this fails, the file stays mapped until the destructor, which is harmless.
  mmap(first_page(), size_, PROT_READ | PROT_WRITE,
       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

Bell::Bell() : fd_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {}

Bell::Bell(int fd_to_duplicate)
    : fd_(fd_to_duplicate < 0 ? -1 : checked(fcntl(fd_to_duplicate, F_DUPFD_CLOEXEC, 0), "dup")) {}

void connect_bell(int bell_fd, int epoll_fd) {
  epoll_event event{};
  event.events = EPOLLIN | EPOLLET;
  checked(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, bell_fd, &event), "epoll_ctl");
}

void Bell::ring() {
  if (birth_.inherited()) return;
  std::lock_guard lock(mutex_);
  if (fd_ >= 0) eventfd_write(fd_, 1);
}

void Bell::close() {
  std::unique_lock lock(mutex_, std::defer_lock);
  if (!birth_.inherited()) lock.lock();
  if (fd_ >= 0) ::close(fd_);
  fd_ = -1;
}

}  // namespace framelane
