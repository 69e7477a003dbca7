/* What only a real C process can show: scenarios SCENARIO LANE. Each prints "ok" at its end. */
#define _DEFAULT_SOURCE
#include <framelane.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) CHECK((call) == FL_OK)
#define DEADLINE_NS INT64_C(20000000000)

enum { WORDS = 512, THREADS = 4, FRAMES_PER_THREAD = 2000 };

static const char* lane;
static fl_writer* writer;
static fl_reader* reader;

static void fail(int line, const char* condition) {
  fprintf(stderr, "line %d: %s (last error: %s)\n", line, condition, fl_last_error());
  _exit(1);
}

static void open_both(void) {
  fl_reader_options options = FL_READER_OPTIONS_INIT;
  options.max_held = 64;
  OK(fl_writer_open(lane, NULL, &writer));
  OK(fl_reader_open(lane, &options, &reader));
}

static fl_status loan(int64_t timeout_ns, fl_draft** draft) {
  int64_t shape[] = {WORDS};
  const fl_array words = {.tensor = {.ndim = 1, .shape = shape, .dtype = {kDLInt, 32, 1}}};
  return fl_writer_loan(writer, &words, 1, timeout_ns, draft);
}

static fl_status put(int32_t value, int64_t timeout_ns) {
  fl_draft* draft;
  const fl_status status = loan(timeout_ns, &draft);
  if (status != FL_OK) return status;
  int32_t* words = fl_draft_array(draft, 0)->tensor.data;
  for (int i = 0; i < WORDS; ++i) words[i] = value;
  return fl_draft_publish(draft, NULL, NULL);
}

static int32_t value_of(const fl_frame* frame) {
  const int32_t* words = fl_frame_find(frame, NULL)->data;
  for (int i = 1; i < WORDS; ++i) CHECK(words[i] == words[0]);
  return words[0];
}

static int32_t take(void) {
  fl_frame* frame;
  OK(fl_reader_read(reader, DEADLINE_NS, &frame));
  const int32_t value = value_of(frame);
  fl_frame_release(frame, NULL);
  return value;
}

static int status_of(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  return status;
}

static void interrupt_both(int number) {
  (void)number;
  fl_reader_interrupt(reader);
  fl_writer_interrupt(writer);
}

static void ignore(int number) { (void)number; }

static void signal_often(void (*handler)(int)) {
  const struct sigaction action = {.sa_handler = handler};
  const struct itimerval often = {{0, 200}, {0, 200}};
  CHECK(sigaction(SIGALRM, &action, NULL) == 0 && setitimer(ITIMER_REAL, &often, NULL) == 0);
}

/* Signals land anywhere, also while the library holds its locks. */
static void signals(void) {
  fl_frame* frame;
  uint8_t ready;
  open_both();
  signal_often(ignore);
  CHECK(fl_reader_read(reader, 10000000, &frame) == FL_TIMEOUT);
  signal_often(interrupt_both);
  CHECK(fl_reader_read(reader, FL_FOREVER, &frame) == FL_INTERRUPTED);
  CHECK(fl_wait(&reader, 1, FL_FOREVER, &ready) == FL_INTERRUPTED);
  CHECK(fl_writer_wait_for_readers(writer, 2, FL_FOREVER) == FL_INTERRUPTED);
  for (int i = 0; i < 20000; ++i) {
    OK(put(i, FL_FOREVER));
    CHECK(take() == i);
  }
  for (int i = 0; i < 5; ++i) OK(put(i, FL_FOREVER));
  CHECK(put(5, FL_FOREVER) == FL_INTERRUPTED);
}

static int frame_pipe[2];
static uint8_t times_seen[THREADS * FRAMES_PER_THREAD];

static void* keep_writing(void* first) {
  for (int i = 0; i < FRAMES_PER_THREAD; ++i) OK(put(*(int*)first + i, DEADLINE_NS));
  return NULL;
}

/* Each frame's two releases race, and a third thread may be reading the next. */
static void* keep_reading(void* unused) {
  fl_frame* frame;
  for (fl_status status;
       (status = fl_reader_read(reader, DEADLINE_NS, &frame)) != FL_END_OF_STREAM;) {
    if (status == FL_LIMIT_EXCEEDED) {
      usleep(100);
      continue;
    }
    OK(status);
    fl_frame_retain(frame);
    CHECK(write(frame_pipe[1], &frame, sizeof frame) == sizeof frame);
    ++times_seen[value_of(frame)];
    fl_frame_release(frame, NULL);
  }
  return unused;
}

static void* keep_releasing(void* unused) {
  for (fl_frame* frame; read(frame_pipe[0], &frame, sizeof frame) == sizeof frame;) {
    value_of(frame);
    fl_frame_release(frame, NULL);
  }
  return unused;
}

