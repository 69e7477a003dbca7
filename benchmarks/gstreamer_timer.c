/* gstreamer_timer PIPELINE FRAMES: plays until SIGTERM, and prints once this process's CPU time, in
 * microseconds, for each of FRAMES buffers that reach the element named "end". With no FRAMES it
 * only checks that the elements exist, and with no arguments it prints GStreamer's version. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <glib-unix.h>
#include <gst/allocators/allocators.h>
#include <gst/base/gstpushsrc.h>
#include <gst/video/video.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { WARM_UP = 30, LACKS_ELEMENT = 3 };

/* blanksrc takes buffers as videotestsrc does, but draws only one byte. */
typedef GstPushSrc BlankSrc;
typedef GstPushSrcClass BlankSrcClass;
G_DEFINE_TYPE(BlankSrc, blank_src, GST_TYPE_PUSH_SRC)

static GstVideoInfo info;

static gboolean decide_allocation(GstBaseSrc* source, GstQuery* query) {
  GstCaps* caps;
  gst_query_parse_allocation(query, &caps, NULL);
  gst_video_info_from_caps(&info, caps);
  if (gst_query_get_n_allocation_pools(query) == 0) {
    g_autoptr(GstBufferPool) pool = gst_video_buffer_pool_new();
    gst_query_add_allocation_pool(query, pool, info.size, 0, 0);
  }
  return GST_BASE_SRC_CLASS(blank_src_parent_class)->decide_allocation(source, query);
}

static GstFlowReturn fill(GstPushSrc* source, GstBuffer* buffer) {
  static guint64 count;
  gst_buffer_memset(buffer, 0, count, 1);
  GST_BUFFER_PTS(buffer) = count++ * GST_SECOND / info.fps_n;
  return GST_FLOW_OK;
}

static void blank_src_class_init(BlankSrcClass* class) {
  static GstStaticPadTemplate pad =
      GST_STATIC_PAD_TEMPLATE("src", GST_PAD_SRC, GST_PAD_ALWAYS, GST_STATIC_CAPS("video/x-raw"));
  gst_element_class_add_static_pad_template(GST_ELEMENT_CLASS(class), &pad);
  gst_element_class_set_static_metadata(GST_ELEMENT_CLASS(class), "-", "-", "-", "-");
  GST_BASE_SRC_CLASS(class)->decide_allocation = decide_allocation;
  class->fill = fill;
}

static void blank_src_init(BlankSrc* self) {
  gst_base_src_set_format(GST_BASE_SRC(self), GST_FORMAT_TIME);
}

static GstMemory* allocate_memfd(GstAllocator* allocator, gsize size, GstAllocationParams* params) {
  const int fd = memfd_create("frame", MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, size) != 0) return NULL;
  GstMemory* memory = gst_fd_allocator_alloc(allocator, fd, size, GST_FD_MEMORY_FLAG_KEEP_MAPPED);
  GstMapInfo map; /* The first mapping is the one that is kept. */
  if (gst_memory_map(memory, &map, GST_MAP_READWRITE)) gst_memory_unmap(memory, &map);
  return memory;
}

/* conda-forge's GStreamer is built without memfd_create, so unixfdsink's allocator fails there. */
static void provide_memfds(void) {
  GType (*type)(void) = dlsym(RTLD_DEFAULT, "gst_shm_allocator_get_type");
  if (type) GST_ALLOCATOR_CLASS(g_type_class_ref(type()))->alloc = allocate_memfd;
}

static GstPadProbeReturn count_buffer(GstPad* pad, GstPadProbeInfo* probe, gpointer frames) {
  static int count = -WARM_UP;
  static clock_t start;
  if (++count == 0) start = clock();
  if (count == *(int*)frames) {
    printf("%f\n", 1e6 * (clock() - start) / CLOCKS_PER_SEC / count);
    fflush(stdout);
  }
  return GST_PAD_PROBE_OK;
}

static gboolean quit(gpointer loop) {
  g_main_loop_quit(loop);
  return TRUE;
}

static gboolean quit_on_error(GstBus* bus, GstMessage* message, gpointer loop) {
  if (GST_MESSAGE_TYPE(message) != GST_MESSAGE_ERROR) return TRUE;
  GError* error;
  gst_message_parse_error(message, &error, NULL);
  fprintf(stderr, "%s: %s\n", GST_MESSAGE_SRC_NAME(message), error->message);
  return quit(loop);
}

int main(int count, char** arguments) {
  gst_init(NULL, NULL);
  if (count == 1) return puts(gst_version_string()) < 0;
  provide_memfds();
  gst_element_register(NULL, "blanksrc", GST_RANK_NONE, blank_src_get_type());
  GstElement* pipeline =
      gst_parse_launch_full(arguments[1], NULL, GST_PARSE_FLAG_FATAL_ERRORS, NULL);
  if (!pipeline) return LACKS_ELEMENT;
  if (count == 2) return 0;

  int frames = atoi(arguments[2]);
  GstPad* end = gst_element_get_static_pad(gst_bin_get_by_name(GST_BIN(pipeline), "end"), "sink");
  gst_pad_add_probe(end, GST_PAD_PROBE_TYPE_BUFFER, count_buffer, &frames, NULL);
  GMainLoop* loop = g_main_loop_new(NULL, FALSE);
  g_unix_signal_add(SIGTERM, quit, loop);
  gst_bus_add_watch(gst_element_get_bus(pipeline), quit_on_error, loop);
  gst_element_set_state(pipeline, GST_STATE_PLAYING);
  g_main_loop_run(loop);
  gst_element_set_state(pipeline, GST_STATE_NULL);
  return 0;
}
