/* A writer or reader of the chaos run, in C. It runs until it is killed.
 *
 * It labels and judges frames as chaos_checks.py does. chaos_actors.py passes the arguments.
 */
#define _DEFAULT_SOURCE
#include <dlfcn.h>
#include <framelane.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : crash(#condition))

enum { FRAMES, TORN, MISSED };
enum { LONGEST_SIDE = 512, LARGEST_FRAME = LONGEST_SIDE * LONGEST_SIDE * 3 };
enum { LONGEST_PADDING = 2000, MOST_HELD = 6, LONGEST_HOLD_NS = 30000000 };

typedef struct {
  int64_t life, seq, checksum;
} Label;

static const char *lane, *device;
static bool is_survivor, is_fifo, on_host;
static int64_t life;
static volatile int64_t *score, *published, *calm;

static void crash(const char* condition) {
  fprintf(stderr, "a C actor of \"%s\" failed %s: %s\n", lane, condition, fl_last_error());
  exit(1);
}

static long below(long limit) { return lrand48() % limit; }
static bool chance(double share) { return drand48() < share; }

static int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* ---- Labels ---- */

/* The same function as zlib's. */
static uint32_t crc32(uint32_t crc, const uint8_t* bytes, size_t size) {
  static uint32_t table[256];
  for (uint32_t i = 0; table[255] == 0; ++i) {
    table[i] = i;
    for (int bit = 0; bit < 8; ++bit) table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0xedb88320 : 0);
  }
  crc = ~crc;
  for (size_t i = 0; i < size; ++i) crc = table[(crc ^ bytes[i]) & 255] ^ crc >> 8;
  return ~crc;
}

static size_t size_of(const int64_t* shape) { return shape[0] * shape[1] * shape[2]; }

static uint32_t checksum(const int64_t* shape, const uint8_t* pixels) {
  char text[80];
  const int length = sprintf(text, "(%d, %d, %d)", (int)shape[0], (int)shape[1], (int)shape[2]);
  return crc32(crc32(0, (uint8_t*)text, length), pixels, size_of(shape));
}

/* MessagePack's tags. The next three after UINT8 are for 2, 4 and 8 bytes. */
enum { ARRAY_OF_4 = 0x94, BYTES16 = 0xc5, UINT8 = 0xcc, UINT64 = 0xcf };

static uint8_t* put_number(uint8_t* to, uint8_t tag, uint64_t number, int size) {
  *to++ = tag;
  while (size-- > 0) *to++ = (uint8_t)(number >> 8 * size);
  return to;
}

static int64_t take_number(const uint8_t** from) {
  const uint8_t tag = *(*from)++;
  if (tag < 0x80) return tag;
  REQUIRE(UINT8 <= tag && tag <= UINT64);
  uint64_t number = 0;
  for (int size = 1 << (tag - UINT8); size > 0; --size) number = number << 8 | *(*from)++;
  return number;
}

static fl_publish_options labelled(Label label, size_t padding) {
  static uint8_t meta[32 + LONGEST_PADDING] = {ARRAY_OF_4};
  uint8_t* end = put_number(meta + 1, UINT64, label.life, 8);
  end = put_number(end, UINT64, label.seq, 8);
  end = put_number(end, UINT64, label.checksum, 8);
  fl_publish_options options = FL_PUBLISH_OPTIONS_INIT;
  options.meta = meta;
  options.meta_size = put_number(end, BYTES16, padding, 2) - meta + padding;
  return options;
}

static Label label_of(const fl_frame_info* info) {
  const uint8_t* from = info->meta;
  REQUIRE(from && *from++ == ARRAY_OF_4);
  Label label;
  label.life = take_number(&from);
  label.seq = take_number(&from);
  label.checksum = take_number(&from);
  return label;
}

/* ---- Writing ---- */

static void choose_shape(int64_t* shape) {
  const long longest = (long[]){16, 64, 256, LONGEST_SIDE}[below(4)];
  shape[0] = 1 + below(longest);
  shape[1] = 1 + below(longest);
}

static void loan_and_fill(fl_writer* writer, const fl_array* image,
                          const fl_publish_options* options) {
  fl_draft* draft;
  REQUIRE(fl_writer_loan(writer, image, 1, FL_FOREVER, &draft) == FL_OK);
  uint8_t *to = fl_draft_array(draft, 0)->tensor.data, *from = image->tensor.data;
  const size_t size = size_of(image->tensor.shape), middle = size / 2;
  memcpy(to, from, middle);
  if (chance(0.1)) usleep(1000); /* So that many kills find a draft half filled. */
  memcpy(to + middle, from + middle, size - middle);
  REQUIRE(fl_draft_publish(draft, options, NULL) == FL_OK);
}

