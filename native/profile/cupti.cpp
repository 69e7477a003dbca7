// The subscriber that GPU sampling gives to CUPTI. It keeps the cubins that have source lines, and
// passes launches through the gate.
//
// The driver calls it with its own locks held. A Python callback would then wait for the GIL, whose
// holder may be waiting for those locks. profile/cupti reaches these functions through ctypes.
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <new>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

#include "profile/launch_gate.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace framelane::cupti {

// As in cupti_callbacks.h, which a test checks.
constexpr int kDriverDomain = 1;
constexpr int kResourceDomain = 3;
constexpr int kStateDomain = 6;
constexpr int kEnter = 0;

struct CallData {
  int site;
  const char* name;
  const void* parameters;
  const void* result;
};

struct ModuleData {
  uint32_t id;
  size_t size;
  const char* cubin;
};

struct ResourceData {
  void* context;
  void* stream;
  const ModuleData* module;
};

struct StateData {
  int result;
  const char* message;
};

namespace {

constexpr size_t kMaxKeptBytes = size_t{256} << 20;
constexpr std::chrono::milliseconds kLaunchUnderWay{5};

class Cubins {
 public:
  void offer(const ModuleData& module) {
    const std::lock_guard lock(mutex_);
    if (!module.cubin || !offered_.insert(module.id).second) return;
    const std::string_view cubin(module.cubin, module.size);
    if (bytes_ + cubin.size() > kMaxKeptBytes || cubin.find(".debug_line") == cubin.npos) return;
    const auto [copy, is_new] = copies_.emplace(cubin);
    if (!is_new) return;
    bytes_ += cubin.size();
    in_order_.push_back(*copy);
  }

  // CUPTI may give them to other modules once it has been detached.
  void forget_ids() {
    const std::lock_guard lock(mutex_);
    offered_.clear();
  }

  std::string_view at(size_t index) {
    const std::lock_guard lock(mutex_);
    return index < in_order_.size() ? in_order_[index] : std::string_view();
  }

 private:
  std::mutex mutex_;
  std::unordered_set<uint32_t> offered_;
  std::unordered_set<std::string> copies_;
  std::vector<std::string_view> in_order_;
  size_t bytes_ = 0;
};

// Never destroyed, since the driver may call back while the process exits.
Cubins& cubins = *new Cubins;
std::atomic<int> fatal_error{0};
LaunchGate gate;
thread_local int (*due_to_finalize)() = nullptr;
bool has_detached = false;

void finish(const CallData& call) {
  const auto is = [&](std::string_view name) {
    return std::string_view(call.name).rfind(name, 0) == 0;
  };
  if (is("cuStreamBeginCapture") && *static_cast<const int*>(call.result) == 0)
    gate.begin_capture();
  if (is("cuStreamEndCapture")) gate.end_capture();
  gate.leave();
  if (const auto finalize = std::exchange(due_to_finalize, nullptr)) has_detached = !finalize();
}

}  // namespace

// Only the callbacks about driver calls, modules and fatal errors may be enabled.
EXPORTED void framelane_cupti_callback(void*, int domain, uint32_t, const void* data) {
  if (domain == kDriverDomain) {
    const auto& call = *static_cast<const CallData*>(data);
    return call.site == kEnter ? gate.enter() : finish(call);
  }
  if (domain == kStateDomain) fatal_error = static_cast<const StateData*>(data)->result;
  if (domain != kResourceDomain) return;
  try {
    if (const ModuleData* module = static_cast<const ResourceData*>(data)->module) {
      cubins.offer(*module);
    }
  } catch (const std::bad_alloc&) {
    // The module's samples go without lines.
  }
}

// As in profile/cupti/subscriber.py.
struct Seat {
  int (*subscribe)(void** handle, decltype(framelane_cupti_callback)*, void*);
  int (*enable_callback)(uint32_t, void* handle, int domain, uint32_t id);
  int (*take_gil)();
  void (*give_gil)(int);
  void* handle;
};

struct Event {
  int domain;
  uint32_t id;
};

EXPORTED int framelane_cupti_listen(const Seat* seat, const Event* events, size_t count) {
  int status = 0;
  for (size_t i = 0; i < count && status == 0; ++i) {
    status = seat->enable_callback(1, seat->handle, events[i].domain, events[i].id);
  }
  return status;
}

// CUPTI never names the kernels of a graph that is launched after this and before sampling is on.
// So the gate is closed already, and until it hears of launches the GIL holds back Python's.
EXPORTED int framelane_cupti_subscribe(Seat* seat, const Event* events, size_t count) {
  const int gil = seat->take_gil();
  std::this_thread::sleep_for(kLaunchUnderWay);
  void* handle = nullptr;
  int status = seat->subscribe(&handle, framelane_cupti_callback, nullptr);
  if (status == 0) {
    seat->handle = handle;
    status = framelane_cupti_listen(seat, events, count);
  }
  seat->give_gil(gil);
  return status;
}

// Null past the last one. A cubin stays in place for the life of the process.
EXPORTED const char* framelane_cupti_cubin(size_t index, size_t* size) {
  const std::string_view cubin = cubins.at(index);
  *size = cubin.size();
  return cubin.data();
}

EXPORTED void framelane_cupti_reset() {
  fatal_error = 0;
  gate.reset();
  cubins.forget_ids();
}

// cuptiFinalize is safe beside other threads only in the callback at a driver call's exit, so this
// makes such a call, whose callback must be enabled. Call it without the GIL.
EXPORTED int framelane_cupti_detach(int (*finalize)(), int (*count_devices)(int*)) {
  has_detached = false;
  due_to_finalize = finalize;
  int count;
  count_devices(&count);
  due_to_finalize = nullptr;
  return has_detached;
}

EXPORTED int framelane_cupti_fatal_error() { return fatal_error; }

// CUPTI's functions take up to four words, in registers, and return a status.
struct Call {
  int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t);
  uintptr_t words[4];

  int make() const { return function(words[0], words[1], words[2], words[3]); }
};

// Makes the calls, up to the first that fails, while no other thread launches anything. Returns how
// many succeeded. Call it without the GIL.
EXPORTED int framelane_cupti_call_alone(const Call* calls, int count, int* status) {
  int done = 0;
  gate.keep_closed_for([&] {
    while (done < count && (*status = calls[done].make()) == 0) ++done;
  });
  return done;
}

}  // namespace framelane::cupti
