// The core's addresses and statistics, as Python has them.
#pragma once

#include "protocol/messages.h"
#include "python/support.h"
#include "transport/address.h"

namespace framelane {

inline std::string as_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline std::optional<std::string> as_string(const std::optional<nb::bytes>& bytes) {
  return bytes ? std::optional(as_string(*bytes)) : std::nullopt;
}

// Of a framelane.lane.address.Address.
Address as_address(nb::handle address);

// The fields of a WriterStats, and of a ReaderStats.
nb::dict as_dict(const Status& status);
nb::dict as_dict(const ReaderStatus& status);

}  // namespace framelane
