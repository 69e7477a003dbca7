/* framelane: frames and tensors between processes with no copy, safe against kill -9.
 *
 * C99. docs/c.md is the manual. Any function may be called from any thread, but a handle must not
 * be in use while it is being closed, published or discarded.
 */
#ifndef FRAMELANE_H
#define FRAMELANE_H

#include <stddef.h>
#include <stdint.h>

/* Arrays are DLPack's DLTensor. If you use DLPack's own header, include it before this one. */
#ifndef DLPACK_DLPACK_H_
typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLCUDAManaged = 13 } DLDeviceType;
typedef enum {
  kDLInt = 0,
  kDLUInt = 1,
  kDLFloat = 2,
  kDLOpaqueHandle = 3,
  kDLBfloat = 4,
  kDLComplex = 5,
  kDLBool = 6
} DLDataTypeCode;
typedef struct {
  DLDeviceType device_type;
  int32_t device_id;
} DLDevice;
typedef struct {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} DLDataType;
typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t* shape;
  int64_t* strides; /* In elements. NULL stands for a dense array. */
  uint64_t byte_offset;
} DLTensor;
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef enum {
  FL_OK = 0,
  FL_INVALID = 1,        /* A wrong argument. */
  FL_TIMEOUT = 2,        /* The time ran out, and nothing was lost. */
  FL_END_OF_STREAM = 3,  /* The writer closed the lane, and every frame has been read. */
  FL_PEER_DIED = 4,      /* The writer died or failed, and every finished frame has been read. */
  FL_CLOSED = 5,         /* The handle is a parent process's, or the draft's writer is closed. */
  FL_NAME_IN_USE = 6,    /* A live writer has this address. */
  FL_ACCESS_DENIED = 7,  /* The other end belongs to a user who is not admitted. */
  FL_LIMIT_EXCEEDED = 8, /* Memory, descriptors or a stated limit ran out. */
  FL_DEVICE_ERROR = 9,   /* The GPU or the ivshmem device is missing or has failed. */
  FL_PROTOCOL_ERROR = 10,
  FL_INTERRUPTED = 11,
  FL_SYSTEM_ERROR = 12
} fl_status;

/* The cause and remedy of this thread's last failure. It is valid until the thread's next call. */
const char* fl_last_error(void);

/* Of the library that is loaded, as "major.minor.patch". */
const char* fl_version(void);

/* Gets a line whenever a peer is dropped, or the like. It must return soon, and not call framelane.
 * NULL restores the default, which prints to stderr. */
void fl_set_log_handler(void (*handler)(const char* line));

/* A timeout of 0 never waits. */
#define FL_FOREVER INT64_C(-1)

/* ---- Arrays ---- */

/* A frame is one array whose name is NULL, or any number of arrays with names in UTF-8. */
typedef struct {
  const char* name;
  DLTensor tensor;
} fl_array;

/* A `stream` is a cudaStream_t. NULL stands for all streams of the context where the memory is on a
 * GPU, and for none where it is on the host. The default stream is named by cudaStreamLegacy. */

/* ---- Writing ---- */

typedef struct fl_writer fl_writer;
typedef struct fl_draft fl_draft;

/* Each struct of options or statistics begins with its size. Start from its _INIT. */
typedef struct {
  size_t size;
  const char* device; /* "cpu", "cuda" or "cuda:N". NULL is "cpu". */
  uint64_t max_bytes; /* A cap on the frames in the pool, or 0. */
  const char* group;  /* The name of a Unix group whose members may read too, or NULL. */
  /* Not NULL: connect to the collector at the address, under this name. Writing waits for one. */
  const char* connect_as;
} fl_writer_options;
#define FL_WRITER_OPTIONS_INIT \
  { sizeof(fl_writer_options), NULL, 0, NULL, NULL }

#define FL_NOW INT64_MIN

