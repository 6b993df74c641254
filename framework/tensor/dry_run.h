#pragma once

#include <tapeline/execution.h>

#include <functional>

namespace tapeline {

/// Where `evaluate` cuts the ops into several graphs, each size is the largest over them.
struct DryRun : TraceReport {
  /// Of the new tensors that something still refers to when their graph ends. They lie outside the arena.
  int64_t result_bytes = 0;
  /// The peak of the results that pass from one op to another, if each lived from its call to its last reader's. It
  /// follows from the calls alone, whatever the planner makes of them.
  int64_t live_bytes = 0;
};

/// Plans the ops that `record` calls, and runs none. Tensors from before keep their values, and other pending work
/// stays pending. Inside, new results read as zeros; afterwards they throw.
DryRun dry_run(const std::function<void()>& record);

}  // namespace tapeline
