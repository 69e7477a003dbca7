// Siblings are members of one share in one process. After the writer has closed, a member waits
// for its share to be done. That would be for ever where a sibling needs the waiting thread, or has
// no thread. Only this process can tell, and none of the ways out leaves a frame with no member.
#include <mutex>

#include "lane/reader.h"

namespace framelane {
namespace {

constexpr int64_t kCheckEveryNs = 50 * kMillisecond;
// Too short a time only moves frames to a member that is idle.
constexpr int64_t kUnreadAfterNs = 200 * kMillisecond;

}  // namespace

// `own` has nothing to read or to finish. `blocks` if no other task of this thread can run.
void Reader::check_siblings(const std::shared_ptr<Connection>& own, bool blocks) {
  const LinkLock link;
  if (std::lock_guard lock(lock_); std::exchange(own->has_checked_siblings_, true)) return;
  if (own->has_ended()) return;
  bool has_siblings = false;
  for (const auto& resident : residents()) {
    const auto sibling = std::dynamic_pointer_cast<Reader>(resident);
    if (!sibling || sibling.get() == this || sibling->options.share != options.share) continue;
    const auto& connections = sibling->connections_;
    const auto is_same_writer = [&](const auto& other) { return other->epoch == own->epoch; };
    const auto found = std::find_if(connections.begin(), connections.end(), is_same_writer);
    if (found == connections.end() || (*found)->has_ended()) continue;
    const std::shared_ptr<Connection> other = *found;
    has_siblings = true;

    std::unique_lock lock(sibling->lock_);
    const pid_t holder = other->duties_ > 0 ? other->taken_by_ : 0;
    const bool has_seen_end = other->has_seen_end_;
    lock.unlock();
    if (holder == 0) {
      sibling->pass_on_if_unread(*other);
    } else if (holder == thread_id() && (blocks || sibling->task == task)) {
      // The caller would wait for itself. It still has the sibling, for any retries.
      if (!options.reconnect) return leave_share(*own);
    } else if (!has_seen_end && !is_thread_alive(holder)) {
      // As if its process had died. One that read to the end may have handed its frames on.
      sibling->leave_share(*other);
    }
  }
  if (!has_siblings) return;
  call_later(kCheckEveryNs, [own] {
    Reader& reader = *own->reader_;
    if (std::lock_guard lock(reader.lock_); !own->is_detached_) own->has_checked_siblings_ = false;
    reader.wake();
  });
}

// The writer deals what it owes to the others.
void Reader::leave_share(Connection& connection) {
  if (!options.reconnect) return end(end_of_stream());
  forget(connection);
  transport_->connection_ended();
}

// It stays a member, since a thread may yet come to read it.
void Reader::pass_on_if_unread(Connection& connection) {
  {
    std::lock_guard lock(lock_);
    const uint64_t cursor = connection.side_.cursor();
    const uint64_t unread = std::min<uint64_t>(connection.unread(), kMaxOwed);
    if (unread == 0 || connection.duties_ > 0) return;
    if (std::exchange(connection.unread_from_, cursor + 1) != cursor + 1) {
      connection.unread_since_ns_ = now_ns();
    }
    if (now_ns() - connection.unread_since_ns_ < kUnreadAfterNs) return;
    connection.side_.skip(cursor + unread);
    connection.skipped_since_ -= unread;  // They do not count as dropped.
    for (uint64_t seq = cursor + 1; seq <= cursor + unread; ++seq) {
      connection.page_.as<MemberPage>()->log(seq, Outcome::kPassedOn);
    }
  }
  connection.report_progress();
  wake();
}

}  // namespace framelane