static void threads(void) {
  pthread_t writing[THREADS], reading[THREADS], releasing[THREADS];
  int firsts[THREADS];
  open_both();
  CHECK(pipe(frame_pipe) == 0);
  for (int i = 0; i < THREADS; ++i) {
    firsts[i] = i * FRAMES_PER_THREAD;
    CHECK(pthread_create(&writing[i], NULL, keep_writing, &firsts[i]) == 0);
    CHECK(pthread_create(&reading[i], NULL, keep_reading, NULL) == 0);
    CHECK(pthread_create(&releasing[i], NULL, keep_releasing, NULL) == 0);
  }
  for (int i = 0; i < THREADS; ++i) pthread_join(writing[i], NULL);
  fl_writer_close(writer);
  for (int i = 0; i < THREADS; ++i) pthread_join(reading[i], NULL);
  close(frame_pipe[1]);
  for (int i = 0; i < THREADS; ++i) pthread_join(releasing[i], NULL);
  for (size_t i = 0; i < sizeof times_seen; ++i) CHECK(times_seen[i] == 1);
  fl_reader_stats stats = FL_READER_STATS_INIT;
  OK(fl_reader_get_stats(reader, &stats));
  CHECK(stats.held == 0 && stats.received == sizeof times_seen);
  fl_reader_close(reader);
}

/* The child frees all that it inherited, and the parent's lane goes on. */
static void forks(void) {
  fl_frame *held, *frame;
  fl_draft *draft, *spare;
  int go_on[2];
  open_both();
  OK(put(7, 0));
  OK(fl_reader_read(reader, DEADLINE_NS, &held));
  OK(loan(0, &draft));
  OK(loan(0, &spare));
  struct pollfd news = {fl_reader_fd(reader), POLLIN, 0};
  CHECK(fl_reader_read(reader, 0, &frame) == FL_TIMEOUT && pipe(go_on) == 0);
  const pid_t child = fork();
  if (child == 0) {
    uint8_t byte;
    close(go_on[1]);
    CHECK(read(go_on[0], &byte, 1) == 0);
    CHECK(value_of(held) == 7);
    CHECK(put(1, 0) == FL_CLOSED && fl_draft_publish(draft, NULL, NULL) == FL_CLOSED);
    CHECK(fl_writer_wait_for_readers(writer, 1, 0) == FL_CLOSED);
    CHECK(fl_reader_read(reader, 0, &frame) == FL_CLOSED);
    fl_draft_discard(spare, NULL);
    fl_frame_release(held, NULL);
    interrupt_both(0);
    fl_reader_close(reader);
    fl_writer_close(writer);
    lane = "of the child";
    open_both();
    OK(put(8, 0));
    CHECK(take() == 8);
    exit(0);
  }
  fl_frame_release(held, NULL);
  for (int i = 100; i < 150; ++i) {
    OK(put(i, DEADLINE_NS));
    CHECK(take() == i);
  }
  CHECK(fl_reader_read(reader, 0, &frame) == FL_TIMEOUT);
  OK(put(9, DEADLINE_NS));
  close(go_on[1]);
  CHECK(status_of(child) == 0);
  CHECK(poll(&news, 1, 20000) == 1 && take() == 9);
  OK(fl_draft_publish(draft, NULL, NULL));
  fl_draft_discard(spare, NULL);
}

static void exit_without_closing(void) {
  fl_frame* frame;
  const pid_t child = fork();
  if (child == 0) {
    OK(fl_writer_open(lane, NULL, &writer));
    OK(fl_writer_wait_for_readers(writer, 1, DEADLINE_NS));
    OK(put(1, 0));
    exit(0);
  }
  OK(fl_reader_open(lane, NULL, &reader));
  CHECK(status_of(child) == 0 && take() == 1);
  CHECK(fl_reader_read(reader, DEADLINE_NS, &frame) == FL_PEER_DIED);
}

static void say_ok_and_exit(int number) { _exit(number == SIGSEGV && write(1, "ok\n", 3) != 3); }

static void write_to_a_frame(void) {
  fl_frame* frame;
  open_both();
  OK(put(1, 0));
  OK(fl_reader_read(reader, DEADLINE_NS, &frame));
  volatile int32_t* words = fl_frame_find(frame, NULL)->data;
  CHECK(words[0] == 1);
  signal(SIGSEGV, say_ok_and_exit);
  words[0] = 2;
  fail(__LINE__, "the frame was writable");
}

int main(int argc, char** argv) {
  const struct {
    const char* name;
    void (*run)(void);
  } scenarios[] = {{"signals", signals},
                   {"threads", threads},
                   {"forks", forks},
                   {"exit_without_closing", exit_without_closing},
                   {"write_to_a_frame", write_to_a_frame}};
  CHECK(argc == 3);
  lane = argv[2];
  for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; ++i) {
    if (strcmp(argv[1], scenarios[i].name) != 0) continue;
    scenarios[i].run();
    puts("ok");
  }
  return 0;
}
