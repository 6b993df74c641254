#pragma once

#include <tapeline/execution.h>

#include <functional>
#include <vector>

#pragma GCC visibility push(default)

// Times the tasks that many threads would share, and works out how long those would take.
namespace tapeline::cpu {

inline constexpr double kBarrierSeconds = 3e-6;

struct TaskTimes {
  /// Outside its regions.
  double seconds = 0;
  /// The tasks of each parallel loop that it ran.
  std::vector<std::vector<TaskTimes>> regions;

  /// On one core.
  double total_seconds() const;
  /// On ideal cores that take tasks as the pool's threads do, with a barrier after each region.
  double seconds_on(int cores) const;
};

struct LaunchTimes {
  /// Several for a wave, and none for the work outside kernels.
  std::vector<KernelReport> kernels;
  TaskTimes times;
};

/// Sets the number of threads, but runs all the tasks of `work` on this one, and times each. Gives the work outside
/// kernels, and then each launch.
std::vector<LaunchTimes> time_tasks(int threads, const std::function<void()>& work);

/// Noise only adds time, so each task keeps the lesser of two measurements. Where the two logs have other tasks, the
/// quicker one stays.
void keep_least(std::vector<LaunchTimes>& log, const std::vector<LaunchTimes>& other);

}  // namespace tapeline::cpu

#pragma GCC visibility pop
