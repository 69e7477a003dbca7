/* The slot protocol of native/protocol/slots.h and Writer, one shared access per step.
 *
 * test_models.py sets the bounds (FRAMES, RING, POOL, MARKS of 1 or 2, and DEPTH, which is 0 for a
 * latest reader, or with a WINDOW for a recent one), and may name one step to leave out (NO_...).
 * A side that is stuck shows as an invalid end state. Sleeping is taken to work here: wakeups.pml
 * checks that.
 *
 * There is one reader. Readers never see each other, and a second only protects more frames. */

#define WRITER 0
#define READER 1
#define SIDES 2
#define is_fifo (DEPTH != 0)
#ifndef WINDOW
#define WINDOW 1
#endif
#define oldest_in_window(cursor, head) (head - cursor > WINDOW -> head - WINDOW + 1 : cursor + 1)

/* The pool is capped at POOL slots, and replaces those that are retired. */
#define SLOTS (POOL + MARKS)
#define DRAFT 255

/* A payload is one word, its seq. Both words of a record's body name its seq and its slot. */
#define PAYLOAD(slot) (slot)
#define HEAD SLOTS
#define HORIZON (SLOTS + 1)
#define STATE (SLOTS + 2)
#define ENTRY(seq, i) (SLOTS + 3 + (seq) % RING * 3 + i)
#define CURSOR (SLOTS + 3 + RING * 3)
#define MARK(m) (CURSOR + 1 + m)
#define WORDS MARK(MARKS)

/* The properties. Each has a name so that a violation says which one it was. */
bool overwritten, unfinished, torn_record, missed_frame, futile_retry;
inline forbid(property, happened) { property = happened; assert(!property) }

byte views[SLOTS];
bool news = true; /* The page or the membership has changed since the writer last looked. */

inline landed(side, to) {
  if
  :: to < SLOTS -> forbid(overwritten, views[to] > 0)
  :: side != WRITER -> news = true
  :: else
  fi
}

#include "memory.pml"

bool killed[SIDES], hung_up[SIDES];

/* Running beside a dying side is the same as running beside a paused one that dies later. */
#define is_dying(side) (killed[side] && !hung_up[side])

mtype = { joined, removed };
mtype membership;
byte start;

/* What Writer and ReaderWatch keep to themselves. */
byte head, usable = POOL, frame_in[SLOTS], known_cursor;
bool retired[SLOTS], marked[SLOTS];
hidden byte s;

#define is_full (membership == joined && is_fifo && head - known_cursor >= DEPTH)

inline refresh() {
  d_step {
    if
    :: memory[CURSOR] == 0 && known_cursor == start
    :: else ->
       /* A working reader is never taken for a faulty one. */
       assert(known_cursor <= memory[CURSOR] && memory[CURSOR] <= head);
       known_cursor = memory[CURSOR]
    fi
  }
}

inline read_mark(m) {
  for (s : 0 .. SLOTS - 1) {
    marked[s] = marked[s] || (frame_in[s] != 0 && frame_in[s] == memory[MARK(m)])
  }
}

inline read_marks() {
  d_step { read_mark(0); skip }
#if MARKS > 1
  d_step { read_mark(1); skip }
#endif
}

inline read_page() {
  if
  :: membership == joined ->
#ifdef NO_CURSOR_BEFORE_MARKS
     read_marks(); refresh()
#else
     refresh(); read_marks()
#endif
  :: else
  fi
}

#ifdef NO_KEEPING_THE_WINDOW
#define oldest_wanted head
#else
#define oldest_wanted (is_fifo -> known_cursor + 1 : oldest_in_window(known_cursor, head))
#endif
#define is_queued (membership == joined && frame_in[s] >= oldest_wanted)

inline reclaim() {
  store_relaxed(WRITER, HORIZON, head);
#ifndef NO_HORIZON_FENCE
  full_fence(WRITER);
#endif
  read_page();
  d_step {
    for (s : 0 .. SLOTS - 1) {
      if
      :: frame_in[s] < head && !marked[s] && !is_queued -> frame_in[s] = 0
      :: else
      fi;
      marked[s] = false
    }
    skip
  }
}

inline take_slot() {
  d_step {
    for (s : 0 .. usable - 1) {
      if
      :: draft == DRAFT && frame_in[s] == 0 && !retired[s] -> draft = s; frame_in[s] = DRAFT
      :: else
      fi
    }
    news = news || draft != DRAFT
  }
}

inline claim() {
  if :: is_full -> refresh() :: else fi;
  if
  :: is_full
  :: else ->
     take_slot();
     if :: draft == DRAFT -> reclaim(); take_slot() :: else fi
  fi
}

inline commit() {
  store_relaxed(WRITER, ENTRY(head + 1, 2), (head + 1) * SLOTS + draft);
  store_relaxed(WRITER, ENTRY(head + 1, 1), (head + 1) * SLOTS + draft);
#ifdef NO_ENTRY_RELEASE
  store_relaxed(WRITER, ENTRY(head + 1, 0), head + 1);
#else
  store_release(WRITER, ENTRY(head + 1, 0), head + 1);
#endif
  atomic {
#ifdef NO_HEAD_RELEASE
    store_relaxed(WRITER, HEAD, head + 1);
#else
    store_release(WRITER, HEAD, head + 1);
#endif
    head++; frame_in[draft] = head; draft = DRAFT
  }
#ifndef NO_COMMIT_FENCE
  full_fence(WRITER)
#endif
}

inline add_reader() {
  d_step {
    membership == 0;
    start = (is_fifo || WINDOW > 1 || head == 0 -> head : head - 1);
    known_cursor = start;
    membership = joined
  }
}

/* One step, since the page of a reader that has hung up no longer changes. */
inline remove_reader() {
  d_step {
    membership == joined && hung_up[READER];
#ifndef NO_RETIRING
    read_mark(0); read_mark(MARKS - 1);
#endif
    for (s : 0 .. SLOTS - 1) {
      if :: marked[s] && !retired[s] -> retired[s] = true; usable++ :: else fi;
      marked[s] = false
    }
    membership = removed; known_cursor = 0; news = true
  }
}

/* Each option is one turn of Writer's lock. */
proctype writer() provided (!is_dying(READER)) {
  byte draft = DRAFT;
  bool may_reclaim;
  {
    do
    :: add_reader()
#ifndef NO_REMOVAL
    :: remove_reader()
#endif
    :: d_step { head < FRAMES && draft == DRAFT && news; news = false; may_reclaim = false }
       claim()
    :: atomic { draft != DRAFT; store_relaxed(WRITER, PAYLOAD(draft), head + 1) }
       commit(); may_reclaim = true
    :: d_step { may_reclaim; may_reclaim = false }
       reclaim()
    :: head == FRAMES -> store_release(WRITER, STATE, 1); break
    od
  } unless { killed[WRITER] };
  atomic { /* The kernel closes the socket. Forgetting the dead side's state merges states. */
    drained(WRITER);
    d_step {
      for (s : 0 .. SLOTS - 1) { frame_in[s] = 0; retired[s] = false; marked[s] = false }
      hung_up[WRITER] = true;
      known_cursor = 0; head = 0; usable = 0; draft = 0; may_reclaim = false
    }
  }
}

#include "slots_reader.pml"

init {
  atomic { run writer(); run reader(); run cache(WRITER); run cache(READER) }
  /* At any step, or never. For a reader this stands for close() too: its views live on. */
  if
  :: killed[WRITER] = true
  :: killed[READER] = true
  :: skip
  fi
}
