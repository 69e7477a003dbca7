#include "lane/wait_set.h"

#include <poll.h>
#include <sys/epoll.h>

#include <algorithm>
#include <mutex>

namespace framelane {
namespace {

using WatchedReaders = std::vector<Reader::Watched>;

// With `may_sleep`, and if none is ready, `watched` says what to wait for.
template <class List>
std::vector<size_t> look(const List& readers, bool may_sleep, WatchedReaders& watched) {
  std::vector<size_t> ready;
  watched.clear();
  if (may_sleep) watched.reserve(readers.size());
  for (size_t i = 0; i < readers.size(); ++i) {
    if (!readers[i]->is_ready(may_sleep ? &watched.emplace_back() : nullptr)) continue;
    if (ready.empty()) ready.reserve(readers.size() - i);
    ready.push_back(i);
    may_sleep = false;
  }
  return ready;
}

bool has_news(const WatchedReaders& watched) {
  return std::any_of(watched.begin(), watched.end(), [](auto& one) { return one.has_news(); });
}

// ppoll pays for every descriptor on every sleep. So a thread that keeps sleeping on the same
// readers gets an epoll of theirs. It holds no reader, and a descriptor that is closed leaves it.
class RepeatedSleeps {
 public:
  // An epoll whose events are indices into `watched`, which is armed. -1 where there is none.
  int epoll_for(const WatchedReaders& watched) {
    if (birth_.inherited()) {
      epoll_.release();  // Its number may be another's by now.
      *this = {};
    }
    // A later sleeper's descriptor is new each time, and a closed reader has none.
    const auto is_lasting = [](auto& one) { return one.ticket.first && one.ticket.fd >= 0; };
    if (watched.size() < kFewestReaders) return -1;
    if (!std::all_of(watched.begin(), watched.end(), is_lasting)) return -1;
    const auto is_same = [](auto& one, uint64_t token) { return one.reader->join.token == token; };
    if (!std::equal(watched.begin(), watched.end(), tokens_.begin(), tokens_.end(), is_same)) {
      *this = {};
      for (const auto& one : watched) tokens_.push_back(one.reader->join.token);
    }
    if (++sleeps_ == kSleepsToRepay) epoll_ = make_epoll(watched);
    return epoll_.get();
  }

 private:
  static constexpr size_t kFewestReaders = 8;
  static constexpr uint64_t kSleepsToRepay = 16;

  static Descriptor make_epoll(const WatchedReaders& watched) {
    Descriptor epoll(epoll_create1(EPOLL_CLOEXEC));
    for (size_t i = 0; i < watched.size(); ++i) {
      epoll_event event{EPOLLIN, {}};
      event.data.u64 = i;
      if (epoll_ctl(epoll.get(), EPOLL_CTL_ADD, watched[i].ticket.fd, &event) < 0) return {};
    }
    return epoll;
  }

