/* One seat of an ivshmem lane: native/protocol/seats.h, as ivshmem_writer.cpp and
 * ivshmem_reader.cpp drive it, one shared access per step.
 *
 * The region begins with what an earlier writer and reader left. A writer may evict the reader at
 * any time, and may die at any step, after which the next takes over. The reader may give up its
 * seat and claim it again. test_models.py sets the bounds (WRITERS, GRANTS, TOKENS, FRAMES for each
 * writer, and FIFO, which is 0 for a latest reader), and may name one step to leave out (NO_...).
 *
 * With WITH_RIVAL a second reader competes for the seat. With WITH_LATE_GRANT the earlier writer was
 * only paused, within give(), and goes on after it has been replaced.
 *
 * Records are left to slots.pml: frame `seq` lies in slot seq % 2. Also left out are the frames of
 * a replaced writer, against which there are checksums, and a full table of seats. */

#define WRITER 0
#define READER 1
#define SIDES 2

#define PAYLOAD(seq) ((seq) % 2)
#define HEAD 2
#define HORIZON 3
#define CLAIM 4
#define REQUEST 5
#define JOIN 6 /* Whether the reader is a FIFO reader. */
#define READY 7
#define CURSOR 8
#define MARK 9
#define GRANT 10
#define GRANT_CHECK 11 /* A checksum, modelled as the count of the grant that it fits. */
#define START 12
#define OWNER 13
#define WORDS 14

/* A payload is stamped with its writer. A start, a cursor and a mark are stamped with the count of
 * their grant. Only the properties look at stamps. */
#define stamped(stamp, value) ((stamp) * 8 + (value))
#define stamp_of(word) ((word) / 8)
#define value_of(word) ((word) % 8)
#define OLD 9 /* The stamp, epoch, token and grant number of what was there before. */
#define RIVAL 8 /* A token. */
#define LATE 7 /* A grant. */

#ifdef NO_NEW_NUMBER
#define number_of(count) OLD
#else
#define number_of(count) (count)
#endif

/* The properties. Each has a name so that a violation says which one it was. */
bool overwritten, other_writer, uncleared_page, wrong_grant, shared_seat, was_read;
inline forbid(property, happened) { property = happened; assert(!property) }

byte grants, epoch_of[OLD + 1], token_of[OLD + 1], seat_holders;

inline landed(side, to) { skip }

#include "memory.pml"

/* What the writer keeps to itself. */
byte epoch = 1, head, occupant, void_token, known_cursor;
bool killed, is_granted, keeps_queue, is_ready, is_marked;

inline forget_occupant() {
  occupant = 0; known_cursor = 0; is_granted = false; keeps_queue = false; is_ready = false
}

inline take_over() {
  memory[OWNER] = epoch;
#ifndef NO_TAKEOVER_REVOKE
  store_release(WRITER, GRANT, 0);
#endif
#ifndef NO_TAKEOVER_FENCE
  full_fence(WRITER);
#endif
#ifndef NO_CONTROL_RESET
  store_relaxed(WRITER, HEAD, 0);
#endif
  store_relaxed(WRITER, HORIZON, 0)
}

inline give() {
  d_step {
    grants++;
    epoch_of[grants] = epoch; token_of[grants] = occupant;
    is_granted = true;
    keeps_queue = memory[JOIN];
    known_cursor = (keeps_queue || head == 0 -> head : head - 1)
  }
  store_relaxed(WRITER, GRANT_CHECK, grants);
  store_relaxed(WRITER, START, stamped(grants, known_cursor));
#ifdef NO_GRANT_RELEASE
  store_relaxed(WRITER, GRANT, number_of(grants))
#else
  store_release(WRITER, GRANT, number_of(grants))
#endif
}

inline dismiss() {
#ifndef NO_EVICTION_REVOKE
  store_release(WRITER, GRANT, 0);
#endif
#ifndef NO_EVICTION_FENCE
  full_fence(WRITER);
#endif
  d_step { void_token = occupant; forget_occupant() }
}

