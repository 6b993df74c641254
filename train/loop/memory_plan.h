// What a job takes of the memory, found without running it.
#pragma once

#include "train/loop/learner.h"

namespace tapeline {

/// As `Trial::plan_memory`, for a process of the group. It shrinks the task's cache to what the limit leaves.
MemoryPlan plan_memory(const Job& job, const ProcessGroup& group, Monitor& monitor, int64_t bytes_at_start);

}  // namespace tapeline
