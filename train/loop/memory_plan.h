#pragma once

#include <tapeline/machine.h>

#include "train/loop/learner.h"

namespace tapeline {

/// What a process takes to train a job, in bytes.
struct MemoryPlan {
  /// On the device: a step's intermediate results, and the weights with all that the optimizer and the EMA keep.
  int64_t arena = 0;
  int64_t state = 0;
  int64_t cache = 0;
  /// Batches, and files while they are decoded.
  int64_t loader = 0;
  /// Beyond what a step has taken.
  int64_t validation = 0;
  /// Of the process's resident memory.
  int64_t peak = 0;
  /// The peak, or what it takes to load a checkpoint, if that is more.
  int64_t required = 0;
  MemoryLimit limit;
  int64_t parameters = 0;
};

/// Runs and allocates nothing, and shrinks the cache to what the limit leaves. Throws InputError if the model, the
/// losses and the patch do not go together, or do not fit; then it names settings that would. `bytes_at_start` is
/// the resident memory from before the job was made.
MemoryPlan plan_memory(const Job& job, const ProcessGroup& group, Monitor& monitor, int64_t bytes_at_start);

}  // namespace tapeline
