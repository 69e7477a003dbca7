// One writer as a reader sees it through a socket: its blocks, and its hanging up.
#pragma once

#include "lane/reader.h"
#include "transport/channel.h"
#include "transport/profilers.h"

namespace framelane {

class SocketConnection : public Connection {
 public:
  // From a writer's Welcome. A private lane is a server's or a client's.
  static std::shared_ptr<SocketConnection> create(Reader& reader, Channel channel, Received& answer,
                                                  bool is_private);

  using Connection::Connection;

  // Takes in what the writer has sent.
  virtual void hear() = 0;
  // Has a collector's writer sample itself too.
  virtual void pass_on(const Profiler& profiler) = 0;
};

}  // namespace framelane
