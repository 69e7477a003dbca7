// How a reader that waits for a writer gets that writer's first frame.
//
// The reader listens on a socket of its own beside the lane's, whose lock file holds its Join. A
// writer that opens connects to each such socket and sends its Welcome at once. That needs nothing
// from the reader, which may be paused, and it outlasts the writer.
//
// The reader announces itself and then connects. The writer listens and then looks. So at least one
// finds the other, and the token in the Join shows when both have.
#pragma once

#include <memory>

#include "transport/listener.h"

namespace framelane {

// The reader's side.
class Announcement {
 public:
  // Null where no file can be made. With `only_beside`, also where it would be a fallback.
  static std::unique_ptr<Announcement> make(const Address& lane, const Join& join,
                                            bool only_beside);

  Announcement(const Address& lane, const std::string& path, Group group, const Join& join,
               bool is_fallback);

  int fd() const { return listener_.fd(); }
  bool is_in_place() const { return listener_.is_in_place(); }
  // Writers that have connected can still be accepted.
  void refuse_more();
  // None when no trusted writer is waiting to be accepted.
  std::optional<Channel> accept();
  // Of writers that found the socket's backlog full, since the last call.
  uint64_t take_missed_frames();

  // It lies in this user's default folder, since the lane's is missing or cannot be written.
  const bool is_fallback;

 private:
  const std::string lane_path_;
  Listener listener_;
  uint64_t missed_ = 0;
};

// The writer's side.
struct WaitingReader {
  Join join;
  Channel channel;  // None if so many writers came before that its backlog is full.
  // In that case: its lock file, and the count of missed frames that begins it.
  Descriptor file;
  uint64_t missed_before;

  void count_missed(uint64_t frames) const;
};

// It also sweeps the folders that it reads.
std::vector<WaitingReader> find_waiting_readers(const Address& lane, Group group);

// Removes the files of dead lanes, servers and readers from the lane folder.
void sweep_lane_folder();

}  // namespace framelane