typedef struct {
  size_t size;
  const void* meta; /* Python readers decode it as MessagePack. */
  size_t meta_size;
  int64_t timestamp_ns; /* FL_NOW is CLOCK_MONOTONIC at publishing. */
  void* stream;
  uint64_t is_copy; /* You filled the draft by copying, so statistics count it in bytes_copied. */
} fl_publish_options;
#define FL_PUBLISH_OPTIONS_INIT \
  { sizeof(fl_publish_options), NULL, 0, FL_NOW, NULL, 0 }

typedef struct {
  size_t size;
  uint64_t epoch, frames, readers, pool_bytes;
  int64_t waited_ns;
  uint64_t undone, retried, given_up, dropped; /* Frames, over all its shares. */
} fl_writer_stats;
#define FL_WRITER_STATS_INIT \
  { sizeof(fl_writer_stats), 0, 0, 0, 0, 0, 0, 0, 0, 0 }

/* `address` is a name, the path of a socket, or "ivshmem:...". `options` may be NULL everywhere. */
fl_status fl_writer_open(const char* address, const fl_writer_options* options, fl_writer** writer);

fl_status fl_writer_wait_for_readers(fl_writer* writer, uint32_t count, int64_t timeout_ns);

/* Publishes a copy. Host arrays may have any strides, and may be reused at once. GPU arrays must be
 * dense, and may be reused at once in the order of the stream. `seq` may be NULL. */
fl_status fl_writer_write(fl_writer* writer, const fl_array* arrays, size_t count,
                          const fl_publish_options* options, int64_t timeout_ns, uint64_t* seq);

/* Gives a slot to fill in place. Of `arrays`, only the names, shapes and types count. */
fl_status fl_writer_loan(fl_writer* writer, const fl_array* arrays, size_t count,
                         int64_t timeout_ns, fl_draft** draft);

/* In the order of the loan. NULL past the last. */
const fl_array* fl_draft_array(const fl_draft* draft, size_t index);

/* These free the draft, even on a failure, and never wait for the GPU. Do not touch its arrays
 * afterwards. Readers see the frame once the work now queued on the stream is over. */
fl_status fl_draft_publish(fl_draft* draft, const fl_publish_options* options, uint64_t* seq);
void fl_draft_discard(fl_draft* draft, void* stream);

/* Publishes, but leaves the draft to you, even on a failure. Its arrays may still be read, never
 * written, and its slot is not reused until fl_draft_discard. It cannot be published again. */
fl_status fl_draft_publish_and_keep(fl_draft* draft, const fl_publish_options* options,
                                    uint64_t* seq);

fl_status fl_writer_get_stats(fl_writer* writer, fl_writer_stats* stats);

/* Ends a call that waits, or else the next one that would, with FL_INTERRUPTED. Safe in a signal
 * handler. */
void fl_writer_interrupt(fl_writer* writer);

/* These wait for frames that the GPU is still finishing, and free the writer. Readers get the
 * queued frames, and then FL_END_OF_STREAM, or FL_PEER_DIED with `cause`. Both accept a NULL
 * writer. */
void fl_writer_close(fl_writer* writer);
void fl_writer_fail(fl_writer* writer, const char* cause);

/* ---- Reading ---- */

typedef struct fl_reader fl_reader;
typedef struct fl_frame fl_frame;

typedef enum {
  FL_FIFO = 0,   /* Every frame. The writer waits while `depth` are unread. */
  FL_LATEST = 1, /* The newest frame. It never delays the writer. */
  FL_RECENT = 2  /* The newest `depth` unread frames, in order. It never delays the writer. */
} fl_mode;

enum {
  FL_RECONNECT = 1, /* Wait for the next writer when one closes or dies. */
  FL_NO_WAIT = 2,   /* Open at once, and attach in the background. */
  FL_NO_COPY = 4,   /* Views of an ivshmem lane, to be checked with fl_frame_is_valid. */
  FL_WRITABLE = 8,  /* Frames may be edited. They are copies, except for a collector. */
  FL_COLLECT = 16   /* Own the address, and read the writers that connect to it. */
};

