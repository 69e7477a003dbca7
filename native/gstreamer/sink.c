/* framelanesink: publishes raw video on a lane. */
#include <gst/base/gstbasesink.h>

#include "pool.h"

G_DECLARE_FINAL_TYPE(FramelaneSink, framelane_sink, FRAMELANE, SINK, GstBaseSink)

struct _FramelaneSink {
  GstBaseSink parent;

  /* Under the object's lock. */
  char* lane;
  guint readers_awaited;
  guint64 copied;
  char* failure; /* The first error of the pipeline. */

  FramelaneOutlet* outlet;
  GstBus* bus; /* The pipeline's, while we listen to it. */
  gint is_unlocked;

  /* For the streaming thread. */
  Picture picture;
  msgpack_sbuffer meta;
  gboolean has_readers;
  gboolean has_origin;
  GstClockTimeDiff origin; /* The running time of pts 0. */
  GstClockTimeDiff next_pts;
};

G_DEFINE_TYPE(FramelaneSink, framelane_sink, GST_TYPE_BASE_SINK)
GST_ELEMENT_REGISTER_DEFINE(framelanesink, "framelanesink", GST_RANK_NONE,
                            framelane_sink_get_type())

enum { PROP_LANE = 1, PROP_WAIT_FOR_READERS, PROP_COPIED };

/* ---- Opening and closing ---- */

static gboolean open_lane(FramelaneSink* self) {
  g_autofree char* lane = NULL;
  g_object_get(self, "lane", &lane, NULL);
  if (!lane) {
    GST_ELEMENT_ERROR(self, RESOURCE, NOT_FOUND, ("No lane is named. Set lane=NAME."), (NULL));
    return FALSE;
  }
  if (outlet_open(self->outlet, lane) != FL_OK) {
    g_autofree char* cause = g_strdup(fl_last_error());
    GST_ELEMENT_ERROR(self, RESOURCE, OPEN_WRITE, ("%s", cause), (NULL));
    return FALSE;
  }
  self->has_readers = self->has_origin = FALSE;
  self->next_pts = 0;
  return TRUE;
}

static void close_lane(FramelaneSink* self) {
  GST_OBJECT_LOCK(self);
  g_autofree char* failure = g_steal_pointer(&self->failure);
  GST_OBJECT_UNLOCK(self);
  outlet_close(self->outlet, failure);
}

static void note_error(GstBus* bus G_GNUC_UNUSED, GstMessage* message, FramelaneSink* self) {
  g_autoptr(GError) error = NULL;
  gst_message_parse_error(message, &error, NULL);
  GST_OBJECT_LOCK(self);
  if (!self->failure) {
    self->failure = g_strdup_printf("%s: %s", GST_MESSAGE_SRC_NAME(message), error->message);
  }
  GST_OBJECT_UNLOCK(self);
}

/* An element that fails sends an ordinary EOS, or nothing. Only the pipeline's bus tells more. */
static void listen_for_errors(FramelaneSink* self) {
  GstObject* top = gst_object_ref(self);
  for (GstObject* parent; (parent = gst_object_get_parent(top)); top = parent) {
    gst_object_unref(top);
  }
  self->bus = gst_element_get_bus(GST_ELEMENT(top));
  gst_object_unref(top);
  if (!self->bus) return;
  gst_bus_enable_sync_message_emission(self->bus);
  g_signal_connect_object(self->bus, "sync-message::error", G_CALLBACK(note_error), self, 0);
}

static void shut_down(FramelaneSink* self) {
  if (self->bus) {
    g_signal_handlers_disconnect_by_data(self->bus, self);
    gst_bus_disable_sync_message_emission(self->bus);
    gst_clear_object(&self->bus);
  }
  close_lane(self);
}