inline believe(at_word) {
  forbid(uncleared_page, memory[at_word] != 0 && stamp_of(memory[at_word]) != grants)
}

inline read_page() {
#ifdef NO_READY_CHECK
  is_ready = is_granted;
#else
  is_ready = is_ready || (is_granted && memory[READY] == number_of(grants));
#endif
  if
  :: is_ready ->
     d_step {
       believe(CURSOR);
       known_cursor = (memory[CURSOR] == 0 -> known_cursor : value_of(memory[CURSOR]))
     }
     d_step { believe(MARK); is_marked = value_of(memory[MARK]) == head - 1 }
  :: else
  fi
}

/* Frame head + 1 needs the slot of frame head - 1. The horizon was raised after the last commit, so
 * that its fence cannot stand in for that of a revocation. */
inline write_frame() {
  if :: head >= 2 -> read_page() :: else fi;
  if
  :: head >= 2 && (is_marked || (keeps_queue && known_cursor < head - 1)) -> is_marked = false
  :: else ->
     store_relaxed(WRITER, PAYLOAD(head + 1), stamped(epoch, head + 1));
     atomic { store_release(WRITER, HEAD, head + 1); head++ }
     if
     :: head >= 2 && head < FRAMES -> store_relaxed(WRITER, HORIZON, head)
     :: else
     fi;
     full_fence(WRITER)
  fi
}

#ifdef NO_REQUEST_CHECK
#define has_request true
#else
#define has_request (memory[REQUEST] == occupant)
#endif

proctype writer() {
  do
  :: {
       take_over();
end:   do
       :: d_step {
            occupant == 0 && memory[CLAIM] != 0 && memory[CLAIM] != void_token;
            occupant = memory[CLAIM]
          }
       :: occupant != 0 && !is_granted && grants < GRANTS && has_request -> give()
       :: occupant != 0 -> dismiss() /* It is silent or faulty, or has left. */
       :: head < FRAMES -> write_frame()
       od
     } unless { killed };
     atomic { /* The lock file is free only once the dead writer's stores have arrived. */
       drained(WRITER);
       forget_occupant();
       head = 0; void_token = 0; is_marked = false; killed = false;
       epoch++
     }
  od
}

