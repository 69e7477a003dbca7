/* A share with two members: native/protocol/shares.h and Shares, one shared access per step.
 *
 * test_models.py sets the bounds (FRAMES, POOL, DEPTH, GIVE_BACKS in all, and DEATHS of up to 2),
 * and may name one step to leave out (NO_...). With CLOSING the writer closes after its last frame.
 * Otherwise it never calls again, and only a report or a hang-up makes it look at its members.
 *
 * Stores land at once and in order, so a missing release or fence is a swap of two steps. A
 * member's ring and bell are a FIFO reader's: slots.pml and wakeups.pml check those. */

#define MAX_ATTEMPTS 3
#define NUMBERS (FRAMES + GIVE_BACKS + DEPTH + 2) /* More than one member can be dealt. */
#define SLOTS (POOL + 2)                          /* The pool replaces those that are retired. */
#define NOBODY 2
#define bit_of(n) (1 << (n))

/* The properties. Each has a name so that a violation says which one it was. */
bool overwritten, done_twice, wrong_attempt, nonsense_log, lost, stuck, was_given_up;
inline forbid(property, happened) { property = happened; assert(!property) }

/* What really became of each frame. */
bool is_done[FRAMES + 1], is_in_hand[FRAMES + 1];
byte failures[FRAMES + 1], views[SLOTS], give_backs, deaths;

typedef Member {
  /* The writer stores these. */
  byte head, frame[NUMBERS], attempt[NUMBERS];
  bool must_report, has_ended;
  /* The member stores these. It holds one frame at a time. */
  byte cursor, mark, outcome_count, outcome[NUMBERS];
  /* Its socket. */
  bool has_reported, hung_up;
  /* What the writer keeps to itself. `owed` and `settled` have a bit for each number. */
  byte known_cursor, outcomes_seen, owed_count;
  short owed, settled;
  bool is_removed
}
Member members[2];
bool killed[2];
/* Running beside a dying member is the same as running beside a paused one that dies later. */
#define is_dying(m) (killed[m] && !members[m].hung_up)
byte payload[SLOTS];
bool news = true; /* For a writer that waits in a call: something has changed since it looked. */

/* What Writer and Shares keep to themselves. `waiting` has a bit for each frame. */
byte written, waiting, usable = POOL, users[SLOTS];
byte slot_of[FRAMES + 1], attempt_of[FRAMES + 1] = 1, failed_by[FRAMES + 1] = NOBODY;
bool retired[SLOTS], given_up[FRAMES + 1], dropped[FRAMES + 1], wants_reports, is_closed;
hidden byte f, n, k, best;

#define is_here(m) (!members[m].is_removed)
#define has_room(m) (is_here(m) && members[m].head - members[m].known_cursor < DEPTH && \
                     members[m].owed_count < DEPTH + 1)
#define can_take(m) (is_closed -> is_here(m) && !members[m].has_ended : has_room(m))
#define rank(m, f) ((failed_by[f] == m) * NUMBERS + members[m].owed_count)
#define is_full ((is_here(0) || is_here(1)) && (waiting != 0 || !has_room(0) && !has_room(1)))
#define slot_at(m, n) slot_of[members[m].frame[n]]

inline retry(m, f) {
  if
#ifndef NO_ATTEMPT_LIMIT
  :: attempt_of[f] == MAX_ATTEMPTS ->
     forbid(wrong_attempt, failures[f] != MAX_ATTEMPTS);
#ifdef SHOW_GIVING_UP
     forbid(was_given_up, true);
#endif
     given_up[f] = true; users[slot_of[f]]--
#endif
  :: else -> attempt_of[f]++; failed_by[f] = m; waiting = waiting | bit_of(f)
  fi
}

inline take_outcome(m) {
  n = members[m].outcome[members[m].outcomes_seen] / 2;
  f = members[m].frame[n];
  forbid(nonsense_log, !(members[m].owed & bit_of(n)));
  members[m].owed = members[m].owed ^ bit_of(n);
  members[m].owed_count--;
  members[m].settled = members[m].settled | bit_of(n);
  if
  :: members[m].outcome[members[m].outcomes_seen] % 2 -> users[slot_of[f]]++; retry(m, f)
  :: else
  fi;
  members[m].outcome[members[m].outcomes_seen] = 0;
  members[m].outcomes_seen++
}

/* One step, since a published outcome never changes. */
inline take_outcomes(m) {
  do
  :: is_here(m) && members[m].outcomes_seen < members[m].outcome_count -> take_outcome(m)
  :: else -> break
  od;
  skip
}

inline refresh(m) { members[m].known_cursor = members[m].cursor }

