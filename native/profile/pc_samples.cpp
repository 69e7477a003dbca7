// Condenses a buffer of GPU samples. In NumPy this kept the program from the GIL for milliseconds.

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <vector>

#include "python/support.h"

namespace framelane {
namespace {

// As in profile/cupti/abi.py, through which the tests fill them.
struct StallCount {
  uint32_t reason, samples;
};

struct PcRecord {
  size_t size;
  uint64_t cubin_crc, offset;
  uint32_t function_index, pad;
  const char* symbol;  // Not freed, since CUPTI may put the same one in later records.
  size_t stall_count;
  const StallCount* stalls;
  uint32_t correlation_id;
};

struct Row {
  const PcRecord* record;
  StallCount count;
};

struct Function {
  const char* symbol = nullptr;
  std::vector<Row> hot;
  std::map<uint32_t, uint64_t> cold;  // Samples by stall reason.
};

using Functions = std::map<std::pair<uint64_t, uint32_t>, Function>;  // By cubin and index.

Functions group(const PcRecord* records, size_t count, const std::vector<uint32_t>& reasons,
                size_t max_hot) {
  std::vector<Row> rows;
  for (const PcRecord* record = records; record != records + count; ++record) {
    std::for_each_n(record->stalls, record->stall_count, [&](StallCount stall) {
      const bool counts = std::find(reasons.begin(), reasons.end(), stall.reason) != reasons.end();
      if (counts && stall.samples > 0) rows.push_back({record, stall});
    });
  }
  const auto first_cold = rows.begin() + std::min(max_hot, rows.size());
  std::nth_element(rows.begin(), first_cold, rows.end(),
                   [](const Row& a, const Row& b) { return a.count.samples > b.count.samples; });
  Functions functions;
  for (auto row = rows.begin(); row != rows.end(); ++row) {
    Function& function = functions[{row->record->cubin_crc, row->record->function_index}];
    function.symbol = row->record->symbol;
    if (row < first_cold) {
      function.hot.push_back(*row);
    } else {
      function.cold[row->count.reason] += row->count.samples;
    }
  }
  return functions;
}

nb::list condense_pcs(uintptr_t records, size_t count, const std::vector<uint32_t>& reasons,
                      size_t max_hot) {
  Functions functions;
  without_gil([&] {
    functions = group(reinterpret_cast<const PcRecord*>(records), count, reasons, max_hot);
  });
  nb::list condensed;
  for (const auto& [key, function] : functions) {
    nb::list hot, cold;
    for (const auto& [record, stall] : function.hot) {
      hot.append(nb::make_tuple(record->offset, stall.reason, stall.samples));
    }
    for (const auto& [reason, samples] : function.cold) {
      cold.append(nb::make_tuple(reason, samples));
    }
    const nb::bytes symbol(function.symbol ? function.symbol : "");
    condensed.append(nb::make_tuple(key.first, symbol, hot, cold));
  }
  return condensed;
}

}  // namespace

void bind_pc_samples(Module& module) { module.def("condense_pcs", condense_pcs); }

}  // namespace framelane
