#include "framework/cpu/task_log.h"

#include <ctime>
#include <list>
#include <map>
#include <memory>

namespace tapeline::cpu {
namespace {

thread_local TaskLog* current_log = nullptr;

/// One thread's tasks are long, so on a busy machine even their least times would include other programs' turns, and
/// flatter the model. The thread's own clock leaves those out, but is too slow to read for short tasks.
double now() {
  timespec time{};
  clock_gettime(thread_count() == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

/// List scheduling. A task spends its own time, and then waits for each of its regions in turn. Its core meanwhile
/// takes tasks of that region, and if they are branches, of the regions within them.
class Simulation {
 public:
  explicit Simulation(int cores) : queues_(queue_count(cores)), cores_(cores) {}

  double run(const TaskTimes& root) {
    start({&root, nullptr, 0});
    while (!events_.empty()) {
      auto event = events_.extract(events_.begin());
      now_ = event.key();
      advance(*event.mapped());
      for (int core = 0; core < cores_.size() && !open_.empty(); ++core) {
        if (!cores_[core].is_busy) find_task(core);
      }
    }
    return now_;
  }

 private:
  struct Job {
    const TaskTimes* task;
    Job* parent;
    int core;
    size_t region = 0;
    size_t unclaimed = 0;
    size_t unfinished = 0;
    /// From each queue.
    std::array<size_t, kMaxQueues> taken{};
  };
  struct Core {
    bool is_busy = false;
    /// The branch whose region it is waiting for.
    Job* branch = nullptr;
  };

  void start(const Job& job) {
    cores_[job.core].is_busy = true;
    events_.emplace(now_ + job.task->seconds, &jobs_.emplace_back(job));
  }

  void advance(Job& job) {
    Core& core = cores_[job.core];
    core.is_busy = false;
    if (job.region < job.task->regions.size()) {
      job.unclaimed = job.unfinished = job.task->regions[job.region].size();
      job.taken = {};
      open_.push_back(&job);
      if (job.parent != nullptr) core.branch = &job;
      return;
    }
    if (core.branch == &job) core.branch = nullptr;
    if (job.parent == nullptr || --job.parent->unfinished > 0) return;
    ++job.parent->region;
    cores_[job.parent->core].is_busy = true;
    events_.emplace(now_ + kBarrierSeconds, job.parent);
  }

  void find_task(int core) {
    Job& owner = cores_[core].branch != nullptr ? *cores_[core].branch : *open_.front();
    const std::vector<TaskTimes>& tasks = owner.task->regions[owner.region];
    for (int turn = 0; turn < queues_ && owner.unclaimed > 0; ++turn) {
      const int queue = (core + turn) % queues_;
      const size_t index = queue + owner.taken[queue] * queues_;
      if (index >= tasks.size()) continue;
      ++owner.taken[queue];
      if (--owner.unclaimed == 0) open_.remove(&owner);
      return start({&tasks[index], &owner, core});
    }
  }

  int queues_;
  std::vector<Core> cores_;
  double now_ = 0;
  std::list<Job> jobs_;
  /// The jobs whose region has tasks left, the oldest first.
  std::list<Job*> open_;
  /// When each busy core is next free.
  std::multimap<double, Job*> events_;
};

bool have_same_tasks(const TaskTimes& a, const TaskTimes& b) {
  return std::ranges::equal(a.regions, b.regions,
                            [](const auto& x, const auto& y) { return std::ranges::equal(x, y, have_same_tasks); });
}

void keep_least(TaskTimes& times, const TaskTimes& other) {
  times.seconds = std::min(times.seconds, other.seconds);
  for (size_t region = 0; region < times.regions.size(); ++region) {
    for (size_t task = 0; task < times.regions[region].size(); ++task)
      keep_least(times.regions[region][task], other.regions[region][task]);
  }
}

double total_seconds(const std::vector<LaunchTimes>& log) {
  double total = 0;
  for (const LaunchTimes& launch : log) total += launch.times.total_seconds();
  return total;
}

}  // namespace

double TaskTimes::total_seconds() const {
  double total = seconds;
  for (const std::vector<TaskTimes>& region : regions) {
    for (const TaskTimes& task : region) total += task.total_seconds();
  }
  return total;
}

double TaskTimes::seconds_on(int cores) const { return Simulation(cores).run(*this); }

std::vector<LaunchTimes> time_tasks(int threads, const std::function<void()>& work) {
  set_thread_count(threads);
  TaskLog log;
  work();
  return log.finish();
}

void keep_least(std::vector<LaunchTimes>& log, const std::vector<LaunchTimes>& other) {
  if (std::ranges::equal(log, other, have_same_tasks, &LaunchTimes::times, &LaunchTimes::times)) {
    for (size_t launch = 0; launch < log.size(); ++launch) keep_least(log[launch].times, other[launch].times);
  } else if (log.empty() || total_seconds(other) < total_seconds(log)) {
    log = other;
  }
}

TaskLog::Launch::Launch(const KernelReport* kernel) {
  TaskLog* log = current_log;
  if (log == nullptr) return;
  log->pause();
  if (log->running_ == &log->outside_) {
    opened_in_ = log;
    log->running_ = &log->launches_.emplace_back().times;
  }
  if (kernel != nullptr) log->launches_.back().kernels.push_back(*kernel);
  log->resume(*log->running_);
}

TaskLog::Launch::~Launch() {
  if (opened_in_ == nullptr) return;
  opened_in_->pause();
  opened_in_->resume(opened_in_->outside_);
}

TaskLog::TaskLog() : start_(now()) { current_log = this; }

TaskLog::~TaskLog() { current_log = nullptr; }

TaskLog* TaskLog::current() { return current_log; }

void TaskLog::run_region(int64_t count, const std::function<void(int64_t)>& task) {
  pause();
  TaskTimes& owner = *running_;
  std::vector<TaskTimes>& tasks = owner.regions.emplace_back(count);
  const auto leave = [&](TaskLog* /*log*/) { resume(owner); };
  const std::unique_ptr<TaskLog, decltype(leave)> also_on_failure(this, leave);
  for (int64_t index = 0; index < count; ++index) {
    resume(tasks[index]);
    task(index);
    pause();
  }
}

std::vector<LaunchTimes> TaskLog::finish() {
  pause();
  launches_[0].times = outside_;
  return launches_;
}

void TaskLog::pause() { running_->seconds += now() - start_; }

void TaskLog::resume(TaskTimes& task) {
  running_ = &task;
  start_ = now();
}

}  // namespace tapeline::cpu
