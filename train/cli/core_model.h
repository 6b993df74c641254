#pragma once

#include <tapeline/trial.h>

namespace tapeline {

/// A step on many ideal cores, from the measured times of its tasks. docs/performance.md gives the method.
struct CoreModel {
  /// A kernel, or a wave of them.
  struct Launch {
    std::vector<KernelReport> kernels;
    double one_thread_seconds = 0;
    double seconds = 0;
    /// The part of `seconds` before, between and after its parallel loops.
    double serial_seconds = 0;
    int64_t barriers = 0;
    int64_t tasks = 0;
  };

  int cores = 1;
  double one_thread_seconds = 0;
  double seconds = 0;
  /// Parts of `seconds`: all outside kernels, and what the loader adds.
  double recording_seconds = 0;
  double loader_seconds = 0;
  std::vector<Launch> launches;
};

/// The trial must have prefetched so many more steps.
inline constexpr int kModelledSteps = 20;

/// Runs steps on this thread alone, split as for one thread and as for `cores` in turn.
CoreModel model_cores(Trial& trial, int cores);

}  // namespace tapeline
