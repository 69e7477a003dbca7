// The subscriber that GPU sampling gives to CUPTI. It keeps the cubins that have source lines, and
// passes launches through the gate.
//
// The driver calls it with its own locks held. A Python callback would then wait for the GIL, whose
// holder may be waiting for those locks. profile/cupti reaches these functions through ctypes.
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <new>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "launch_gate.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace framelane::cupti {

// As in cupti_callbacks.h, which a test checks.
constexpr int kDriverDomain = 1;
constexpr int kResourceDomain = 3;
constexpr int kStateDomain = 6;
constexpr int kEnter = 0;

struct CallData {
  int site;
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

}  // namespace

// Only the callbacks about driver calls, modules and fatal errors may be enabled.
EXPORTED void framelane_cupti_callback(void*, int domain, uint32_t, const void* data) {
  if (domain == kDriverDomain) {
    return static_cast<const CallData*>(data)->site == kEnter ? gate.enter() : gate.leave();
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

// Null past the last one. A cubin stays in place for the life of the process.
EXPORTED const char* framelane_cupti_cubin(size_t index, size_t* size) {
  const std::string_view cubin = cubins.at(index);
  *size = cubin.size();
  return cubin.data();
}

EXPORTED void framelane_cupti_reset() {
  fatal_error = 0;
  gate.reset();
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