  Birth birth_;
  std::vector<uint64_t> tokens_;
  uint64_t sleeps_ = 0;
  Descriptor epoll_;
};

void sleep_in_epoll(int epoll, const WatchedReaders& watched, int64_t duration_ns) {
  // epoll_wait counts whole milliseconds, and what is left of the time makes another sleep.
  if (duration_ns < kMillisecond) Waiter::sleep({false, epoll}, duration_ns);
  epoll_event events[64];
  const int count = epoll_wait(epoll, events, 64, static_cast<int>(duration_ns / kMillisecond));
  for (int i = 0; i < count; ++i) Waiter::sleep(watched[events[i].data.u64].ticket, 0);
}

void sleep_in_ppoll(const WatchedReaders& watched, int64_t duration_ns) {
  std::vector<pollfd> descriptors;
  descriptors.reserve(watched.size());
  for (const auto& one : watched) descriptors.push_back({one.ticket.fd, POLLIN, 0});
  const timespec timeout{duration_ns / kSecond, duration_ns % kSecond};
  ppoll(descriptors.data(), descriptors.size(), &timeout, nullptr);
  for (size_t i = 0; i < watched.size(); ++i) {
    if (descriptors[i].revents != 0) Waiter::sleep(watched[i].ticket, 0);
  }
}

void sleep_on(WatchedReaders& watched, Caller& caller, int64_t duration_ns) {
  thread_local RepeatedSleeps repeated;
  for (Reader::Watched& one : watched) one.arm();
  if (!has_news(watched)) {
    run_slowly(caller, [&] {
      const int epoll = repeated.epoll_for(watched);
      epoll < 0 ? sleep_in_ppoll(watched, duration_ns)
                : sleep_in_epoll(epoll, watched, duration_ns);
    });
  }
  for (Reader::Watched& one : watched) one.disarm();
}

}  // namespace

std::vector<size_t> wait_for_any(const std::vector<Reader*>& readers, Wait& wait) {
  WatchedReaders watched;
  // A look that prepares no sleep is cheaper, and a busy caller needs no other.
  std::vector<size_t> ready = look(readers, false, watched);
  return ready.empty() && wait.timeout_ns != 0 ? sleep_until_any(readers, wait) : ready;
}

std::vector<size_t> sleep_until_any(const std::vector<Reader*>& readers, Wait& wait) {
  for (WatchedReaders watched;;) {
    const int64_t slice_ns = wait.next_slice_ns();
    std::vector<size_t> ready = look(readers, slice_ns != 0, watched);
    if (!ready.empty() || slice_ns == 0) return ready;
    wait.caller.check_interrupt();
    sleep_on(watched, wait.caller, slice_ns);
    for (size_t i = 0; i < readers.size(); ++i) {
      if (watched[i].has_news() && readers[i]->is_ready()) ready.push_back(i);
    }
    if (!ready.empty()) return ready;
  }
}

std::shared_ptr<const Readers> WaitSet::members() {
  std::lock_guard lock(lock_);
  return members_;
}

// A wait that is under way keeps the list that it began with.
template <class Change>
void WaitSet::change_members(Change change) {
  if (birth_.inherited()) return;
  std::shared_ptr<const Readers> before;
  {
    std::lock_guard lock(lock_);
    Readers changed = *members_;
    change(changed);
    before = std::exchange(members_, std::make_shared<const Readers>(std::move(changed)));
  }
  waiter_.nudge();
}

void WaitSet::add(std::shared_ptr<Reader> reader) {
  // One that has ended has no descriptor, and is ready.
  if (const LinkLock link; !reader->ending()) connect_bell(reader->fd(), waiter_.fd());
  change_members([&](Readers& readers) { readers.push_back(std::move(reader)); });
}

void WaitSet::remove(const Reader& reader) {
  change_members([&](Readers& readers) {
    const auto is_it = [&](const auto& member) { return member.get() == &reader; };
    readers.erase(std::remove_if(readers.begin(), readers.end(), is_it), readers.end());
  });
}

Readers WaitSet::wait(Wait& wait) {
  for (WatchedReaders watched; !birth_.inherited();) {
    const uint64_t nudges = waiter_.nudges();
    const auto readers = members();
    if (const auto indices = look(*readers, wait.timeout_ns != 0, watched); !indices.empty()) {
      wait.succeeded();
      Readers ready;
      for (const size_t index : indices) ready.push_back((*readers)[index]);
      return ready;
    }
    const auto any_news = [&] { return waiter_.nudges() != nudges || has_news(watched); };
    const auto around_sleep = [&](bool is_before) {
      for (Reader::Watched& one : watched) is_before ? one.arm() : one.disarm();
    };
    if (is_woken_ && is_woken_.exchange(false)) break;
    if (is_interrupted_ || !wait.until(waiter_, nullptr, any_news, around_sleep)) break;
  }
  return {};
}

void WaitSet::wake() {
  is_woken_ = true;
  waiter_.nudge();
}

void WaitSet::interrupt() {
  is_interrupted_ = true;
  waiter_.nudge();
}

void WaitSet::close() {
  interrupt();
  waiter_.close();
  change_members([](Readers& readers) { readers.clear(); });
}

}  // namespace framelane
