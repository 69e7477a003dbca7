/* framelanesrc: a live source of the pictures on a lane. */
#include <gst/base/gstpushsrc.h>
#include <math.h>

#include "picture.h"

/* How far a frame may stray from its writer's pace. This is the latency that we report. */
#define JITTER ((GstClockTimeDiff)(40 * GST_MSECOND))
/* A longer step of the writer's clock is a jump, and not a wait to pass on to a syncing sink. */
#define MAX_STEP_S 10.0

G_DECLARE_FINAL_TYPE(FramelaneSrc, framelane_src, FRAMELANE, SRC, GstPushSrc)

struct _FramelaneSrc {
  GstPushSrc parent;

  /* Under the object's lock. The settings change only while it is stopped. */
  char *lane, *array;
  fl_mode mode;
  gboolean reconnects;
  guint max_held;
  guint64 copied;
  fl_reader* reader;

  gint is_unlocked;

  /* For the streaming thread. */
  Picture picture;
  gboolean is_negotiated, takes_video_meta;
  GstBufferPool* copies;
  guint spare_places; /* At least so many more frames can be held. */
  GstClockTime frame_duration;
  guint64 epoch;         /* Of the last frame, as are these: */
  double writer_time;    /* In seconds. */
  GstClockTime last_pts; /* None before the first. */
};

G_DEFINE_TYPE(FramelaneSrc, framelane_src, GST_TYPE_PUSH_SRC)
GST_ELEMENT_REGISTER_DEFINE(framelanesrc, "framelanesrc", GST_RANK_NONE, framelane_src_get_type())

enum { PROP_LANE = 1, PROP_ARRAY, PROP_MODE, PROP_RECONNECT, PROP_MAX_HELD, PROP_COPIED };

/* ---- Opening and closing ---- */

static gboolean start(GstBaseSrc* source) {
  FramelaneSrc* self = FRAMELANE_SRC(source);
  if (!self->lane) {
    GST_ELEMENT_ERROR(self, RESOURCE, NOT_FOUND, ("No lane is named. Set lane=NAME."), (NULL));
    return FALSE;
  }
  fl_reader_options options = FL_READER_OPTIONS_INIT;
  options.mode = self->mode;
  options.flags = FL_NO_WAIT | (self->reconnects ? FL_RECONNECT : 0);
  options.max_held = self->max_held;
  options.spin_ns = 0; /* Video is worth no CPU for a few microseconds. */
  fl_reader* reader;
  if (fl_reader_open(self->lane, &options, &reader) != FL_OK) {
    g_autofree char* cause = g_strdup(fl_last_error());
    GST_ELEMENT_ERROR(self, RESOURCE, OPEN_READ, ("%s", cause), (NULL));
    return FALSE;
  }
  GST_OBJECT_LOCK(self);
  self->reader = reader;
  GST_OBJECT_UNLOCK(self);
  self->picture.format = NULL;
  self->is_negotiated = FALSE;
  self->spare_places = 0;
  self->last_pts = GST_CLOCK_TIME_NONE;
  return TRUE;
}

static void drop_copies(FramelaneSrc* self) {
  if (self->copies) gst_buffer_pool_set_active(self->copies, FALSE);
  gst_clear_object(&self->copies);
}

static gboolean stop(GstBaseSrc* source) {
  FramelaneSrc* self = FRAMELANE_SRC(source);
  GST_OBJECT_LOCK(self);
  fl_reader* reader = g_steal_pointer(&self->reader);
  GST_OBJECT_UNLOCK(self);
  fl_reader_close(reader);
  drop_copies(self);
  return TRUE;
}

static gboolean unlock(GstBaseSrc* source) {
  FramelaneSrc* self = FRAMELANE_SRC(source);
  g_atomic_int_set(&self->is_unlocked, TRUE);
  GST_OBJECT_LOCK(self);
  fl_reader_interrupt(self->reader);
  GST_OBJECT_UNLOCK(self);
  return TRUE;
}

static gboolean unlock_stop(GstBaseSrc* source) {
  g_atomic_int_set(&FRAMELANE_SRC(source)->is_unlocked, FALSE);
  return TRUE;
}

