// The core's addresses and statistics, as Python has them.
#pragma once

#include "protocol/messages.h"
#include "python/support.h"
#include "transport/address.h"

namespace framelane {

// Of a framelane.lane.address.Address.
Address as_address(nb::handle address);

// The fields of a WriterStats, and of a ReaderStats.
nb::dict as_dict(const Status& status);
nb::dict as_dict(const ReaderStatus& status);

}  // namespace framelane
