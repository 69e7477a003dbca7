#include "python/callbacks.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "os/link_thread.h"
#include "transport/profilers.h"

namespace framelane {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxLines = 1000;

struct Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> jobs;
  std::deque<std::string> lines;
  bool has_thread = false, is_in_python = false, is_stopped = false;
};

// Never freed, since its thread outlives main().
Queue* queue = new Queue;

template <class Item>
std::deque<Item> take_all(std::deque<Item>& items) {
  std::lock_guard lock(queue->mutex);
  return std::exchange(items, {});
}

void flush_log() {
  for (const std::string& line : take_all(queue->lines)) {
    const nb::object log = call(nb::module_::import_("logging").attr("getLogger"), "framelane");
    call_hook(log, "warning", "%s", as_text(line));
  }
}

void run_jobs() {
  for (const auto& job : take_all(queue->jobs)) {
    if (!guarded([&]() -> nb::object { return job(), nb::int_(0); }))
      PyErr_WriteUnraisable(nullptr);
  }
}

void serve(Queue& own) {
  std::unique_lock lock(own.mutex);
  while (own.changed.wait_for(lock, 100ms, [&] { return !own.jobs.empty(); }) && !own.is_stopped) {
    own.is_in_python = true;
    lock.unlock();
    const PyGILState_STATE state = parking_at_exit(PyGILState_Ensure);
    run_jobs();
    parking_at_exit([&] { PyGILState_Release(state); });
    lock.lock();
    own.is_in_python = false;
    own.changed.notify_all();
  }
  own.has_thread = false;
}

void log_to_python(const std::string& line) {
  {
    std::lock_guard lock(queue->mutex);
    if (queue->lines.size() >= kMaxLines) return;
    queue->lines.push_back(line);
  }
  post_to_python(flush_log);
}

// No thread may ask for the GIL once the interpreter is being torn down.
void stop_callbacks() {
  without_gil([] {
    std::unique_lock lock(queue->mutex);
    queue->is_stopped = true;
    queue->changed.wait_for(lock, 1s, [] { return !queue->is_in_python; });
  });
  set_log_handler(nullptr);
  flush_log();
}

void sample_with(nb::handle start, nb::handle stop) {
  static const auto& on_start = *new Callback(start);
  static const auto& on_stop = *new Callback(stop);
  const LinkLock link;
  set_sampling({[](uint64_t id, Descriptor socket, const Sample& request) {
                  post_profiler(on_start, id, std::move(socket), request);
                },
                [](uint64_t id) { on_stop.post([id] { return nb::make_tuple(id); }); }});
}

}  // namespace

void post_profiler(const Callback& callback, uint64_t id, Descriptor socket,
                   const Sample& request) {
  callback.post([id, request, file = std::make_shared<Descriptor>(std::move(socket))] {
    const bool has_interval = request.flags & Sample::kHasInterval;
    return nb::make_tuple(id, std::move(*file),
                          has_interval ? nb::cast(request.interval_us) : nb::none(),
                          bool(request.flags & Sample::kWithGpu));
  });
}

void post_to_python(std::function<void()> job) {
  std::lock_guard lock(queue->mutex);
  if (queue->is_stopped) return void(new auto(std::move(job)));  // Its end would post again.
  queue->jobs.push_back(std::move(job));
  queue->changed.notify_all();
  try {
    if (!queue->has_thread) start_thread("framelane-calls", [own = queue] { serve(*own); });
    queue->has_thread = true;
  } catch (const Error&) {  // The next job tries again.
  }
}

Callback::Callback(nb::handle function)
    : function_(Py_NewRef(function.ptr()), [birth = Birth()](PyObject* object) {
        if (!birth.inherited()) post_to_python([object] { Py_DECREF(object); });
      }) {}

void bind_callbacks(Module& module) {
  set_log_handler(log_to_python);
  call_around_forks([] { queue->mutex.lock(); }, [] { queue->mutex.unlock(); },
                    [] { std::exchange(queue, new Queue)->jobs.clear(); });
  module.def("flush_log", flush_log);
  module.def("stop_callbacks", stop_callbacks);
  module.def("sample_with", sample_with);
  module.def("call_later", [](double seconds, nb::handle function) {
    const Callback callback(function);
    const LinkLock link;
    call_later(static_cast<int64_t>(seconds * kSecond), callback);
  });
}

}  // namespace framelane
