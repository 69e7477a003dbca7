#include "pool.h"

#define SLOT_ALIGNMENT 256

G_DECLARE_FINAL_TYPE(FramelanePool, framelane_pool, FRAMELANE, POOL, GstVideoBufferPool)

struct _FramelanePool {
  GstVideoBufferPool parent;
  FramelaneOutlet* outlet;
  Picture picture;
  gboolean uses_slots, adds_video_meta;
};

G_DEFINE_TYPE(FramelanePool, framelane_pool, GST_TYPE_VIDEO_BUFFER_POOL)
#define PARENT GST_BUFFER_POOL_CLASS(framelane_pool_parent_class)

/* Marks a buffer that was made for a slot, even if its memory has since been replaced. */
static GQuark slot_mark;

static gboolean asks_for_padding(GstStructure* config, const GstVideoInfo* dense) {
  GstVideoAlignment asked;
  if (!gst_buffer_pool_config_has_option(config, GST_BUFFER_POOL_OPTION_VIDEO_ALIGNMENT) ||
      !gst_buffer_pool_config_get_video_alignment(config, &asked)) {
    return FALSE;
  }
  for (guint plane = 0; plane < GST_VIDEO_INFO_N_PLANES(dense); ++plane) {
    const guint mask = asked.stride_align[plane];
    if (mask >= SLOT_ALIGNMENT || (dense->stride[plane] | dense->offset[plane]) & mask) return TRUE;
  }
  return asked.padding_top || asked.padding_bottom || asked.padding_left || asked.padding_right;
}

static gboolean suits_slots(GstStructure* config, Picture* picture) {
  GstCaps* caps;
  guint size;
  GstAllocationParams params;
  if (!gst_buffer_pool_config_get_params(config, &caps, &size, NULL, NULL) ||
      !gst_buffer_pool_config_get_allocator(config, NULL, &params) ||
      !picture_from_caps(picture, caps)) {
    return FALSE;
  }
  return size <= picture->padded.size && params.prefix == 0 && params.padding == 0 &&
         params.align < SLOT_ALIGNMENT && !asks_for_padding(config, &picture->dense);
}

static gboolean set_config(GstBufferPool* pool, GstStructure* config) {
  FramelanePool* self = FRAMELANE_POOL(pool);
  self->adds_video_meta =
      gst_buffer_pool_config_has_option(config, GST_BUFFER_POOL_OPTION_VIDEO_META);
  self->uses_slots = suits_slots(config, &self->picture) &&
                     (self->adds_video_meta || !picture_needs_video_meta(&self->picture));
  return PARENT->set_config(pool, config);
}

static GstFlowReturn acquire_buffer(GstBufferPool* pool, GstBuffer** buffer,
                                    GstBufferPoolAcquireParams* params) {
  FramelanePool* self = FRAMELANE_POOL(pool);
  const gboolean may_wait = !params || !(params->flags & GST_BUFFER_POOL_ACQUIRE_FLAG_DONTWAIT);
  GstMemory* memory =
      self->uses_slots && may_wait ? outlet_loan(self->outlet, &self->picture, pool) : NULL;
  if (!memory) return PARENT->acquire_buffer(pool, buffer, params);
  *buffer = gst_buffer_new();
  gst_buffer_append_memory(*buffer, memory);
  if (self->adds_video_meta) picture_add_video_meta(&self->picture, *buffer);
  gst_mini_object_set_qdata(GST_MINI_OBJECT(*buffer), slot_mark, pool, NULL);
  return GST_FLOW_OK;
}

static gboolean is_for_slot(GstBuffer* buffer) {
  return gst_mini_object_get_qdata(GST_MINI_OBJECT(buffer), slot_mark) != NULL;
}

static void reset_buffer(GstBufferPool* pool, GstBuffer* buffer) {
  if (!is_for_slot(buffer)) PARENT->reset_buffer(pool, buffer);
}

static void release_buffer(GstBufferPool* pool, GstBuffer* buffer) {
  if (is_for_slot(buffer)) {
    gst_buffer_unref(buffer);
  } else {
    PARENT->release_buffer(pool, buffer);
  }
}

static void flush_start(GstBufferPool* pool) { outlet_interrupt(FRAMELANE_POOL(pool)->outlet); }

/* Its parent may still flush it while it is disposed of. */
static void finalize(GObject* object) {
  FramelaneOutlet* outlet = FRAMELANE_POOL(object)->outlet;
  G_OBJECT_CLASS(framelane_pool_parent_class)->finalize(object);
  gst_object_unref(outlet);
}

static void framelane_pool_class_init(FramelanePoolClass* class) {
  GstBufferPoolClass* pool = GST_BUFFER_POOL_CLASS(class);
  G_OBJECT_CLASS(class)->finalize = finalize;
  pool->set_config = set_config;
  pool->acquire_buffer = acquire_buffer;
  pool->reset_buffer = reset_buffer;
  pool->release_buffer = release_buffer;
  pool->flush_start = flush_start;
  slot_mark = g_quark_from_static_string("framelane-slot");
}

static void framelane_pool_init(FramelanePool* self G_GNUC_UNUSED) {}

GstBufferPool* pool_new(FramelaneOutlet* outlet) {
  FramelanePool* self = gst_object_ref_sink(g_object_new(framelane_pool_get_type(), NULL));
  self->outlet = gst_object_ref(outlet);
  return GST_BUFFER_POOL(self);
}