static void write_for_ever(void) {
  static uint8_t noise[2 * LARGEST_FRAME];
  fl_writer_options opening = FL_WRITER_OPTIONS_INIT;
  opening.device = device;
  fl_writer* writer;
  REQUIRE(fl_writer_open(lane, &opening, &writer) == FL_OK);
  for (size_t i = 0; i < sizeof noise; ++i) noise[i] = (uint8_t)below(256);
  REQUIRE(fl_writer_wait_for_readers(writer, 1, FL_FOREVER) == FL_OK);
  int64_t wild_shape[] = {0, 0, 3}, calm_shape[] = {16, 16, 4};
  for (int64_t seq = 1;; ++seq) {
    const bool is_calm = *calm;
    if (seq == 1 || chance(0.1)) choose_shape(wild_shape);
    int64_t* shape = is_calm ? calm_shape : wild_shape;
    uint8_t* pixels = noise + below(LARGEST_FRAME);
    const fl_array image = {NULL, {pixels, {kDLCPU, 0}, 3, {kDLUInt, 8, 1}, shape, NULL, 0}};
    const size_t padding = !is_calm && chance(0.1) ? below(LONGEST_PADDING) : 0;
    const fl_publish_options options =
        labelled((Label){life, seq, checksum(shape, pixels)}, padding);
    if (on_host && chance(0.5)) {
      loan_and_fill(writer, &image, &options);
    } else {
      REQUIRE(fl_writer_write(writer, &image, 1, &options, FL_FOREVER, NULL) == FL_OK);
    }
    if (on_host) published[life] = seq;
    ++score[FRAMES];
    if (is_calm || chance(0.25)) usleep(below(4000));
  }
}

/* ---- Reading ---- */

static const uint8_t* copy_to_host(const DLTensor* tensor) {
  static uint8_t copy[LARGEST_FRAME];
  static int (*download)(void*, const void*, size_t);
  if (!download) {
    int (*get_device)(int*, int), (*retain_context)(void**, int), (*use_context)(void*), gpu;
    void *context, *driver = dlopen("libcuda.so.1", RTLD_NOW);
    REQUIRE(driver);
    REQUIRE(*(void**)& get_device = dlsym(driver, "cuDeviceGet"));
    REQUIRE(*(void**)& retain_context = dlsym(driver, "cuDevicePrimaryCtxRetain"));
    REQUIRE(*(void**)& use_context = dlsym(driver, "cuCtxSetCurrent"));
    REQUIRE(*(void**)& download = dlsym(driver, "cuMemcpyDtoH_v2"));
    REQUIRE(get_device(&gpu, tensor->device.device_id) == 0);
    REQUIRE(retain_context(&context, gpu) == 0 && use_context(context) == 0);
  }
  REQUIRE(download(copy, tensor->data, size_of(tensor->shape)) == 0);
  return copy;
}

static bool is_whole(const fl_frame* frame) {
  const DLTensor* tensor = fl_frame_find(frame, NULL);
  REQUIRE(tensor && tensor->ndim == 3 && size_of(tensor->shape) <= LARGEST_FRAME);
  REQUIRE(tensor->device.device_type == (on_host ? kDLCPU : kDLCUDA));
  const fl_frame_info* info = fl_frame_get_info(frame);
  const Label label = label_of(info);
  return label.seq == (int64_t)info->seq &&
         label.checksum == checksum(tensor->shape, on_host ? tensor->data : copy_to_host(tensor));
}

static struct {
  int64_t life, seq; /* A seq of 0 stands for no frame. */
  uint64_t epoch;
} last;

/* The writer has died. A FIFO reader must have had all that it finished. */
static void check_end(void) {
  if (is_fifo && last.seq != 0 && published[last.life] > last.seq) {
    score[MISSED] += published[last.life] - last.seq;
  }
  last.seq = 0;
}