/* ---- Negotiation ---- */

/* The frames decide the caps. A lane states no rate, so that is variable unless downstream objects.
 */
static gboolean negotiate(GstBaseSrc* source) {
  FramelaneSrc* self = FRAMELANE_SRC(source);
  if (!self->picture.format) return TRUE;
  g_autoptr(GstCaps) caps = gst_video_info_to_caps(&self->picture.padded);
  gst_structure_remove_fields(gst_caps_get_structure(caps, 0), "framerate", "chroma-site", NULL);
  g_autoptr(GstCaps) accepted = gst_pad_peer_query_caps(source->srcpad, caps);
  if (gst_caps_is_empty(accepted)) return FALSE;
  caps = gst_caps_make_writable(caps);
  gst_caps_set_simple(caps, "framerate", GST_TYPE_FRACTION, 0, 1, NULL);
  int frames = 0, seconds = 1;
  if (!gst_caps_can_intersect(caps, accepted)) {
    g_autoptr(GstStructure) theirs = gst_structure_copy(gst_caps_get_structure(accepted, 0));
    gst_structure_fixate_field_nearest_fraction(theirs, "framerate", 30, 1);
    gst_structure_get_fraction(theirs, "framerate", &frames, &seconds);
    gst_caps_set_simple(caps, "framerate", GST_TYPE_FRACTION, frames, seconds, NULL);
  }
  self->frame_duration =
      frames > 0 ? gst_util_uint64_scale_int(GST_SECOND, seconds, frames) : GST_CLOCK_TIME_NONE;
  return gst_base_src_set_caps(source, caps);
}

static gboolean decide_allocation(GstBaseSrc* source, GstQuery* query) {
  FRAMELANE_SRC(source)->takes_video_meta =
      gst_query_find_allocation_meta(query, GST_VIDEO_META_API_TYPE, NULL);
  while (gst_query_get_n_allocation_pools(query) > 0)
    gst_query_remove_nth_allocation_pool(query, 0);
  return TRUE;
}

static GstFlowReturn adopt(FramelaneSrc* self, const Picture* picture) {
  const GstVideoInfo *old = &self->picture.padded, *new = &picture->padded;
  const gboolean is_same = self->is_negotiated && gst_video_info_is_equal(old, new);
  self->picture = *picture;
  if (is_same) return GST_FLOW_OK;
  drop_copies(self);
  self->is_negotiated = gst_base_src_negotiate(GST_BASE_SRC(self));
  if (self->is_negotiated) return GST_FLOW_OK;
  if (GST_PAD_IS_FLUSHING(GST_BASE_SRC_PAD(self))) return GST_FLOW_FLUSHING;
  GST_ELEMENT_ERROR(self, CORE, NEGOTIATION,
                    ("Lane \"%s\" has %dx%d %s, which the next element refuses. Put videoconvert "
                     "or videoscale before it.",
                     self->lane, new->width, new->height, GST_VIDEO_INFO_NAME(new)),
                    (NULL));
  return GST_FLOW_NOT_NEGOTIATED;
}

static gboolean answer_query(GstBaseSrc* source, GstQuery* query) {
  if (GST_QUERY_TYPE(query) != GST_QUERY_LATENCY) {
    return GST_BASE_SRC_CLASS(framelane_src_parent_class)->query(source, query);
  }
  gst_query_set_latency(query, TRUE, JITTER, GST_CLOCK_TIME_NONE);
  return TRUE;
}

/* ---- Frames ---- */

static GstClockTime running_time(FramelaneSrc* self) {
  const GstClockTime time = gst_element_get_current_running_time(GST_ELEMENT(self));
  return GST_CLOCK_TIME_IS_VALID(time) ? time : 0;
}

/* Frames keep the gaps that their writer gave them, so that a recording is exact even if it is made
 * faster or slower than life. Where that would stall a syncing sink, or make it drop all that
 * follows, they start afresh from the present. */
