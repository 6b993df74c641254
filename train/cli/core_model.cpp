#include "train/cli/core_model.h"

#include <tapeline/task_times.h>

#include <chrono>

namespace tapeline {
namespace {

using Log = std::vector<cpu::LaunchTimes>;

/// The mean over a few steps, since augmentations are drawn at random, of the lesser of two tries.
double loading_seconds(const Trial& trial) {
  constexpr int kSteps = 6;
  const auto load = [&] { trial.load_samples(kSteps); };
  return std::min(cpu::time_tasks(1, load)[0].times.seconds, cpu::time_tasks(1, load)[0].times.seconds) / kSteps;
}

int64_t count_tasks(const cpu::TaskTimes& times) {
  int64_t count = 0;
  for (const std::vector<cpu::TaskTimes>& region : times.regions) {
    for (const cpu::TaskTimes& task : region) count += count_tasks(task);
  }
  return std::max<int64_t>(count, 1);
}

}  // namespace

CoreModel model_cores(Trial& trial, int cores) {
  const int threads_before = thread_count();
  const auto step = [&] { trial.step(0.1); };
  Log alone, shared;
  // Noise shows most in short tasks, whose steps are quick to repeat.
  const auto enough = std::chrono::steady_clock::now() + std::chrono::seconds(8);
  for (int round = 0; round < kModelledSteps / 2 && (round < 3 || std::chrono::steady_clock::now() < enough); ++round) {
    keep_least(alone, cpu::time_tasks(1, step));
    keep_least(shared, cpu::time_tasks(cores, step));
  }
  const int loaders = loader_threads();  // For the last count set.
  const double loading = loading_seconds(trial);
  set_thread_count(threads_before);

  CoreModel model{.cores = cores, .recording_seconds = shared[0].times.seconds_on(cores)};
  for (const cpu::LaunchTimes& launch : alone) model.one_thread_seconds += launch.times.total_seconds();
  model.seconds = model.recording_seconds;
  for (size_t i = 1; i < shared.size(); ++i) {
    const cpu::TaskTimes& times = shared[i].times;
    // A model may take another path in each step.
    const cpu::TaskTimes& whole = alone.size() == shared.size() ? alone[i].times : times;
    model.launches.push_back({shared[i].kernels, whole.total_seconds(), times.seconds_on(cores), times.seconds,
                              std::ssize(times.regions), count_tasks(times)});
    model.seconds += model.launches.back().seconds;
  }
  // On one core the loader counts on neither side. On more, it hides while the step is being recorded, and takes its
  // share of the cores for the rest. A step is never quicker than the loader's threads are.
  if (cores == 1) return model;
  const double competing = std::max(0.0, loading - model.recording_seconds) / cores;
  model.loader_seconds = std::max(competing, loading / loaders - model.seconds);
  model.seconds += model.loader_seconds;
  return model;
}

}  // namespace tapeline
