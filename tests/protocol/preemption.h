// Included before the sources of the lane, so that each atomic access of the unchanged protocol is
// a point at which preemption.cpp can let the other side run.
#pragma once

void before_shared_access();

#define __atomic_load_n(...) (before_shared_access(), __atomic_load_n(__VA_ARGS__))
#define __atomic_store_n(...) (before_shared_access(), __atomic_store_n(__VA_ARGS__))
