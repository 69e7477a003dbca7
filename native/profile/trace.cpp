#include "profile/trace.h"

#include <nanobind/stl/array.h>
#include <pthread.h>

#include <vector>

namespace framelane::trace {

bool is_on = false;

namespace {

struct Event {
  Kind kind;
  nb::object label;
  pid_t thread;
  Values values;
};

// Never destroyed, since at exit there is no interpreter to take its labels back.
std::vector<Event>& events = *new std::vector<Event>;
size_t capacity = 0;
uint64_t lost = 0;
Birth birth;

[[maybe_unused]] const int stopping_in_forks =
    pthread_atfork(nullptr, nullptr, [] { is_on = false; });

void forget_inherited() {
  if (!std::exchange(birth, {}).inherited()) return;
  events.clear();
  lost = 0;
}

void start(size_t new_capacity) {
  forget_inherited();
  events.reserve(new_capacity);  // So that recording cannot fail.
  capacity = new_capacity;
  is_on = true;
}

nb::tuple drain() {
  forget_inherited();
  // Making tuples can run the collector, and so record more.
  const std::vector<Event> taken(std::make_move_iterator(events.begin()),
                                 std::make_move_iterator(events.end()));
  events.clear();
  if (!is_on) events.shrink_to_fit();
  nb::list tuples;
  for (const auto& [kind, label, thread, v] : taken) {
    tuples.append(nb::make_tuple(int{kind}, label, thread, v[0], v[1], v[2], v[3], v[4], v[5]));
  }
  return nb::make_tuple(tuples, std::exchange(lost, 0));
}

}  // namespace

void record(Kind kind, PyObject* label, const Values& values) {
  if (!is_on || label == Py_None) return;
  if (events.size() >= capacity) {
    ++lost;
    return;
  }
  events.push_back({kind, nb::borrow(label), thread_id(), values});
}

}  // namespace framelane::trace

void framelane::bind_trace(Module& module) {
  module.def("start_tracing", trace::start);
  module.def("stop_tracing", [] { trace::is_on = false; });
  module.def("is_tracing", [] { return trace::is_on; });
  module.def("drain_trace", trace::drain);
  module.def("trace_batch", [](nb::handle label, const std::array<int64_t, 4>& times) {
    trace::record(trace::kBatch, label.ptr(), {times[0], times[1], times[2], times[3], 0});
  });
}
