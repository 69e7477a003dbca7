/* The pool that a sink offers upstream. Each of its buffers is a new loan of a slot. Where a slot
 * does not suit upstream, or none is to be had, it is an ordinary video pool. */
#pragma once

#include "outlet.h"

GstBufferPool* pool_new(FramelaneOutlet* outlet);