inline drop_waiting() {
  for (f : 1 .. FRAMES) {
    if
    :: waiting & bit_of(f) -> forbid(lost, deaths < 2); dropped[f] = true; users[slot_of[f]]--
    :: else
    fi
  }
  waiting = 0
}

inline deal() {
  for (f : 1 .. FRAMES) {
    best = (can_take(0) && (!can_take(1) || rank(0, f) <= rank(1, f)) -> 0 : 1);
    if
    :: (waiting & bit_of(f)) && can_take(best) ->
       waiting = waiting ^ bit_of(f);
       n = members[best].head + 1;
       members[best].frame[n] = f;
       members[best].attempt[n] = attempt_of[f];
       members[best].owed = members[best].owed | bit_of(n);
       members[best].owed_count++;
       members[best].head = n
    :: else
    fi
  }
  if :: is_closed -> drop_waiting(); end_if_idle(0); end_if_idle(1) :: else fi
}

inline end_if_idle(m) {
#ifdef NO_STAYING_FOR_OTHERS
  members[m].has_ended = members[m].has_ended || members[m].owed == 0
#else
  members[m].has_ended = members[m].has_ended || members[0].owed == 0 && members[1].owed == 0
#endif
}

inline look_at(m) {
  if
  :: d_step { is_here(m); refresh(m) }
     d_step { take_outcomes(m) }
  :: !is_here(m)
  fi
}

inline update_shares() {
  do
  :: look_at(0);
     look_at(1);
     d_step {
       deal();
#ifdef NO_REPORTS_AFTER_CLOSING
       has_asked = !wants_reports && waiting != 0;
       wants_reports = waiting != 0
#else
       has_asked = !wants_reports && (is_closed || waiting != 0);
       wants_reports = is_closed || waiting != 0
#endif
     }
#ifndef NO_ASKING_FOR_REPORTS
     d_step {
       members[0].must_report = wants_reports && is_here(0);
       members[1].must_report = wants_reports && is_here(1)
     }
#endif
#ifdef NO_LOOK_AFTER_ASKING
     has_asked = false;
#endif
     if :: d_step { has_asked; has_asked = false } :: !has_asked -> break fi
  od
}

inline reclaim(m) {
  for (n : 1 .. NUMBERS - 1) {
    if
#ifdef NO_MARK_CHECK
    :: members[m].settled & bit_of(n) ->
#else
    :: (members[m].settled & bit_of(n)) && members[m].mark != n ->
#endif
       members[m].settled = members[m].settled ^ bit_of(n);
       users[slot_at(m, n)]--
    :: else
    fi
  }
  skip
}

/* One step, since the page of a member that has hung up no longer changes. */
inline remove(m) {
  d_step {
    members[m].hung_up && is_here(m);
#ifndef NO_LAST_CURSOR
    refresh(m);
#endif
#ifndef NO_LAST_OUTCOMES
    take_outcomes(m);
#endif
#ifndef NO_RETIRING
    if
    :: members[m].mark != 0 && !retired[slot_at(m, members[m].mark)] ->
       retired[slot_at(m, members[m].mark)] = true; usable++
    :: else
    fi;
#endif
    for (n : 1 .. NUMBERS - 1) {
      f = members[m].frame[n];
      if :: members[m].settled & bit_of(n) -> users[slot_of[f]]-- :: else fi;
      if
      :: (members[m].owed & bit_of(n)) && n <= members[m].known_cursor -> retry(m, f)
#ifndef NO_DEALING_AGAIN
      :: (members[m].owed & bit_of(n)) && n > members[m].known_cursor ->
         waiting = waiting | bit_of(f)
#endif
      :: else
      fi;
      members[m].frame[n] = 0; members[m].attempt[n] = 0; members[m].outcome[n - 1] = 0
    }
    /* Forgetting the rest merges states. */
    members[m].head = 0; members[m].cursor = 0; members[m].known_cursor = 0; members[m].mark = 0;
    members[m].has_ended = false; members[m].must_report = false;
    members[m].outcome_count = 0; members[m].outcomes_seen = 0; members[m].has_reported = false;
    members[m].owed = 0; members[m].owed_count = 0; members[m].settled = 0;
    members[m].is_removed = true; news = true
  }
}

inline write_if_room() {
  if :: !is_here(0) && !is_here(1) -> drop_waiting() :: else fi;
  best = SLOTS;
  for (k : 0 .. usable - 1) {
    if :: best == SLOTS && users[k] == 0 && !retired[k] -> best = k :: else fi
  }
  if
  :: best < SLOTS && !is_full ->
     forbid(overwritten, views[best] > 0);
     written++; payload[best] = written; slot_of[written] = best; users[best]++;
     waiting = waiting | bit_of(written);
     has_written = true; news = true
  :: else
  fi
}

