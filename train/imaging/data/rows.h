#pragma once

#include <tapeline/parallel.h>

namespace tapeline {

/// Calls `task` on all threads with ranges of `rows`, which have about `values` each.
inline void for_row_ranges(int64_t rows, int64_t values, const std::function<void(int64_t first, int64_t end)>& task) {
  constexpr int64_t kValuesPerTask = 1 << 14;
  cpu::parallel_ranges(rows, kValuesPerTask / values, task);
}

}  // namespace tapeline