#define FL_ADAPTIVE INT64_C(-1)

typedef struct {
  size_t size;
  const char* name; /* For statistics and errors. NULL is the program's name. */
  fl_mode mode;
  uint32_t flags;
  uint32_t depth;
  uint32_t max_held;
  int64_t connect_timeout_ns;
  int64_t spin_ns; /* How long to poll before sleeping. */
  int64_t latency_us;
  const char* share; /* Readers with the same one split the frames. NULL is none. */
  uint64_t writers;  /* With FL_COLLECT: end after so many writers have. 0 is never. */
} fl_reader_options;
#define FL_READER_OPTIONS_INIT                                                                     \
  {                                                                                                \
    sizeof(fl_reader_options), NULL, FL_FIFO, 0, 5, 8, INT64_C(60000000000), FL_ADAPTIVE, 0, NULL, \
        0                                                                                          \
  }

typedef struct {
  size_t size;
  uint64_t is_attached, received, dropped, unread, held;
  uint64_t writers, writers_ended, writers_failed; /* Of a collector. */
} fl_reader_stats;
#define FL_READER_STATS_INIT \
  { sizeof(fl_reader_stats), 0, 0, 0, 0, 0, 0, 0, 0 }

/* Later releases may add members at its end. */
typedef struct {
  uint64_t seq;     /* From 1. */
  uint64_t epoch;   /* It changes with each new writer. */
  uint64_t dropped; /* Frames that were missed since the last one read. */
  int64_t timestamp_ns;
  const void* meta;
  size_t meta_size;
  size_t array_count;
  uint64_t attempt;   /* 1, or more where another member of the share has failed at it. */
  const char* writer; /* For a collector, its sender's name. Otherwise NULL. */
} fl_frame_info;

fl_status fl_reader_open(const char* address, const fl_reader_options* options, fl_reader** reader);

/* The frame stays as it is until its last release, even if the lane ends. It is read-only, but for
 * FL_WRITABLE. */
fl_status fl_reader_read(fl_reader* reader, int64_t timeout_ns, fl_frame** frame);

/* For an event loop. Read with a timeout of 0 until that gives FL_TIMEOUT. This descriptor then
 * becomes readable when another read is worth trying. The reader owns it, and from now on only one
 * thread may use that reader. -1 on a failure. */
int fl_reader_fd(fl_reader* reader);

/* Waits until one of the readers has a frame or has ended. `ready[i]` says whether reader i has. */
fl_status fl_wait(fl_reader* const* readers, size_t count, int64_t timeout_ns, uint8_t* ready);

fl_status fl_reader_get_stats(fl_reader* reader, fl_reader_stats* stats);

/* As for a writer. It also ends an fl_wait that includes this reader. */
void fl_reader_interrupt(fl_reader* reader);

/* Frees the reader, which may be NULL. Its frames stay valid, but for FL_NO_COPY views. */
void fl_reader_close(fl_reader* reader);

/* What these return lasts as long as the frame. The two give NULL where there is no such array. */
const fl_frame_info* fl_frame_get_info(const fl_frame* frame);
const fl_array* fl_frame_array(const fl_frame* frame, size_t index);
const DLTensor* fl_frame_find(const fl_frame* frame, const char* name);

/* Whether all that was read from the frame so far is right. Only FL_NO_COPY can make it 0. */
int fl_frame_is_valid(const fl_frame* frame);

/* Tells the share that the frame needs no other member. If its last release comes first, it is
 * given back for another attempt. For other readers this does nothing. */
void fl_frame_done(fl_frame* frame);

/* Each read and each retain pairs with one release. The slot returns after the last, once the work
 * then queued on all their streams is over, so those must last until then. None of this waits. */
void fl_frame_retain(fl_frame* frame);
void fl_frame_release(fl_frame* frame, void* stream);

#ifdef __cplusplus
}
#endif

#endif