/* Each option is one turn of Writer's lock, by a caller or by the link thread. */
proctype writer() provided (!is_dying(0) && !is_dying(1)) {
  bool has_asked, has_written, is_calling;
end:
  do
  :: if
     :: d_step { written < FRAMES && news; news = false; is_calling = true }
#ifdef CLOSING
     :: d_step { written == FRAMES && !is_closed; is_closed = true }
#endif
     :: d_step { members[0].has_reported; members[0].has_reported = false }
     :: d_step { members[1].has_reported; members[1].has_reported = false }
     :: remove(0)
     :: remove(1)
     fi;
look:
     update_shares();
     if
     :: is_calling ->
        d_step { reclaim(0) }
        d_step { reclaim(1) }
        d_step { is_calling = false; write_if_room() }
        if :: d_step { has_written; has_written = false } goto look :: !has_written fi
     :: else
     fi
  od
}

#define me members[m]

/* Connection::tell_writer, after the store in `step`. */
#define store_by(step) d_step { step; news = written < FRAMES }
#define report_if(condition) me.has_reported = me.has_reported || condition
#ifdef NO_REPORT_FENCE
#define tell_after(step, is_urgent) \
  is_asked = me.must_report; store_by(step); report_if(is_asked || is_urgent); is_asked = false
#else
#define tell_after(step, is_urgent) store_by(step); report_if(me.must_report || is_urgent)
#endif

inline accept() {
  me.cursor++;
  in_hand = me.frame[me.cursor];
  forbid(overwritten, payload[slot_of[in_hand]] != in_hand);
  forbid(done_twice, is_done[in_hand] || is_in_hand[in_hand]);
  forbid(wrong_attempt, me.attempt[me.cursor] != failures[in_hand] + 1 ||
                        me.attempt[me.cursor] > MAX_ATTEMPTS);
  is_in_hand[in_hand] = true;
  views[slot_of[in_hand]]++
}

inline let_go(has_failed) {
  is_in_hand[in_hand] = false;
  if :: has_failed -> failures[in_hand]++ :: else -> is_done[in_hand] = true fi;
  in_hand = 0
}

inline count_outcome() { let_go(gives_back); me.outcome_count++ }

#ifdef NO_REPORT_OF_GIVING_BACK
#define must_tell false
#else
#define must_tell gives_back
#endif

inline settle() {
#ifdef NO_LOG_RELEASE
  d_step { count_outcome() }
  tell_after(me.outcome[me.outcome_count - 1] = 2 * me.cursor + gives_back, must_tell);
#else
  me.outcome[me.outcome_count] = 2 * me.cursor + gives_back;
  tell_after(count_outcome(), must_tell);
#endif
  gives_back = false
}

/* The outcome and the end of the mark come in either order. */
proctype member(byte m) provided (!is_dying(1 - m)) {
  byte in_hand;
  bool gives_back, is_asked;
  {
    skip; /* A block cannot begin with a label. */
end:
    do
    :: d_step { me.cursor < me.head && me.mark == 0 && in_hand == 0; me.mark = me.cursor + 1 }
       tell_after(accept(), false)
    :: if
       :: in_hand != 0
       :: d_step { in_hand != 0 && give_backs < GIVE_BACKS; give_backs++; gives_back = true }
       fi;
       settle()
    :: d_step { me.mark != 0; views[slot_at(m, me.mark)]--; me.mark = 0; news = written < FRAMES }
    :: me.has_ended && me.cursor == me.head && me.mark == 0 && in_hand == 0 -> break
    od
  } unless { killed[m] };
  atomic { /* The kernel closes the socket. The mark and the view stay. */
    if :: in_hand != 0 -> let_go(true) :: else fi;
    me.hung_up = true; gives_back = false; is_asked = false
  }
}

#define may_die(m) (deaths < DEATHS && !members[m].hung_up && !is_dying(0) && !is_dying(1))

inline check_the_end() {
  d_step {
    forbid(stuck, written < FRAMES || is_closed && (is_here(0) || is_here(1)));
    for (f : 1 .. FRAMES) {
      if
      :: is_done[f] || given_up[f]
      :: else ->
         forbid(stuck, (waiting & bit_of(f)) && deaths < 2 || members[0].owed || members[1].owed);
         forbid(lost, !(waiting & bit_of(f)) && !dropped[f])
      fi
    }
    skip
  }
}

init {
  atomic { run writer(); run member(0); run member(1) }
  /* At any step, or never. This stands for close() too. */
  do
  :: d_step { may_die(0); killed[0] = true; deaths++ }
  :: d_step { may_die(1); killed[1] = true; deaths++ }
  :: break
  od;
  timeout; /* Nothing else can move. */
  check_the_end()
}
