#pragma once

#include <tapeline/task_times.h>

#include <functional>

// What the thread pool and the CPU's launchers tell `time_tasks`.
namespace tapeline::cpu {

inline constexpr int kMaxQueues = 8;

/// The pool deals a region's tasks in turn to so many queues, so that few threads compete for each. Thread t empties
/// queue t modulo their number, and then the next ones.
constexpr int queue_count(int threads) { return std::clamp(threads / 8, 1, kMaxQueues); }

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

}  // namespace tapeline::cpu
