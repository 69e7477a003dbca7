/* One side of a polling ping-pong: hand_off SIDE BYTES SECONDS
 *
 * Side 0 leads, and prints each round trip's nanoseconds as a binary uint64. Side 1 echoes. The
 * steps are those of iceoryx2_hand_off/src/main.rs.
 */
#define _DEFAULT_SOURCE
#include <framelane.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { STOP = 0, WARM_UP = 1000, MOST_SAMPLES = 1 << 22 };

static fl_writer* writer;
static fl_reader* reader;
static fl_draft* draft;
static int64_t words;

static void check(fl_status status) {
  if (status == FL_OK) return;
  fprintf(stderr, "%s\n", fl_last_error());
  exit(1);
}

static uint64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

static void loan(void) {
  const fl_array like = {.tensor = {.ndim = 1, .shape = &words, .dtype = {kDLUInt, 64, 1}}};
  check(fl_writer_loan(writer, &like, 1, FL_FOREVER, &draft));
}

/* The next loan overlaps the peer's work. */
static void send(uint64_t value) {
  *(uint64_t*)fl_draft_array(draft, 0)->tensor.data = value;
  check(fl_draft_publish(draft, NULL, NULL));
  loan();
}

static uint64_t receive(void) {
  fl_frame* frame;
  check(fl_reader_read(reader, FL_FOREVER, &frame));
  const uint64_t value = *(const uint64_t*)fl_frame_array(frame, 0)->tensor.data;
  fl_frame_release(frame, NULL);
  return value;
}

static void round_trip(uint64_t value) {
  send(value);
  if (receive() != value) abort();
}

static void lead(double seconds) {
  static uint64_t times[MOST_SAMPLES];
  size_t count = 0;
  for (uint64_t value = 1; value <= WARM_UP; ++value) round_trip(value);
  uint64_t start = now_ns();
  for (const uint64_t end = start + seconds * 1e9; start < end && count < MOST_SAMPLES; ++count) {
    round_trip(count + 1);
    const uint64_t now = now_ns();
    times[count] = now - start;
    start = now;
  }
  send(STOP);
  fwrite(times, sizeof *times, count, stdout);
}

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const char* lanes[] = {"from0", "from1"};
  const int side = atoi(argv[1]);
  words = atol(argv[2]) / 8;
  fl_reader_options options = FL_READER_OPTIONS_INIT;
  options.spin_ns = INT64_MAX;
  check(fl_writer_open(lanes[side], NULL, &writer));
  check(fl_reader_open(lanes[1 - side], &options, &reader));
  check(fl_writer_wait_for_readers(writer, 1, FL_FOREVER));
  loan();
  if (side == 0) lead(atof(argv[3]));
  for (uint64_t value; side == 1 && (value = receive()) != STOP;) send(value);
  fl_draft_discard(draft, NULL);
  fl_reader_close(reader);
  fl_writer_close(writer);
  return 0;
}
