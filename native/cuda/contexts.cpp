#include "cuda/contexts.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "cuda/driver.h"

namespace framelane {
namespace {

struct Lasting {
  void* context;
  const Lasting* next;
};
std::atomic<const Lasting*> lasting{nullptr};

// A byte that we allocate in a user's context. It goes with the context, and asking about an
// address is safe at any time.
struct Witness {
  void* context;
  unsigned long long context_id;  // Handles are reused, and ids are not.
  void* address = nullptr;
  void* owner = nullptr;  // The context that the driver says the byte belongs to.
  unsigned long long buffer_id = 0;

  static constexpr int kContextAttribute = 1, kBufferIdAttribute = 7;

  bool is_there() const {
    unsigned long long id = 0;
    return driver().pointer_attribute(&id, kBufferIdAttribute, address) == kGpuSuccess &&
           id == buffer_id;
  }
};
std::mutex witnesses_mutex;
auto& witnesses = *new std::vector<Witness>;  // Never freed: threads outlive main().

}  // namespace

void add_lasting_context(void* context) {
  auto* const entry = new Lasting{context, lasting};
  while (!lasting.compare_exchange_weak(entry->next, entry)) {
  }
}

bool is_lasting(void* context) {
  const Lasting* entry = lasting;
  while (entry && entry->context != context) entry = entry->next;
  return entry != nullptr;
}

void* any_lasting_context() { return lasting.load()->context; }

void* track_context(void* context) {
  if (is_lasting(context)) return context;
  Witness witness{context, 0};
  if (driver().id_of_context) driver().id_of_context(context, &witness.context_id);
  std::lock_guard lock(witnesses_mutex);
  const auto is_gone = [](const Witness& known) { return !known.is_there(); };
  witnesses.erase(std::remove_if(witnesses.begin(), witnesses.end(), is_gone), witnesses.end());
  for (const Witness& known : witnesses) {
    if (known.context == context && known.context_id == witness.context_id) return known.owner;
  }
  const InContext current(context);
  if (driver().allocate(&witness.address, 1) != kGpuSuccess) return nullptr;
  driver().pointer_attribute(&witness.owner, Witness::kContextAttribute, witness.address);
  driver().pointer_attribute(&witness.buffer_id, Witness::kBufferIdAttribute, witness.address);
  witnesses.push_back(witness);
  return witness.owner;
}

bool is_alive(void* context) {
  if (is_lasting(context)) return true;
  std::lock_guard lock(witnesses_mutex);
  return std::any_of(witnesses.begin(), witnesses.end(), [&](const Witness& witness) {
    return witness.owner == context && witness.is_there();
  });
}

}  // namespace framelane