static void stamp(FramelaneSrc* self, GstBuffer* buffer, const fl_frame_info* info, double pts,
                  gboolean has_waited) {
  const double writer_time = isfinite(pts) ? pts : (double)info->timestamp_ns / GST_SECOND;
  const double step = writer_time - self->writer_time;
  const gboolean is_first = !GST_CLOCK_TIME_IS_VALID(self->last_pts);
  const gboolean is_same_writer = !is_first && info->epoch == self->epoch;
  const GstClockTime now = running_time(self);

  GstClockTime time = is_first ? now : MAX(now, self->last_pts + GST_MSECOND);
  if (is_same_writer && step > 0 && step <= MAX_STEP_S) {
    const GstClockTime paced = self->last_pts + (GstClockTime)(step * GST_SECOND + 0.5);
    const GstClockTimeDiff lateness = GST_CLOCK_DIFF(paced, now);
    /* A FIFO reader sets its writer's pace, so only a wait shows that the writer is behind. */
    const gboolean strays =
        self->mode == FL_FIFO ? has_waited && lateness > JITTER : ABS(lateness) > JITTER;
    if (!strays) time = paced;
  }
  /* A muxer drops a last frame that has no duration. A guess that is too short does no harm. */
  const GstClockTime guess = MIN(is_first ? GST_MSECOND : time - self->last_pts, GST_SECOND / 30);
  const gboolean has_rate = GST_CLOCK_TIME_IS_VALID(self->frame_duration);
  GST_BUFFER_DURATION(buffer) = has_rate ? self->frame_duration : guess;
  GST_BUFFER_PTS(buffer) = self->last_pts = time;
  if (!is_same_writer || info->dropped > 0) GST_BUFFER_FLAG_SET(buffer, GST_BUFFER_FLAG_DISCONT);
  self->writer_time = writer_time;
  self->epoch = info->epoch;
}

static void release_frame(gpointer frame) { fl_frame_release(frame, NULL); }

/* An element that edits it in place gets a copy from GStreamer, since its memory is read-only. */
static GstBuffer* wrap(FramelaneSrc* self, fl_frame* frame, void* data) {
  const gsize size = self->picture.dense.size;
  fl_frame_retain(frame);
  --self->spare_places;
  GstBuffer* buffer = gst_buffer_new_wrapped_full(GST_MEMORY_FLAG_READONLY, data, size, 0, size,
                                                  frame, release_frame);
  if (picture_needs_video_meta(&self->picture)) picture_add_video_meta(&self->picture, buffer);
  return buffer;
}

static GstBuffer* copy(FramelaneSrc* self, const void* data) {
  const GstVideoInfo* padded = &self->picture.padded;
  if (!self->copies) {
    self->copies = gst_buffer_pool_new();
    GstStructure* config = gst_buffer_pool_get_config(self->copies);
    gst_buffer_pool_config_set_params(config, NULL, padded->size, 0, 0);
    gst_buffer_pool_set_config(self->copies, config);
    gst_buffer_pool_set_active(self->copies, TRUE);
  }
  g_autoptr(GstBuffer) buffer = NULL;
  GstVideoFrame frame;
  if (gst_buffer_pool_acquire_buffer(self->copies, &buffer, NULL) != GST_FLOW_OK ||
      !gst_video_frame_map(&frame, padded, buffer, GST_MAP_WRITE)) {
    return NULL;
  }
  picture_copy_from_array(&self->picture, data, &frame);
  gst_video_frame_unmap(&frame);
  GST_OBJECT_LOCK(self);
  ++self->copied;
  GST_OBJECT_UNLOCK(self);
  return g_steal_pointer(&buffer);
}

static gboolean can_wrap(FramelaneSrc* self) {
  if (picture_gains_alpha(&self->picture)) return FALSE;
  if (picture_needs_video_meta(&self->picture) && !self->takes_video_meta) return FALSE;
  /* One place stays free for the next read. Waiting for one could last for ever, behind an encoder
   * that gives nothing back until it has more. */
  fl_reader_stats stats = FL_READER_STATS_INIT;
  if (self->spare_places == 0 && fl_reader_get_stats(self->reader, &stats) == FL_OK) {
    self->spare_places = self->max_held - MIN(stats.held, self->max_held);
  }
  return self->spare_places > 0;
}