static void check(const fl_frame* frame) {
  const fl_frame_info* info = fl_frame_get_info(frame);
  const int64_t seq = info->seq, its_life = label_of(info).life;
  score[TORN] += !is_whole(frame);
  if (last.seq != 0 && info->epoch == last.epoch) {
    REQUIRE(seq > last.seq && seq - last.seq - 1 == (int64_t)info->dropped);
    if (is_fifo) score[MISSED] += info->dropped;
  } else {
    int64_t unseen_life = last.seq == 0 ? 0 : last.life + 1, before = seq - 1;
    check_end();
    while (unseen_life < its_life) before += published[unseen_life++];
    if (is_survivor && is_fifo) score[MISSED] += before;
  }
  last.life = its_life;
  last.seq = seq;
  last.epoch = info->epoch;
  if (!on_host && published[its_life] < seq) published[its_life] = seq;
  ++score[FRAMES];
}

/* With no timeout in an event loop, a lost wake-up shows as a hang. */
static fl_status read_or_poll(fl_reader* reader, bool polls, int64_t timeout_ns, fl_frame** frame) {
  if (!polls) return fl_reader_read(reader, timeout_ns, frame);
  struct pollfd news = {fl_reader_fd(reader), POLLIN, 0};
  const fl_status status = fl_reader_read(reader, 0, frame);
  if (status == FL_TIMEOUT) poll(&news, 1, timeout_ns == FL_FOREVER ? -1 : timeout_ns / 1000000);
  return status;
}

static void read_for_ever(void) {
  struct {
    fl_frame* frame;
    int64_t until_ns;
  } held[MOST_HELD];
  uint32_t count = 0;
  fl_reader_options options = FL_READER_OPTIONS_INIT;
  options.name = is_survivor && is_fifo ? "witness" : "bystander";
  options.mode = is_fifo ? FL_FIFO : FL_LATEST;
  options.max_held = 2 + below(MOST_HELD - 1);
  options.connect_timeout_ns = FL_FOREVER;
  for (;;) {
    options.depth = 1 + below(8);
    options.flags = is_survivor || chance(0.5) ? FL_RECONNECT : 0;
    options.spin_ns = chance(0.5) ? 0 : FL_ADAPTIVE;
    const bool polls = chance(0.5);
    fl_reader* reader;
    REQUIRE(fl_reader_open(lane, &options, &reader) == FL_OK);
    for (;;) {
      /* Holds end by the clock, because a capped writer may be waiting for these slots. */
      while (count > 0 && (count >= options.max_held || held[0].until_ns < now_ns())) {
        score[TORN] += !is_whole(held[0].frame);
        fl_frame_release(held[0].frame, NULL);
        memmove(held, held + 1, --count * sizeof *held);
      }
      fl_frame* frame;
      const fl_status status =
          read_or_poll(reader, polls, count > 0 ? LONGEST_HOLD_NS / 4 : FL_FOREVER, &frame);
      if (status == FL_TIMEOUT) continue;
      if (status == FL_PEER_DIED) break;
      REQUIRE(status == FL_OK);
      check(frame);
      if (chance(0.2)) {
        fl_frame_retain(held[count].frame = frame);
        held[count++].until_ns = now_ns() + below(LONGEST_HOLD_NS);
      }
      fl_frame_release(frame, NULL);
    }
    check_end();
    fl_reader_close(reader);
  }
}

static int64_t* map_counters(const char* path) {
  FILE* file = fopen(path, "r+");
  REQUIRE(file && fseek(file, 0, SEEK_END) == 0);
  void* counters = mmap(NULL, ftell(file), PROT_READ | PROT_WRITE, MAP_SHARED, fileno(file), 0);
  REQUIRE(counters != MAP_FAILED && fclose(file) == 0);
  return counters;
}

int main(int argc, char** argv) {
  if (argc != 10) {
    fputs("usage: LANE KIND IS_SURVIVOR DEVICE LIFE SEED SCORE PUBLISHED CALM\n", stderr);
    return 2;
  }
  signal(SIGPIPE, SIG_DFL); /* Python ignores it, and a C program would not. */
  lane = argv[1];
  is_fifo = strcmp(argv[2], "fifo") == 0;
  is_survivor = atoi(argv[3]);
  device = argv[4];
  on_host = strcmp(device, "cpu") == 0;
  life = atol(argv[5]);
  srand48(atol(argv[6]));
  score = map_counters(argv[7]);
  published = map_counters(argv[8]);
  calm = map_counters(argv[9]);
  if (strcmp(argv[2], "writer") == 0) write_for_ever();
  read_for_ever();
}