inline claim_seat() {
#ifdef NO_COMPARE_AND_SWAP
  memory[CLAIM] == 0;
  d_step {
#else
  d_step {
    memory[CLAIM] == 0;
#endif
    token++; memory[CLAIM] = token;
    seat_holders++; forbid(shared_seat, seat_holders > 1)
  }
  store_relaxed(READER, JOIN, FIFO);
#ifdef NO_REQUEST_RELEASE
  store_relaxed(READER, REQUEST, token)
#else
  store_release(READER, REQUEST, token)
#endif
}

#define checked memory[GRANT_CHECK]

/* Leaves `number` at 0 unless there is a whole grant for this token, from the owner. The code also
 * looks whether it is revoked already. Safety does not need that, since each frame is validated. */
inline read_grant() {
  d_step { memory[GRANT] != 0 && memory[GRANT] != last_number; number = memory[GRANT] }
  d_step { count = stamp_of(memory[START]); cursor = value_of(memory[START]) }
  d_step {
#ifndef NO_TOKEN_CHECK
    number = (token_of[checked] == token -> number : 0);
#endif
#ifndef NO_FIELD_CHECK
    number = (checked == count && number_of(checked) == number -> number : 0)
#endif
  }
#ifndef NO_OWNER_CHECK
  number = (memory[OWNER] == epoch_of[count] -> number : 0)
#endif
}

inline get_ready() {
  d_step {
    forbid(wrong_grant, number != number_of(count) || token_of[count] != token);
    last_number = number
  }
#ifndef NO_CLEARING
  store_relaxed(READER, CURSOR, 0);
  store_relaxed(READER, MARK, 0);
#endif
#ifdef NO_READY_RELEASE
  store_relaxed(READER, READY, number)
#else
  store_release(READER, READY, number)
#endif
}

/* memory.pml never reorders loads, so a missing fence is shown by swapping the two. */
inline copy_and_validate() {
#if defined(NO_VALIDATION_FENCE)
  is_valid = memory[GRANT] == number;
  copy = memory[PAYLOAD(seq)];
#elif defined(NO_VALIDATION)
  d_step { copy = memory[PAYLOAD(seq)]; is_valid = true }
#else
  copy = memory[PAYLOAD(seq)];
  d_step { full_fence(READER); is_valid = memory[GRANT] == number }
#endif
}

inline take() {
  d_step { memory[HEAD] > cursor; seq = (FIFO -> cursor + 1 : memory[HEAD]) }
  store_release(READER, MARK, stamped(count, seq));
  if
  :: FIFO
  :: else -> d_step { full_fence(READER); seq = (memory[HORIZON] > seq -> 0 : seq) }
  fi;
  if :: seq != 0 -> copy_and_validate() :: else fi;
  atomic {
    if
    :: is_valid ->
       forbid(other_writer, stamp_of(copy) != epoch_of[count]);
       forbid(overwritten, value_of(copy) != seq);
#ifdef SHOW_A_READ
       forbid(was_read, seq == FRAMES && epoch_of[count] == WRITERS && count == GRANTS);
#endif
       cursor = seq
    :: else
    fi;
    seq = 0; copy = 0;
    store_release(READER, MARK, 0)
  }
  if
  :: atomic { is_valid; is_valid = false; store_release(READER, CURSOR, stamped(count, cursor)) }
  :: else
  fi
}

proctype reader() {
  byte token, number, last_number, count, cursor, seq, copy;
  bool is_valid;
end_unseated:
  do
  :: token < TOKENS ->
end_claiming:
     claim_seat();
end_seated:
     do
     :: read_grant();
        if
        :: number != 0 ->
           get_ready();
           do
           :: take()
           :: break /* It has found its grant revoked, or is about to close. */
           od
        :: else
        fi;
        atomic { number = 0; count = 0; cursor = 0 }
     :: d_step { drained(READER); memory[CLAIM] = 0; seat_holders-- } break
     od
  od
}

proctype replaced_writer() {
  memory[OWNER] != OLD;
  if /* It was paused before one of these stores. */
  :: memory[GRANT_CHECK] = LATE; memory[START] = stamped(LATE, 0)
  :: memory[START] = stamped(LATE, 0)
  :: skip
  fi;
  memory[GRANT] = LATE
}

init {
  d_step {
    memory[PAYLOAD(1)] = stamped(OLD, 1); memory[HEAD] = 1;
    memory[REQUEST] = OLD; memory[JOIN] = !FIFO; memory[READY] = OLD;
    memory[CURSOR] = stamped(OLD, 1); memory[MARK] = stamped(OLD, 1);
    memory[GRANT] = OLD; memory[GRANT_CHECK] = OLD; memory[START] = stamped(OLD, 0);
    memory[OWNER] = OLD;
    epoch_of[OLD] = OLD; token_of[OLD] = OLD; epoch_of[LATE] = OLD; token_of[LATE] = 1
  }
  atomic { run writer(); run reader(); run cache(WRITER); run cache(READER) }
#ifdef WITH_LATE_GRANT
  run replaced_writer();
#endif
end:
  do
  :: d_step { epoch < WRITERS && !killed; killed = true }
#ifdef WITH_RIVAL
  :: d_step { memory[CLAIM] == 0; memory[CLAIM] = RIVAL; seat_holders++ }
  :: d_step { memory[CLAIM] == RIVAL; memory[CLAIM] = 0; seat_holders-- }
#endif
  od
}
