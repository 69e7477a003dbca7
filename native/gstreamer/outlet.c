#include "outlet.h"

/* Half of a writer's limit, so that a long queue upstream leaves the sink drafts to copy into. */
#define MAX_LOANS 256

struct _FramelaneOutlet {
  GstAllocator parent;
  GRWLock lock; /* Other threads than the sink's hold it while they use `writer`. */
  fl_writer* writer;
  guint generation; /* Counts the writers. */
  gint may_wait, loans;
};

typedef struct {
  GstMemory parent;
  guint8* data;
  fl_draft* draft; /* NULL in a part of another memory. */
  guint generation;
  gint write_maps;
  gboolean is_sealed;
} SlotMemory;

G_DEFINE_TYPE(FramelaneOutlet, framelane_outlet, GST_TYPE_ALLOCATOR)

static gpointer map_memory(GstMemory* memory, GstMapInfo* info, gsize size G_GNUC_UNUSED) {
  SlotMemory* slot = (SlotMemory*)memory;
  if (info->flags & GST_MAP_WRITE) g_atomic_int_inc(&slot->write_maps);
  return slot->data;
}

static void unmap_memory(GstMemory* memory, GstMapInfo* info) {
  if (info->flags & GST_MAP_WRITE) g_atomic_int_add(&((SlotMemory*)memory)->write_maps, -1);
}

static GstMemory* share_memory(GstMemory* memory, gssize offset, gssize size) {
  SlotMemory* part = g_new0(SlotMemory, 1);
  gst_memory_init(&part->parent, GST_MEMORY_FLAG_READONLY, memory->allocator,
                  memory->parent ? memory->parent : memory, memory->maxsize, memory->align,
                  memory->offset + offset, size == -1 ? (gssize)memory->size - offset : size);
  part->data = ((SlotMemory*)memory)->data;
  return &part->parent;
}

static void free_memory(GstAllocator* allocator, GstMemory* memory) {
  SlotMemory* slot = (SlotMemory*)memory;
  if (slot->draft) {
    fl_draft_discard(slot->draft, NULL);
    g_atomic_int_add(&FRAMELANE_OUTLET(allocator)->loans, -1);
  }
  g_free(slot);
}

static void finalize(GObject* object) {
  g_rw_lock_clear(&FRAMELANE_OUTLET(object)->lock);
  G_OBJECT_CLASS(framelane_outlet_parent_class)->finalize(object);
}

static void framelane_outlet_class_init(FramelaneOutletClass* class) {
  G_OBJECT_CLASS(class)->finalize = finalize;
  GST_ALLOCATOR_CLASS(class)->free = free_memory;
}

static void framelane_outlet_init(FramelaneOutlet* self) {
  g_rw_lock_init(&self->lock);
  self->parent.mem_type = "FramelaneSlot";
  self->parent.mem_map_full = map_memory;
  self->parent.mem_unmap_full = unmap_memory;
  self->parent.mem_share = share_memory;
  /* Copies of its memory then come from the default allocator. */
  GST_OBJECT_FLAG_SET(self, GST_ALLOCATOR_FLAG_CUSTOM_ALLOC);
}

FramelaneOutlet* outlet_new(void) {
  return gst_object_ref_sink(g_object_new(framelane_outlet_get_type(), NULL));
}

static fl_writer* exchange_writer(FramelaneOutlet* self, fl_writer* writer) {
  g_rw_lock_writer_lock(&self->lock);
  fl_writer* before = self->writer;
  self->writer = writer;
  ++self->generation;
  g_rw_lock_writer_unlock(&self->lock);
  return before;
}

fl_status outlet_open(FramelaneOutlet* self, const char* address) {
  fl_writer* writer;
  const fl_status status = fl_writer_open(address, NULL, &writer);
  exchange_writer(self, writer);
  return status;
}

void outlet_close(FramelaneOutlet* self, const char* cause) {
  outlet_allow_waiting(self, FALSE);
  outlet_interrupt(self);
  fl_writer* writer = exchange_writer(self, NULL);
  if (cause) {
    fl_writer_fail(writer, cause);
  } else {
    fl_writer_close(writer);
  }
}

fl_writer* outlet_writer(FramelaneOutlet* self) { return self->writer; }

void outlet_interrupt(FramelaneOutlet* self) {
  g_rw_lock_reader_lock(&self->lock);
  fl_writer_interrupt(self->writer);
  g_rw_lock_reader_unlock(&self->lock);
}

void outlet_allow_waiting(FramelaneOutlet* self, gboolean is_allowed) {
  g_atomic_int_set(&self->may_wait, is_allowed);
}

GstMemory* outlet_loan(FramelaneOutlet* self, Picture* picture, GstBufferPool* pool) {
  const fl_array array = picture_array(picture);
  fl_draft* draft = NULL;
  g_rw_lock_reader_lock(&self->lock);
  const guint generation = self->generation;
  while (self->writer && g_atomic_int_get(&self->loans) < MAX_LOANS &&
         !GST_BUFFER_POOL_IS_FLUSHING(pool)) {
    const int64_t timeout = g_atomic_int_get(&self->may_wait) ? OUTLET_WAIT_NS : 0;
    const fl_status status = fl_writer_loan(self->writer, &array, 1, timeout, &draft);
    /* Asked again, since the sink may have begun, and filled the lane, while a slot was made. */
    if (!is_transient(status) || !g_atomic_int_get(&self->may_wait)) break;
  }
  g_rw_lock_reader_unlock(&self->lock);
  if (!draft) return NULL;

  g_atomic_int_inc(&self->loans);
  SlotMemory* slot = g_new0(SlotMemory, 1);
  const gsize size = picture->dense.size;
  gst_memory_init(&slot->parent, 0, &self->parent, NULL, size, 0, 0, size);
  slot->data = fl_draft_array(draft, 0)->tensor.data;
  slot->draft = draft;
  slot->generation = generation;
  return &slot->parent;
}

fl_draft* outlet_seal(FramelaneOutlet* self, const Picture* picture, const GstVideoFrame* frame) {
  GstMemory* memory = gst_buffer_peek_memory(frame->buffer, 0);
  if (memory->allocator != &self->parent) return NULL;
  SlotMemory* slot = (SlotMemory*)memory;
  if (!slot->draft || slot->is_sealed || slot->generation != self->generation) return NULL;

  /* Upstream may have cropped it, or given it other caps. */
  const DLTensor* tensor = &fl_draft_array(slot->draft, 0)->tensor;
  const gboolean is_same = frame->data[0] == slot->data && picture_is_dense(picture, frame) &&
                           memory->maxsize == picture->dense.size &&
                           tensor->shape[0] == picture->shape[0] &&
                           tensor->shape[1] == picture->shape[1];
  /* No flag stops an element that has mapped it for writing already. */
  if (!is_same || g_atomic_int_get(&slot->write_maps) > 0) return NULL;
  GST_MINI_OBJECT_FLAG_SET(memory, GST_MEMORY_FLAG_READONLY);
  slot->is_sealed = TRUE;
  return slot->draft;
}