static GstStateChangeReturn change_state(GstElement* element, GstStateChange change) {
  FramelaneSink* self = FRAMELANE_SINK(element);
  const gboolean starts = change == GST_STATE_CHANGE_READY_TO_PAUSED;
  if (starts) {
    if (!open_lane(self)) return GST_STATE_CHANGE_FAILURE;
    listen_for_errors(self);
  }
  const GstStateChangeReturn result =
      GST_ELEMENT_CLASS(framelane_sink_parent_class)->change_state(element, change);
  if (starts ? result == GST_STATE_CHANGE_FAILURE
             : GST_STATE_TRANSITION_NEXT(change) <= GST_STATE_READY) {
    shut_down(self);
  }
  return result;
}

static gboolean handle_event(GstBaseSink* sink, GstEvent* event) {
  FramelaneSink* self = FRAMELANE_SINK(sink);
  if (GST_EVENT_TYPE(event) == GST_EVENT_EOS) close_lane(self);
  if (GST_EVENT_TYPE(event) == GST_EVENT_FLUSH_STOP) self->has_origin = FALSE;
  return GST_BASE_SINK_CLASS(framelane_sink_parent_class)->event(sink, event);
}

/* ---- Negotiation ---- */

static gboolean set_caps(GstBaseSink* sink, GstCaps* caps) {
  return picture_from_caps(&FRAMELANE_SINK(sink)->picture, caps);
}

static gboolean propose_allocation(GstBaseSink* sink, GstQuery* query) {
  GstCaps* caps;
  gboolean needs_pool;
  Picture picture;
  gst_query_parse_allocation(query, &caps, &needs_pool);
  if (!picture_from_caps(&picture, caps)) return FALSE;
  g_autoptr(GstBufferPool) pool = needs_pool ? pool_new(FRAMELANE_SINK(sink)->outlet) : NULL;
  if (pool) {
    GstStructure* config = gst_buffer_pool_get_config(pool);
    gst_buffer_pool_config_set_params(config, caps, picture.padded.size, 0, 0);
    if (!gst_buffer_pool_set_config(pool, config)) return FALSE;
  }
  gst_query_add_allocation_pool(query, pool, picture.padded.size, 0, 0);
  gst_query_add_allocation_meta(query, GST_VIDEO_META_API_TYPE, NULL);
  return TRUE;
}

/* ---- Publishing ---- */

/* From here to the next render, the pool does not wait: a full lane must not stop a seek or a
 * change of state. It gives ordinary memory instead. */
static gboolean unlock(GstBaseSink* sink) {
  FramelaneSink* self = FRAMELANE_SINK(sink);
  g_atomic_int_set(&self->is_unlocked, TRUE);
  outlet_allow_waiting(self->outlet, FALSE);
  outlet_interrupt(self->outlet);
  return TRUE;
}

static gboolean unlock_stop(GstBaseSink* sink) {
  FramelaneSink* self = FRAMELANE_SINK(sink);
  outlet_allow_waiting(self->outlet, FALSE); /* A render may have ended since unlock. */
  g_atomic_int_set(&self->is_unlocked, FALSE);
  return TRUE;
}

static fl_status wait_for_readers(FramelaneSink* self) {
  if (self->has_readers) return FL_OK;
  guint count;
  g_object_get(self, "wait-for-readers", &count, NULL);
  const fl_status status =
      fl_writer_wait_for_readers(outlet_writer(self->outlet), count, OUTLET_WAIT_NS);
  self->has_readers = status == FL_OK;
  return status;
}

/* Waiting here holds back the clock, so that the first frames come in no burst. */
static GstFlowReturn preroll(GstBaseSink* sink, GstBuffer* buffer G_GNUC_UNUSED) {
  FramelaneSink* self = FRAMELANE_SINK(sink);
  /* A seek after the end begins a new stream. */
  if (!outlet_writer(self->outlet) && !open_lane(self)) return GST_FLOW_ERROR;
  while (gst_base_sink_is_async_enabled(sink) && is_transient(wait_for_readers(self))) {
    if (g_atomic_int_get(&self->is_unlocked)) break;
  }
  return GST_PAD_IS_FLUSHING(sink->sinkpad) ? GST_FLOW_FLUSHING : GST_FLOW_OK;
}