static char* explain_choice(FramelaneSrc* self, const fl_frame* frame) {
  const fl_array* array = fl_frame_array(frame, 0);
  if (!array) return g_strdup("it has no array.");
  if (!array->name) return g_strdup("its one array has no name. Leave out array=.");
  GString* text = g_string_new("it has the arrays ");
  for (size_t i = 0; i < 16 && (array = fl_frame_array(frame, i)); ++i) {
    g_string_append_printf(text, "%s\"%s\"", i ? ", " : "", array->name);
  }
  if (self->array) g_string_append_printf(text, ", and not \"%s\"", self->array);
  g_string_append(text, ". Choose one with array=NAME.");
  return g_string_free(text, FALSE);
}

static GstFlowReturn convert(FramelaneSrc* self, fl_frame* frame, gboolean has_waited,
                             GstBuffer** buffer) {
  const fl_frame_info* info = fl_frame_get_info(frame);
  const DLTensor* tensor = !self->array && info->array_count == 1
                               ? &fl_frame_array(frame, 0)->tensor
                               : fl_frame_find(frame, self->array);
  Picture picture;
  double pts;
  g_autofree char* problem =
      tensor ? picture_from_frame(&picture, &pts, tensor, info) : explain_choice(self, frame);
  if (problem) {
    GST_ELEMENT_ERROR(self, STREAM, FORMAT,
                      ("Cannot play frame %" G_GUINT64_FORMAT " of lane \"%s\": %s", info->seq,
                       self->lane, problem),
                      (NULL));
    return GST_FLOW_ERROR;
  }
  const GstFlowReturn flow = adopt(self, &picture);
  if (flow != GST_FLOW_OK) return flow;
  *buffer = can_wrap(self) ? wrap(self, frame, tensor->data) : copy(self, tensor->data);
  if (!*buffer) return GST_FLOW_ERROR;
  stamp(self, *buffer, info, pts, has_waited);
  return GST_FLOW_OK;
}

static gboolean is_behind(FramelaneSrc* self) {
  return GST_CLOCK_TIME_IS_VALID(self->last_pts) &&
         GST_CLOCK_DIFF(self->last_pts, running_time(self)) > JITTER / 2;
}

static GstFlowReturn create(GstPushSrc* source, GstBuffer** buffer) {
  FramelaneSrc* self = FRAMELANE_SRC(source);
  fl_frame* frame;
  /* While we keep up, a late frame can only be one that we waited for. */
  fl_status status = is_behind(self) ? fl_reader_read(self->reader, 0, &frame) : FL_TIMEOUT;
  const gboolean has_waited = status == FL_TIMEOUT;
  while (status == FL_TIMEOUT || status == FL_INTERRUPTED) {
    if (g_atomic_int_get(&self->is_unlocked)) return GST_FLOW_FLUSHING;
    status = fl_reader_read(self->reader, FL_FOREVER, &frame);
  }
  if (status == FL_END_OF_STREAM) return GST_FLOW_EOS;
  if (status != FL_OK) {
    g_autofree char* cause = g_utf8_make_valid(fl_last_error(), -1);
    GST_ELEMENT_ERROR(self, RESOURCE, READ, ("%s", cause), (NULL));
    return GST_FLOW_ERROR;
  }
  const GstFlowReturn flow = convert(self, frame, has_waited, buffer);
  fl_frame_release(frame, NULL);
  return flow;
}

/* ---- The class ---- */

static void replace_text(char** text, const GValue* value) {
  g_free(*text);
  *text = g_value_dup_string(value);
}

static void set_property(GObject* object, guint id, const GValue* value, GParamSpec* spec) {
  FramelaneSrc* self = FRAMELANE_SRC(object);
  GST_OBJECT_LOCK(self);
  if (self->reader) {
    g_warning("framelanesrc: \"%s\" can be set only in the state NULL or READY", spec->name);
  } else {
    if (id == PROP_LANE) replace_text(&self->lane, value);
    if (id == PROP_ARRAY) replace_text(&self->array, value);
    if (id == PROP_MODE) self->mode = g_value_get_enum(value);
    if (id == PROP_RECONNECT) self->reconnects = g_value_get_boolean(value);
    if (id == PROP_MAX_HELD) self->max_held = g_value_get_uint(value);
  }
  GST_OBJECT_UNLOCK(self);
}

