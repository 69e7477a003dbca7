#include "transport/profilers.h"

#include <unistd.h>

namespace framelane {
namespace {

constexpr size_t kMaxProfilers = 4;

Sampling sampling{};
uint64_t last_id = 0;

void require_own_user(const Channel& channel) {
  if (channel.peer().uid == geteuid()) return;
  throw Error(ErrorKind::kAccessDenied, "only user ", geteuid(),
              " may profile this process, and not user ", channel.peer().uid);
}

}  // namespace

void set_sampling(Sampling chosen) { sampling = chosen; }

void Profiler::abandon() {
  watch.stop();
  channel.close();
}

const Profiler& admit_profiler(const Channel& asker, Received& request) {
  require_own_user(asker);
  if (request.files.size() != 1) {
    throw Error(ErrorKind::kProtocol, "the peer sent a malformed request to profile");
  }
  const struct stat wanted = request.files[0].status();
  size_t count = 0;
  for (const auto& resident : residents()) {
    const auto* const known = dynamic_cast<const Profiler*>(resident.get());
    struct stat status;
    if (known && fstat(known->channel.fd(), &status) == 0 && is_same_file(status, wanted))
      return *known;
    count += known != nullptr;
  }
  if (count >= kMaxProfilers) {
    throw Error(ErrorKind::kAccessDenied, "a process admits ", kMaxProfilers,
                " profilers at once. Stop another.");
  }
  const auto profiler = std::make_shared<Profiler>();
  profiler->id = ++last_id;
  profiler->request = *request.as<Sample>();
  profiler->channel = Channel(std::move(request.files[0]));
  require_own_user(profiler->channel);
  Descriptor for_samples = Descriptor::duplicate(profiler->channel.fd());
  // A profiler sends nothing here, so this is its end, or its death.
  profiler->watch.start(profiler->channel.fd(), [finished = profiler.get()] {
    if (sampling.stop) sampling.stop(finished->id);
    remove_resident(finished);
  });
  add_resident(profiler);
  if (sampling.start) sampling.start(profiler->id, std::move(for_samples), profiler->request);
  return *profiler;
}

void pass_profiler_on(const Profiler& profiler, const Channel& channel, std::set<uint64_t>& sent) {
  const bool is_due = channel && channel.peer().uid == geteuid() && !sent.count(profiler.id);
  if (is_due && channel.send(profiler.request, {profiler.channel.fd()})) sent.insert(profiler.id);
}

void admit_passed_profiler(const Channel& channel, Received& request) try {
  admit_profiler(channel, request);
} catch (const Error& error) {
  if (error.kind == ErrorKind::kProtocol) throw;
}

}  // namespace framelane
