#include "lane/shares.h"

#include <algorithm>

namespace framelane {
namespace {

// A share with no member must not stop the writer, yet its workers may only be restarting.
constexpr size_t kMaxKeptFrames = 1024;
constexpr uint64_t kMaxKeptBytes = 256 << 20;
constexpr int64_t kKeptForNs = 60 * kSecond;

uint64_t users_seq(const Work& work) { return work.record.seq + work.record.skipped; }

}  // namespace

Member::Member(Share& share, const Parts& parts, uint64_t epoch, bool is_capped)
    : share_(share),
      id_(parts.id),
      depth_(parts.join.depth),
      max_held_(parts.join.max_held),
      process_(parts.process),
      control_(parts.control_fd, sizeof(Control), 0, true, true),
      side_(control_.as<Control>(), epoch, is_capped),
      page_(parts.page),
      watch_(parts.watch),
      bell_(parts.bell) {
  *side_.nap() = share.wants_reports;
}

uint64_t Member::room() const {
  const uint64_t unread = head() - watch_.cursor(), most = max_owed(depth_, max_held_);
  if (lacks_blocks || unread >= depth_ || owed() >= most) return 0;
  return std::min(depth_ - unread, most - owed());
}

Member& Shares::add(const Member::Parts& parts, uint64_t epoch) {
  const auto is_it = [&](const Share& share) {
    return share.status.name.view() == parts.join.share.view();
  };
  auto share = std::find_if(shares_.begin(), shares_.end(), is_it);
  if (share == shares_.end()) {
    if (shares_.size() >= kMaxShares) shares_.remove_if([](auto& old) { return !old.is_active; });
    if (shares_.size() >= kMaxShares) {
      throw Error(ErrorKind::kLimitExceeded, "a lane has at most ", kMaxShares, " shares");
    }
    share = shares_.emplace(shares_.end());
    share->status.name.assign(parts.join.share.view());
    share->empty_since_ns = now_ns();
  }
  Member& member = share->members.emplace_back(*share, parts, epoch, pool_.max_bytes != 0);
  if (share->members.size() == 1) share->allowance = 2 * share->waiting.size();
  share->is_active = true;
  share->has_overflowed = false;
  return member;
}

// Its views may live on, so the slots that it has marked are never written again.
void Shares::remove(Member& member) {
  Share& share = member.share_;
  reclaim(member);
  for (const auto& [seq, slot, notes] : member.settled_) {
    slot.block->is_retired = true;
    pool_.release(slot);
    pool_.release(notes);
  }
  for (const auto& [seq, work] : member.owed_) {
    work.slot.block->is_retired |= std::binary_search(marks_.begin(), marks_.end(), seq);
    seq <= member.watch_.cursor() ? retry(member, work) : wait(share, work);
  }
  share.members.remove_if([&](const Member& other) { return &other == &member; });
  share.empty_since_ns = now_ns();
}

void Shares::offer(const Record& record, Slot slot, Slot notes) {
  for (Share& share : shares_) {
    if (!share.is_active) continue;
    pool_.retain(slot);
    if (notes) pool_.retain(notes);
    wait(share, {record, slot, notes});
    while (share.members.empty() && share.waiting.size() > 1 &&
           (share.waiting.size() > kMaxKeptFrames || share.waiting_bytes > kMaxKeptBytes)) {
      drop_oldest(share);
    }
  }
}

// In the lane's order, so that a frame that is tried again comes first.
void Shares::wait(Share& share, const Work& work) {
  auto place = share.waiting.end();
  while (place != share.waiting.begin() && std::prev(place)->record.seq > work.record.seq) --place;
  share.waiting.insert(place, work);
  share.waiting_bytes += work.slot.block->stride();
}

Work Shares::take_first(Share& share) {
  const Work work = share.waiting.front();
  share.waiting.pop_front();
  share.waiting_bytes -= work.slot.block->stride();
  return work;
}

void Shares::retry(Member& member, Work work) {
  Share& share = member.share_;
  if (work.attempt == kMaxAttempts) {
    ++share.status.given_up;
    warn(share, concat("gave up frame ", users_seq(work), " after ", kMaxAttempts,
                       " attempts. Each member died, failed, or let go of it without done()."));
    return release(work);
  }
  ++share.status.retried;
  work.was_passed_on = false;
  work.failed_by[work.attempt++ - 1] = member.id_;
  wait(share, work);
}

void Shares::pass_on(Member& member, Work work) {
  work.was_passed_on = true;
  member.last_pass_ = ++member.share_.turns;
  wait(member.share_, work);
}

bool Shares::take_outcomes(Member& member) {
  auto& owed = member.owed_;
  for (; const auto entry = member.page_->entry_after(member.outcomes_seen_);
       ++member.outcomes_seen_) {
    const auto is_before = [](const Member::Dealt& dealt, uint64_t seq) { return dealt.seq < seq; };
    const auto found = std::lower_bound(owed.begin(), owed.end(), entry->seq, is_before);
    if (found == owed.end() || found->seq != entry->seq) return false;
    const Work& work = found->work;
    member.settled_.push_back({found->seq, work.slot, work.notes});
    if (entry->outcome == Outcome::kDone) {
      ++member.share_.status.done;
    } else {
      pool_.retain(work.slot);
      if (work.notes) pool_.retain(work.notes);
      entry->outcome == Outcome::kPassedOn ? pass_on(member, work) : retry(member, work);
    }
    owed.erase(found);
  }
  return true;
}

bool Shares::deal() {
  bool has_asked = false;
  for (Share& share : shares_) {
    deal(share);
    if (is_closed_) end_members_if_done(share);
    // The writer may never call again, so the link thread has to learn when it can go on.
    const bool wants_reports = is_closed_ || !share.waiting.empty();
    if (std::exchange(share.wants_reports, wants_reports) == wants_reports) continue;
    for (Member& member : share.members) store_relaxed(*member.side_.nap(), wants_reports);
    has_asked |= wants_reports;
  }
  if (has_asked) full_fence();  // Pairs with the one before a member looks at that word.
  return has_asked;
}

void Shares::deal(Share& share) {
  while (!share.waiting.empty()) {
    Member* const member = choose_for(share, share.waiting.front());
    if (!member) break;
    give(*member, take_first(share));
    share.allowance -= share.allowance > 0;
  }
  if (share.waiting.empty()) share.allowance = 0;
  if (is_closed_) drop_all(share, "the writer has closed, and no member is left to take them");
}

// A member that fails at once always has room, so a retry waits for one that has not tried.
// A frame that was passed on must not go round between members that nobody reads.
Member* Shares::choose_for(Share& share, const Work& work) const {
  const auto has_tried = [&](const Member& member) {
    return std::count(work.failed_by.begin(), work.failed_by.end(), member.id_) > 0;
  };
  const auto can_take = [&](const Member& member) {
    // After closing nothing may stay here, since this process may soon be gone.
    if (is_closed_) return member.owed() < kMaxOwed;
    if (work.attempt == 1 || member.lacks_blocks) return member.room() > 0;
    return member.owed() < max_owed(member.depth_, member.max_held_);
  };
  const auto rank = [&](const Member& member) {
    return std::tuple(work.was_passed_on ? member.last_pass_ : 0, has_tried(member),
                      !can_take(member), member.lacks_blocks, member.owed(), member.last_turn_);
  };
  Member* best = nullptr;
  for (Member& member : share.members) {
    if (!member.has_ended_ && (!best || rank(member) < rank(*best))) best = &member;
  }
  return best && can_take(*best) ? best : nullptr;
}

void Shares::give(Member& member, const Work& work) {
  Record record = work.record;
  record.seq = member.head() + 1;
  record.skipped = users_seq(work) - record.seq;
  record.flags |= work.attempt << kAttemptShift;
  member.owed_.push_back({record.seq, work});
  member.last_turn_ = ++member.share_.turns;
  member.side_.commit(record);
  if (member.watch_.needs_waking()) member.bell_.ring();
}

// All stay while any of them might still fail, and leave work. lane/siblings.cpp sees to it that
// members in one process do not wait for each other for ever.
void Shares::end_members_if_done(Share& share) {
  const auto owes = [](const Member& member) { return member.owed() > 0; };
  if (std::any_of(share.members.begin(), share.members.end(), owes)) return;
  for (Member& member : share.members) {
    if (std::exchange(member.has_ended_, true)) continue;
    member.side_.end(kClosed, "");
    member.bell_.ring();
  }
}

void Shares::reclaim(Member& member) {
  marks_.clear();
  member.watch_.for_each_mark([&](uint64_t seq) { marks_.push_back(seq); });
  std::sort(marks_.begin(), marks_.end());
  const uint64_t forked_seq = member.watch_.take_forked_seq();
  for (auto& [seq, work] : member.owed_) {
    if (seq > forked_seq) break;
    work.slot.block->is_retired = true;
  }
  const auto free_unless_marked = [&](const Member::Settled& frame) {
    frame.slot.block->is_retired |= frame.seq <= forked_seq;
    if (std::binary_search(marks_.begin(), marks_.end(), frame.seq)) return false;
    pool_.release(frame.slot);
    pool_.release(frame.notes);
    return true;
  };
  auto& settled = member.settled_;
  settled.erase(std::remove_if(settled.begin(), settled.end(), free_unless_marked), settled.end());
}

const Member* Shares::find_full(uint64_t unfinished) const {
  for (const Share& share : shares_) {
    uint64_t room = 0;
    const Member* busiest = nullptr;
    for (const Member& member : share.members) {
      room += member.room();
      if (!busiest || member.owed() > busiest->owed()) busiest = &member;
    }
    if (busiest && room + share.allowance / 2 <= share.waiting.size() + unfinished) return busiest;
  }
  return nullptr;
}

bool Shares::shed() {
  for (Share& share : shares_) {
    if (!share.members.empty() || share.waiting.empty()) continue;
    drop_oldest(share);
    return true;
  }
  return false;
}

void Shares::tidy(int64_t now_ns) {
  for (Share& share : shares_) {
    if (!share.members.empty() || now_ns - share.empty_since_ns < kKeptForNs) continue;
    drop_all(share, "it has had no member for a minute, and has ended");
    share.is_active = false;
  }
}

void Shares::drop_oldest(Share& share) {
  release(take_first(share));
  ++share.status.dropped;
  if (std::exchange(share.has_overflowed, true)) return;
  warn(share, "has no member, and drops its oldest frames from here on");
}

void Shares::drop_all(Share& share, const char* reason) {
  if (share.waiting.empty()) return;
  share.status.dropped += share.waiting.size();
  warn(share, concat("dropped ", share.waiting.size(), " frames: ", reason));
  while (!share.waiting.empty()) release(take_first(share));
}

uint64_t Shares::owed(pid_t except_process) const {
  uint64_t total = 0;
  for (const Share& share : shares_) {
    for (const Member& member : share.members) {
      total += member.process_ == except_process ? 0 : member.owed();
    }
  }
  return total;
}

void Shares::end(LaneState state, std::string_view cause) {
  is_closed_ = true;
  for (Share& share : shares_) {
    deal(share);
    uint64_t owed = 0;
    for (Member& member : share.members) {
      owed += member.owed();
      if (!std::exchange(member.has_ended_, true)) member.side_.end(state, cause);
      member.bell_.ring();
    }
    if (owed == 0) continue;
    warn(share, concat("has ", owed, " frames left to do, and no writer to retry them"));
  }
}

void Shares::clear() {
  for (Share& share : shares_) {
    for (Member& member : share.members) {
      share.status.owed += member.owed();
      for (const auto& dealt : member.owed_) release(dealt.work);
      for (const auto& frame : member.settled_) release({{}, frame.slot, frame.notes});
    }
    share.members.clear();
    while (!share.waiting.empty()) release(take_first(share));
  }
}

std::vector<ShareStatus> Shares::status() const {
  std::vector<ShareStatus> all;
  for (const Share& share : shares_) {
    ShareStatus& status = all.emplace_back(share.status);
    status.members = share.members.size();
    status.waiting = share.waiting.size();
    for (const Member& member : share.members) status.owed += member.owed();
  }
  return all;
}

void Shares::release(const Work& work) {
  pool_.release(work.slot);
  pool_.release(work.notes);
}

void Shares::warn(const Share& share, const std::string& text) {
  warnings_.push_back(concat("share \"", share.status.name.view(), "\" ", text));
}

}  // namespace framelane