static void get_property(GObject* object, guint id, GValue* value, GParamSpec* spec G_GNUC_UNUSED) {
  FramelaneSrc* self = FRAMELANE_SRC(object);
  GST_OBJECT_LOCK(self);
  if (id == PROP_LANE) g_value_set_string(value, self->lane);
  if (id == PROP_ARRAY) g_value_set_string(value, self->array);
  if (id == PROP_MODE) g_value_set_enum(value, self->mode);
  if (id == PROP_RECONNECT) g_value_set_boolean(value, self->reconnects);
  if (id == PROP_MAX_HELD) g_value_set_uint(value, self->max_held);
  if (id == PROP_COPIED) g_value_set_uint64(value, self->copied);
  GST_OBJECT_UNLOCK(self);
}

static void finalize(GObject* object) {
  g_free(FRAMELANE_SRC(object)->lane);
  g_free(FRAMELANE_SRC(object)->array);
  G_OBJECT_CLASS(framelane_src_parent_class)->finalize(object);
}

static void install_properties(GObjectClass* object) {
  static const GEnumValue MODES[] = {
      {FL_FIFO, "Every frame, even if the writer has to wait", "fifo"},
      {FL_LATEST, "The newest frame", "latest"},
      {FL_RECENT, "The newest few frames", "recent"},
      {0, NULL, NULL}};
  const GParamFlags setting =
      G_PARAM_READWRITE | G_PARAM_CONSTRUCT | G_PARAM_STATIC_STRINGS | GST_PARAM_MUTABLE_READY;
  GParamSpec* specs[] = {
      [PROP_LANE] = g_param_spec_string("lane", "Lane", "The lane's address", NULL, setting),
      [PROP_ARRAY] = g_param_spec_string("array", "Array", "Which array, if a frame has several",
                                         NULL, setting),
      [PROP_MODE] =
          g_param_spec_enum("mode", "Mode", "Which frames to read",
                            g_enum_register_static("FramelaneMode", MODES), FL_FIFO, setting),
      [PROP_RECONNECT] =
          g_param_spec_boolean("reconnect", "Reconnect",
                               "Wait for the next writer when one closes or dies", FALSE, setting),
      [PROP_MAX_HELD] = g_param_spec_uint(
          "max-held", "Max held", "How many of the lane's frames to hold. Further ones are copied",
          2, 1024, 8, setting),
      [PROP_COPIED] =
          g_param_spec_uint64("copied", "Copied", "How many frames had to be copied", 0,
                              G_MAXUINT64, 0, G_PARAM_READABLE | G_PARAM_STATIC_STRINGS),
  };
  for (guint id = 1; id < G_N_ELEMENTS(specs); ++id) {
    g_object_class_install_property(object, id, specs[id]);
  }
}

static void framelane_src_class_init(FramelaneSrcClass* class) {
  static GstStaticPadTemplate pad =
      GST_STATIC_PAD_TEMPLATE("src", GST_PAD_SRC, GST_PAD_ALWAYS, GST_STATIC_CAPS(PICTURE_CAPS));

  GObjectClass* object = G_OBJECT_CLASS(class);
  object->set_property = set_property;
  object->get_property = get_property;
  object->finalize = finalize;
  install_properties(object);

  GstElementClass* element = GST_ELEMENT_CLASS(class);
  gst_element_class_add_static_pad_template(element, &pad);
  gst_element_class_set_static_metadata(element, "framelane source", "Source/Video",
                                        "Reads video from a lane", "framelane");

  GstBaseSrcClass* source = GST_BASE_SRC_CLASS(class);
  source->start = start;
  source->stop = stop;
  source->unlock = unlock;
  source->unlock_stop = unlock_stop;
  source->negotiate = negotiate;
  source->decide_allocation = decide_allocation;
  source->query = answer_query;
  GST_PUSH_SRC_CLASS(class)->create = create;
}

static void framelane_src_init(FramelaneSrc* self) {
  gst_base_src_set_live(GST_BASE_SRC(self), TRUE);
  gst_base_src_set_format(GST_BASE_SRC(self), GST_FORMAT_TIME);
}
