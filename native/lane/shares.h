// The writer's side of shares: who is dealt which frame, and what becomes of it.
// The writer serializes all calls.
#pragma once

#include <deque>
#include <list>

#include "lane/pool.h"
#include "os/waiter.h"
#include "protocol/messages.h"
#include "protocol/shares.h"
#include "protocol/slots.h"

namespace framelane {

// A frame that a share has yet to finish. It keeps its slots in use.
struct Work {
  Record record;
  Slot slot, notes;
  uint32_t attempt = 1;
  std::array<uint32_t, kMaxAttempts - 1> failed_by{};  // The ids of those that have tried.
  bool was_passed_on = false;                          // Since its last attempt.
};

struct Share;

class Member {
 public:
  struct Parts {
    uint32_t id;
    const Join& join;
    pid_t process;  // 0 where it is not known for sure.
    int control_fd;
    const MemberPage* page;
    ReaderWatch& watch;
    Bell& bell;
  };

  Member(Share& share, const Parts& parts, uint64_t epoch, bool is_capped);

  const Control& control() const { return *control_.as<Control>(); }
  uint64_t head() const { return side_.head(); }
  // Frames that it was dealt, and has neither done nor given back.
  uint64_t owed() const { return owed_.size(); }
  // How many more it may be dealt.
  uint64_t room() const;

  bool lacks_blocks = false;  // Then it is dealt nothing.

 private:
  friend class Shares;

  struct Dealt {
    uint64_t seq;
    Work work;
  };
  struct Settled {
    uint64_t seq;
    Slot slot, notes;
  };

  Share& share_;
  const uint32_t id_, depth_, max_held_;
  const pid_t process_;
  Mapping control_;
  WriterSide side_;
  const MemberPage* const page_;
  ReaderWatch& watch_;
  Bell& bell_;
  std::deque<Dealt> owed_;
  std::vector<Settled> settled_;  // Until their marks are clear.
  uint64_t outcomes_seen_ = 0, last_turn_ = 0;
  uint64_t last_pass_ = 0;  // The turn in which it last passed a frame on.
  bool has_ended_ = false;
};

struct Share {
  ShareStatus status{};
  std::list<Member> members;
  std::deque<Work> waiting;
  uint64_t waiting_bytes = 0, turns = 0;
  // What piled up with no member must not stop the writer when one joins. So many half frames may
  // wait, and each that is dealt takes one off: the writer then gets half of the members' pace.
  uint64_t allowance = 0;
  int64_t empty_since_ns = 0;
  bool is_active = true;  // If not, only its counts are left.
  bool wants_reports = false, has_overflowed = false;
};

class Shares {
 public:
  explicit Shares(Pool& pool) : pool_(pool) {}

  bool empty() const { return shares_.empty(); }
  Member& add(const Member::Parts& parts, uint64_t epoch);
  // Follows take_outcomes(). What it owes goes to the others.
  void remove(Member& member);

  // For a frame that has just been committed. deal() follows.
  void offer(const Record& record, Slot slot, Slot notes);
  // False if its log makes no sense.
  bool take_outcomes(Member& member);
  // True if it has just asked for reports. Members must then be looked at again.
  bool deal();
  // Frees the slots that it is done with and has unmarked.
  void reclaim(Member& member);

  // The member that owes most, of a share that has no room beyond `unfinished` frames. Or null.
  const Member* find_full(uint64_t unfinished) const;
  // Gives up a frame that waits for a share with no member. False if there is none.
  bool shed();
  // Forgets the shares that have had no member for long.
  void tidy(int64_t now_ns);

  // No frame and no member will come any more. deal() then ends a share once it is done.
  void close() { is_closed_ = true; }
  // Frames that members owe, but for those in `except_process`.
  uint64_t owed(pid_t except_process = -1) const;
  // Tells every member, and counts what is not done.
  void end(LaneState state, std::string_view cause);
  void clear();

  std::vector<ShareStatus> status() const;
  // Lines for the log, each to follow the lane's name.
  std::vector<std::string> take_warnings() { return std::exchange(warnings_, {}); }

 private:
  void deal(Share& share);
  Member* choose_for(Share& share, const Work& work) const;
  void give(Member& member, const Work& work);
  void retry(Member& member, Work work);
  void pass_on(Member& member, Work work);
  void wait(Share& share, const Work& work);
  Work take_first(Share& share);
  void drop_oldest(Share& share);
  void drop_all(Share& share, const char* reason);
  void end_members_if_done(Share& share);
  void release(const Work& work);
  void warn(const Share& share, const std::string& text);

  Pool& pool_;
  std::list<Share> shares_;
  std::vector<uint64_t> marks_;
  std::vector<std::string> warnings_;
  bool is_closed_ = false;
};

}  // namespace framelane
