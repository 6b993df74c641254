#pragma once

#include <cstdint>
#include <functional>

#pragma GCC visibility push(default)

namespace tapeline::cpu {

inline constexpr int kMaxThreads = 1024;

/// Sets the number of threads, unless `set_thread_count` has.
void suggest_thread_count(int count);

/// Calls `task` with each index below `count`, on any threads, and rethrows the first exception. Tasks start roughly in
/// their order, so long ones should come first. Inside one of its tasks, it is a plain loop.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

/// The same over consecutive ranges of at most `grain` indices.
void parallel_ranges(int64_t count, int64_t grain, const std::function<void(int64_t begin, int64_t end)>& task);

/// As parallel_for, but the threads that find no branch left help with the parallel loops inside the others.
void parallel_branches(int64_t count, const std::function<void(int64_t)>& branch);

/// For the child of a fork, which has none of the pool's threads. `after_fork` calls it.
void forget_threads();

}  // namespace tapeline::cpu

#pragma GCC visibility pop
