#include "lane/wait_set.h"

#include <poll.h>

#include <algorithm>
#include <mutex>

namespace framelane {
namespace {

using WatchedReaders = std::vector<Reader::Watched>;

// If none is ready and there is time, `watched` says what to wait for.
std::vector<size_t> look(const Readers& readers, const Wait& wait, WatchedReaders& watched) {
  std::vector<size_t> ready;
  watched.clear();
  for (size_t i = 0; i < readers.size(); ++i) {
    const bool may_sleep = ready.empty() && wait.timeout_ns != 0;
    if (may_sleep) watched.reserve(readers.size());
    if (readers[i]->is_ready(may_sleep ? &watched.emplace_back() : nullptr)) ready.push_back(i);
  }
  return ready;
}

bool has_news(const WatchedReaders& watched) {
  return std::any_of(watched.begin(), watched.end(), [](auto& one) { return one.has_news(); });
}

void sleep_on(WatchedReaders& watched, Caller& caller, int64_t duration_ns) {
  std::vector<pollfd> descriptors(watched.size());
  for (size_t i = 0; i < watched.size(); ++i) {
    watched[i].arm();
    descriptors[i] = {watched[i].ticket.fd, POLLIN, 0};
  }
  const timespec timeout{duration_ns / kSecond, duration_ns % kSecond};
  if (!has_news(watched)) {
    run_slowly(caller, [&] { ppoll(descriptors.data(), descriptors.size(), &timeout, nullptr); });
  }
  for (size_t i = 0; i < watched.size(); ++i) {
    if (descriptors[i].revents != 0) Waiter::sleep(watched[i].ticket, 0);
    watched[i].disarm();
  }
}

}  // namespace

std::vector<size_t> wait_for_any(const Readers& readers, Wait& wait) {
  for (WatchedReaders watched;;) {
    if (auto ready = look(readers, wait, watched); !ready.empty()) return ready;
    const int64_t slice_ns = wait.next_slice_ns();
    if (slice_ns == 0) return {};
    wait.caller.check_interrupt();
    sleep_on(watched, wait.caller, slice_ns);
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
    if (const auto indices = look(*readers, wait, watched); !indices.empty()) {
      wait.succeeded();
      Readers ready;
      for (const size_t index : indices) ready.push_back((*readers)[index]);
      return ready;
    }
    const auto any_news = [&] { return waiter_.nudges() != nudges || has_news(watched); };
    const auto around_sleep = [&](bool is_before) {
      for (Reader::Watched& one : watched) is_before ? one.arm() : one.disarm();
    };
    if (is_interrupted_ || !wait.until(waiter_, nullptr, any_news, around_sleep)) break;
  }
  return {};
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
