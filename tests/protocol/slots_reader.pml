/* The reader of slots.pml: ReaderSide, driven as Reader drives it. */

#define NOTHING 255
#define has_ended (memory[STATE] != 0 || hung_up[WRITER])
#define has_frame (is_fifo -> memory[ENTRY(cursor + 1, 0)] == cursor + 1 : memory[HEAD] > cursor)
#define free_mark (held[0] == NOTHING -> 0 : MARKS - 1)

inline mark_and_copy() {
  store_release(READER, MARK(free_mark), seq);
  first_word = memory[ENTRY(seq, 1)];
  second_word = memory[ENTRY(seq, 2)]
}

inline recheck() {
#ifndef NO_MARK_FENCE
  full_fence(READER);
#endif
#if defined(NO_EXACT_HORIZON)
  overtaken = memory[HORIZON] > seq + WINDOW;
#elif !defined(NO_HORIZON_CHECK)
  overtaken = memory[HORIZON] > seq + WINDOW - 1;
#endif
#if defined(NO_LAP_MARGIN)
  overtaken = overtaken || memory[HEAD] - seq >= RING;
#elif !defined(NO_LAP_CHECK)
  overtaken = overtaken || memory[HEAD] - seq >= RING - 1;
#endif
}

/* From here on the frame's bytes are in use. */
inline accept() {
  d_step {
    forbid(torn_record, first_word != second_word || first_word / SLOTS != seq);
    forbid(overwritten, memory[PAYLOAD(first_word % SLOTS)] > seq);
    forbid(unfinished, memory[PAYLOAD(first_word % SLOTS)] < seq);
    assert(seq > cursor);
    views[first_word % SLOTS]++;
    held[free_mark] = first_word % SLOTS;
    cursor = seq
  }
}

inline take() {
  seq = (is_fifo -> cursor + 1 : oldest_in_window(cursor, memory[HEAD]));
  mark_and_copy();
  if :: is_fifo :: else -> recheck() fi;
  if
  :: atomic {
       overtaken;
       /* Each retry is owed to a newer frame, so a reader cannot spin on a dead writer. */
       forbid(futile_retry, head < seq + WINDOW && memory[HEAD] < seq + WINDOW);
       store_release(READER, MARK(free_mark), 0)
     }
  :: atomic {
       !overtaken;
       accept();
#ifdef NO_CURSOR_RELEASE
       store_relaxed(READER, CURSOR, seq)
#else
       store_release(READER, CURSOR, seq)
#endif
     }
  fi;
  d_step { seq = 0; first_word = 0; second_word = 0; overtaken = false }
}

inline unmark(m) {
  atomic {
    held[m] != NOTHING && buffer[READER].size < BUFFER_SIZE;
    views[held[m]]--; held[m] = NOTHING;
    store_release(READER, MARK(m), 0)
  }
}

proctype reader() provided (!is_dying(WRITER)) {
  byte cursor, seq, first_word, second_word;
  byte held[MARKS] = NOTHING;
  bool overtaken;
  {
    if
    :: d_step { membership == joined; cursor = start }
       do
       :: has_frame && held[free_mark] == NOTHING -> take()
       :: unmark(0)
#if MARKS > 1
       :: unmark(1)
#endif
#ifdef NO_END_BEFORE_QUEUE
       :: !has_frame ->
          if
          :: has_ended -> forbid(missed_frame, cursor < memory[HEAD]); break
          :: else
          fi
#else
       :: has_ended && held[free_mark] == NOTHING ->
          if
          :: has_frame -> take()
          :: else -> forbid(missed_frame, cursor < memory[HEAD] || cursor < head); break
          fi
#endif
       od
    :: membership == 0 && hung_up[WRITER]
    fi
  } unless { killed[READER] };
  atomic { /* Reader::forget(), then the socket closes. The marks and the views stay. */
    drained(READER);
    hung_up[READER] = true;
    cursor = 0; seq = 0; first_word = 0; second_word = 0; overtaken = false;
    held[0] = NOTHING; held[MARKS - 1] = NOTHING
  }
}
