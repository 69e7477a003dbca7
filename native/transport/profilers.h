// The sockets of profilers that have reached this process through a lane or a server.
// It samples itself for as long as one stays open. All of this needs the link lock.
#pragma once

#include <set>

#include "os/link_thread.h"
#include "transport/channel.h"

namespace framelane {

struct Profiler : Resident {
  void abandon() override;

  uint64_t id;
  Sample request;
  Channel channel;
  Watch watch;
};

// A profiler may ask again, and by way of several lanes. It is the same one each time.
// Throws kAccessDenied, kLimitExceeded or kProtocol.
const Profiler& admit_profiler(const Channel& asker, Received& request);

// Has the peer sample itself too, unless it is another user's or the id is among those `sent`.
void pass_profiler_on(const Profiler& profiler, const Channel& channel, std::set<uint64_t>& sent);
// At that peer. Throws only kProtocol, since a refusal is no reason to end a lane.
void admit_passed_profiler(const Channel& channel, Received& request);

// What does the sampling. Without one, a writer only passes profilers on to its readers.
struct Sampling {
  void (*start)(uint64_t id, Descriptor socket, const Sample& request);
  void (*stop)(uint64_t id);
};
void set_sampling(Sampling sampling);

}  // namespace framelane
