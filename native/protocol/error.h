// The one exception of the core. Its kind says what the caller does next.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "protocol/text.h"

namespace framelane {

// The numbers are those of framelane.h, and travel in a Refusal.
enum class ErrorKind : uint32_t {
  kInvalid = 1,
  kTimeout,
  kEndOfStream,
  kPeerDied,
  kClosed,
  kNameInUse,
  kAccessDenied,
  kLimitExceeded,
  kDevice,
  kProtocol,
  kInterrupted,
  kSystem,
};

class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(ErrorKind kind, const Parts&... parts)
      : std::runtime_error(concat(parts...)), kind(kind) {}

  ErrorKind kind;
  int number = 0;  // The errno of kSystem.
};

}  // namespace framelane