/* In seconds from the first frame. It goes on growing after a seek. */
static double pts_of(FramelaneSink* self, GstBuffer* buffer) {
  const GstSegment* segment = &self->parent.segment;
  GstClockTime time = GST_CLOCK_TIME_NONE;
  if (segment->format == GST_FORMAT_TIME) {
    time = gst_segment_to_running_time(segment, GST_FORMAT_TIME, GST_BUFFER_PTS(buffer));
  }
  if (!GST_CLOCK_TIME_IS_VALID(time)) {
    time = gst_element_get_current_running_time(GST_ELEMENT(self));
  }
  GstClockTimeDiff pts = self->next_pts;
  if (GST_CLOCK_TIME_IS_VALID(time)) {
    if (!self->has_origin) self->origin = (GstClockTimeDiff)time - pts;
    self->has_origin = TRUE;
    pts = (GstClockTimeDiff)time - self->origin;
  }
  const gboolean has_duration = GST_BUFFER_DURATION_IS_VALID(buffer);
  self->next_pts = pts + (has_duration ? GST_BUFFER_DURATION(buffer) : GST_MSECOND);
  return (double)pts / GST_SECOND;
}

/* fl_writer_write would be done sooner, but its threads take more CPU in all. */
static fl_status publish_copy(FramelaneSink* self, const GstVideoFrame* frame,
                              const fl_publish_options* options) {
  fl_writer* writer = outlet_writer(self->outlet);
  fl_array array = picture_array(&self->picture);
  fl_draft* draft;
  const fl_status status = fl_writer_loan(writer, &array, 1, OUTLET_WAIT_NS, &draft);
  if (status != FL_OK) return status;
  picture_copy_to_array(&self->picture, frame, fl_draft_array(draft, 0)->tensor.data);
  return fl_draft_publish(draft, options, NULL);
}

static fl_status try_to_publish(FramelaneSink* self, const GstVideoFrame* frame) {
  fl_status status = wait_for_readers(self);
  if (status != FL_OK) return status;
  fl_publish_options options = FL_PUBLISH_OPTIONS_INIT;
  options.meta = self->meta.data;
  options.meta_size = self->meta.size;
  /* Upstream may go on reading the buffer, or send it again, so its memory keeps the slot. */
  fl_draft* draft = outlet_seal(self->outlet, &self->picture, frame);
  if (draft) return fl_draft_publish_and_keep(draft, &options, NULL);
  options.is_copy = TRUE;
  status = publish_copy(self, frame, &options);
  GST_OBJECT_LOCK(self);
  self->copied += status == FL_OK;
  GST_OBJECT_UNLOCK(self);
  return status;
}

static GstFlowReturn publish(FramelaneSink* self, const GstVideoFrame* frame) {
  fl_status status;
  while (is_transient(status = try_to_publish(self, frame))) {
    if (!g_atomic_int_get(&self->is_unlocked)) continue;
    const GstFlowReturn flow = gst_base_sink_wait_preroll(&self->parent);
    if (flow != GST_FLOW_OK) return flow;
  }
  if (status != FL_OK) {
    g_autofree char* cause = g_strdup(fl_last_error());
    GST_ELEMENT_ERROR(self, RESOURCE, WRITE, ("%s", cause), (NULL));
    return GST_FLOW_ERROR;
  }
  outlet_allow_waiting(self->outlet, TRUE);
  return GST_FLOW_OK;
}

static GstFlowReturn render(GstBaseSink* sink, GstBuffer* buffer) {
  FramelaneSink* self = FRAMELANE_SINK(sink);
  if (!self->picture.format) return GST_FLOW_NOT_NEGOTIATED;
  if (gst_buffer_get_size(buffer) == 0) return GST_FLOW_OK; /* A gap. */
  if (!outlet_writer(self->outlet) && !open_lane(self)) return GST_FLOW_ERROR;
  GstVideoFrame frame;
  if (!gst_video_frame_map(&frame, &self->picture.padded, buffer, GST_MAP_READ)) {
    GST_ELEMENT_ERROR(self, STREAM, FORMAT, ("A buffer does not hold what its caps say."), (NULL));
    return GST_FLOW_ERROR;
  }
  picture_pack_meta(&self->picture, pts_of(self, buffer), &self->meta);
  const GstFlowReturn flow = publish(self, &frame);
  gst_video_frame_unmap(&frame);
  return flow;
}

