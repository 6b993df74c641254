#pragma once

#include <tapeline/execution.h>

#include <functional>

// Times the tasks that many threads would share, and works out how long those would take.
namespace tapeline::cpu {

/// For the child of a fork, which has none of the pool's threads.
void forget_threads();

inline constexpr int kMaxQueues = 8;
inline constexpr double kBarrierSeconds = 3e-6;

/// The pool deals a region's tasks in turn to so many queues, so that few threads compete for each. Thread t empties
/// queue t modulo their number, and then the next ones.
constexpr int queue_count(int threads) { return std::clamp(threads / 8, 1, kMaxQueues); }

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

/// While it exists, this thread runs the tasks of each parallel loop itself, one after another, and times them.
class TaskLog {
 public:
  /// Marks a kernel or a wave.
  class Launch {
   public:
    explicit Launch(const KernelReport* kernel);
    ~Launch();
    Launch(const Launch&) = delete;
    Launch& operator=(const Launch&) = delete;

   private:
    TaskLog* opened_in_ = nullptr;
  };

  TaskLog();
  ~TaskLog();
  TaskLog(const TaskLog&) = delete;
  TaskLog& operator=(const TaskLog&) = delete;

  static TaskLog* current();
  void run_region(int64_t count, const std::function<void(int64_t)>& task);
  /// The work outside kernels, and then each launch.
  std::vector<LaunchTimes> finish();

 private:
  /// Adds the time since `start_` to the running task. The log's own work is done between this and `resume`.
  void pause();
  void resume(TaskTimes& task);

  TaskTimes outside_;
  std::vector<LaunchTimes> launches_{1};
  TaskTimes* running_ = &outside_;
  double start_;
};

/// Noise only adds time, so each task keeps the lesser of two measurements. Where the two logs have other tasks, the
/// quicker one stays.
void keep_least(std::vector<LaunchTimes>& log, const std::vector<LaunchTimes>& other);

}  // namespace tapeline::cpu
