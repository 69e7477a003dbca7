// Which CUDA contexts may be used later. The driver crashes on one that has been destroyed.
#pragma once

namespace framelane {

// A primary context that we have retained, and that therefore lasts.
void add_lasting_context(void* context);
bool is_lasting(void* context);
void* any_lasting_context();

// For a context that is alive now: the one whose work includes its own, and that is_alive() knows.
// That of a green context is its primary one. Null on failure.
void* track_context(void* context);
bool is_alive(void* context);

}  // namespace framelane