/* ---- The class ---- */

static void set_property(GObject* object, guint id, const GValue* value,
                         GParamSpec* spec G_GNUC_UNUSED) {
  FramelaneSink* self = FRAMELANE_SINK(object);
  GST_OBJECT_LOCK(self);
  if (id == PROP_LANE) {
    g_free(self->lane);
    self->lane = g_value_dup_string(value);
  }
  if (id == PROP_WAIT_FOR_READERS) self->readers_awaited = g_value_get_uint(value);
  GST_OBJECT_UNLOCK(self);
}

static void get_property(GObject* object, guint id, GValue* value, GParamSpec* spec G_GNUC_UNUSED) {
  FramelaneSink* self = FRAMELANE_SINK(object);
  GST_OBJECT_LOCK(self);
  if (id == PROP_LANE) g_value_set_string(value, self->lane);
  if (id == PROP_WAIT_FOR_READERS) g_value_set_uint(value, self->readers_awaited);
  if (id == PROP_COPIED) g_value_set_uint64(value, self->copied);
  GST_OBJECT_UNLOCK(self);
}

static void finalize(GObject* object) {
  FramelaneSink* self = FRAMELANE_SINK(object);
  g_free(self->lane);
  g_free(self->failure);
  gst_object_unref(self->outlet);
  msgpack_sbuffer_destroy(&self->meta);
  G_OBJECT_CLASS(framelane_sink_parent_class)->finalize(object);
}

static void framelane_sink_class_init(FramelaneSinkClass* class) {
  static GstStaticPadTemplate pad =
      GST_STATIC_PAD_TEMPLATE("sink", GST_PAD_SINK, GST_PAD_ALWAYS, GST_STATIC_CAPS(PICTURE_CAPS));
  const GParamFlags setting = G_PARAM_READWRITE | G_PARAM_STATIC_STRINGS | GST_PARAM_MUTABLE_READY;

  GObjectClass* object = G_OBJECT_CLASS(class);
  object->set_property = set_property;
  object->get_property = get_property;
  object->finalize = finalize;
  g_object_class_install_property(
      object, PROP_LANE, g_param_spec_string("lane", "Lane", "The lane's address", NULL, setting));
  g_object_class_install_property(
      object, PROP_WAIT_FOR_READERS,
      g_param_spec_uint("wait-for-readers", "Wait for readers",
                        "Begin once so many readers have joined", 0, 256, 0, setting));
  g_object_class_install_property(
      object, PROP_COPIED,
      g_param_spec_uint64("copied", "Copied", "How many frames had to be copied", 0, G_MAXUINT64, 0,
                          G_PARAM_READABLE | G_PARAM_STATIC_STRINGS));

  GstElementClass* element = GST_ELEMENT_CLASS(class);
  element->change_state = change_state;
  gst_element_class_add_static_pad_template(element, &pad);
  gst_element_class_set_static_metadata(element, "framelane sink", "Sink/Video",
                                        "Publishes video on a lane", "framelane");

  GstBaseSinkClass* sink = GST_BASE_SINK_CLASS(class);
  sink->set_caps = set_caps;
  sink->propose_allocation = propose_allocation;
  sink->event = handle_event;
  sink->unlock = unlock;
  sink->unlock_stop = unlock_stop;
  sink->preroll = preroll;
  sink->render = render;
}

static void framelane_sink_init(FramelaneSink* self) {
  self->outlet = outlet_new();
  msgpack_sbuffer_init(&self->meta);
  gst_base_sink_set_last_sample_enabled(&self->parent, FALSE); /* It would keep a slot. */
}
