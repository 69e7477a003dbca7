// How a writer ends: at once, with its process, or once its shares are done.
#include <unistd.h>

#include <cstdlib>

#include "lane/writer.h"

namespace framelane {
namespace {

// Without glibc's on_exit the status is not known, and counts as 0.
void call_at_exit(void (*function)(int status, void* argument), void* argument) {
#ifdef __GLIBC__
  on_exit(function, argument);
#else
  function(0, argument);
#endif
}

}  // namespace

void Writer::end(LaneState state, std::string_view cause) {
  state_ = state;
  // Shares come first, so that a member who sees the lane's end has been dealt all its frames.
  if (state == kClosed) shares_.close();
  update_shares();
  if (state == kFailed) shares_.end(state, shortened(cause, 8 * kCauseWords));
  side_.end(state, shortened(cause, 8 * kCauseWords));
  for (const auto& reader : readers_) reader->bell.ring();
}

// The address goes first, so that a reader who sees the end finds the name free.
void Writer::stop_writing() {
  tidying_.stop();
  transport_->stop_admitting();
  std::lock_guard lock(lock_);
  owes_ending_ = check_open() && !is_inherited();
  is_closed_ = true;
  if (state_ == kOpen) state_ = kClosed;
}

void Writer::tell_readers(const Failure& failure) {
  const auto keep_alive = shared_from_this();
  {
    std::lock_guard lock(lock_);
    if (std::exchange(owes_ending_, false) && !is_inherited()) {
      was_replaced_ = owner_ && load_acquire(*owner_) != epoch;
      if (!was_replaced_ && !failure) transport_->before_clean_end(side_.head());
      if (!was_replaced_) end(failure ? kFailed : kClosed, failure.value_or(""));
      awaits_shares_ = !failure && shares_.owed() > 0;
    }
  }
  if (!awaits_shares_ || is_inherited()) return let_go();
  log_warnings();
  waiter_.nudge();
  const auto outlast = [](int, void* writer) {
    if (const auto alive = static_cast<std::weak_ptr<Writer>*>(writer)->lock()) {
      alive->outlast_shares();
    }
  };
  call_at_exit(outlast, new std::weak_ptr<Writer>(keep_alive));
}

void Writer::outlast_shares() {
  constexpr int64_t kPatienceNs = 5 * kSecond;
  if (is_inherited()) return;
  int64_t since_ns = now_ns();
  for (uint64_t last = 0; now_ns() - since_ns < kPatienceNs; sleep_ns(kMillisecond)) {
    std::lock_guard lock(lock_);
    const uint64_t owed = awaits_shares_ ? shares_.owed(getpid()) : 0;
    if (owed == 0) break;
    if (std::exchange(last, owed) != owed) since_ns = now_ns();
  }
  const LinkLock link;
  if (awaits_shares_) let_go();
}

void Writer::let_go() {
  if (has_let_go_) return;
  const auto keep_alive = shared_from_this();
  if (std::lock_guard lock(lock_); std::exchange(awaits_shares_, false) && !is_inherited()) {
    update_shares();
    shares_.end(kClosed, "");
  }
  if (!is_inherited()) log_warnings();
  transport_->close();
  Blocks spent;
  {
    std::lock_guard lock(lock_);
    has_let_go_ = true;
    blamed_ = nullptr;
    shares_.clear();
    readers_.clear();
    for (const Frame& frame : queued_) held_.push_back(frame);
    for (const Frame& frame : held_) {
      pool_.release(frame.slot);
      pool_.release(frame.notes);
    }
    queued_.clear();
    held_.clear();
    pool_.retire_all();
    spent = pool_.sweep();
    for (const auto& block : pool_.blocks()) block->file.close();
    control_.discard();
  }
  waiter_.close();
  remove_resident(this);
  if (on_change && !is_inherited()) on_change();
}

void Writer::close(const Failure& failure) {
  const LinkLock link;
  if (is_closed_) return;
  stop_writing();
  tell_readers(failure);
}

void Writer::close_until_exit(int64_t patience_ns, const Failure& if_late) {
  const LinkLock link;
  if (is_closed_) return;
  stop_writing();
  if (!owes_ending_) return tell_readers(if_late);
  waiter_.nudge();
  call_later(patience_ns, [self = shared_from_this(), if_late] { self->decide_ending(if_late); });
  const auto decide = [](int status, void* writer) {
    (*static_cast<std::shared_ptr<Writer>*>(writer))
        ->decide_ending(status == 0 ? Failure()
                                    : concat("its program exited with status ", status));
  };
  call_at_exit(decide, new std::shared_ptr<Writer>(shared_from_this()));
}

void Writer::decide_ending(const Failure& failure) {
  const LinkLock link;
  if (owes_ending_) tell_readers(failure);
}

void Writer::abandon() {
  is_abandoned_ = true;
  stop_writing();
  tell_readers(std::nullopt);
}

}  // namespace framelane
