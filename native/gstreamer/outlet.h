/* A sink's writer, which its pools share, and the allocator of memory that lies in its slots.
 * Pools and memory may outlive the sink and the writer. */
#pragma once

#include "picture.h"

G_DECLARE_FINAL_TYPE(FramelaneOutlet, framelane_outlet, FRAMELANE, OUTLET, GstAllocator)

FramelaneOutlet* outlet_new(void);

/* The sink never calls these two while it is in another call. With a `cause`, the writer fails. */
fl_status outlet_open(FramelaneOutlet* outlet, const char* address);
void outlet_close(FramelaneOutlet* outlet, const char* cause);
/* For the sink's streaming thread. NULL while it is closed. */
fl_writer* outlet_writer(FramelaneOutlet* outlet);

/* Ends the wait of one thread. The others notice after OUTLET_WAIT_NS. */
void outlet_interrupt(FramelaneOutlet* outlet);
#define OUTLET_WAIT_NS (100 * GST_MSECOND)

static inline gboolean is_transient(fl_status status) {
  return status == FL_TIMEOUT || status == FL_INTERRUPTED;
}

/* Whether outlet_loan may wait for the readers. */
void outlet_allow_waiting(FramelaneOutlet* outlet, gboolean is_allowed);

/* Memory in a slot. NULL if there is none to be had, or once `pool` is flushing. */
GstMemory* outlet_loan(FramelaneOutlet* outlet, Picture* picture, GstBufferPool* pool);

/* If `frame` fills a slot of this writer that may be published, makes its memory read-only for
 * good, and returns its draft, which the memory keeps. Otherwise NULL. */
fl_draft* outlet_seal(FramelaneOutlet* outlet, const Picture* picture, const GstVideoFrame* frame);
