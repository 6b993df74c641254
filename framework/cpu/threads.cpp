// The thread pool, and the parallel loops that run on it.

#include <tapeline/check.h>
#include <tapeline/execution.h>
#include <tapeline/machine.h>
#include <tapeline/math.h>
#include <tapeline/parallel.h>

#include <atomic>
#include <bit>
#include <mutex>
#include <thread>
#include <utility>

#include "framework/cpu/task_log.h"

namespace tapeline {
namespace {

using Task = std::function<void(int64_t)>;

/// Two cache lines, since processors fetch them in pairs.
constexpr size_t kApart = 128;

int default_threads() { return std::min(default_thread_count(), cpu::kMaxThreads); }

/// Whether the program has set the number.
std::atomic<bool> is_count_chosen = false;
/// Whether this thread is in a task that is not a branch.
thread_local bool in_task = false;
/// 0 for a thread that is not the pool's.
thread_local int worker_number = 0;

/// One parallel loop. Its memory is used again and again, so a thread may look for tasks in it at any time.
class Region {
 public:
  void open(int64_t count, const Task& task, bool branches, int queues) {
    task_ = &task;
    count_ = count;
    branches_ = branches;
    unfinished_.store(count, std::memory_order_relaxed);
    for (int queue = 0; queue < queues; ++queue)
      queues_[queue].left.store(divide_up(count - queue, queues), std::memory_order_release);
  }

  /// A claimed task keeps the region open until it is counted, so the members are safe to read.
  void take_tasks(int queues) {
    int64_t done = 0;
    for (int turn = 0; turn < queues; ++turn) {
      const int queue = (worker_number + turn) % queues;
      std::atomic<int64_t>& left = queues_[queue].left;
      if (left.load(std::memory_order_relaxed) <= 0) continue;
      for (int64_t claim = left--; claim > 0; claim = left--, ++done)
        run(queue + (divide_up(count_ - queue, queues) - claim) * queues);
    }
    if (done > 0) unfinished_ -= done;
  }

  bool is_done() const { return unfinished_ == 0; }

  std::exception_ptr close() {
    has_failed_.store(false, std::memory_order_relaxed);
    return std::exchange(failure_, nullptr);
  }

 private:
  struct alignas(kApart) Queue {
    std::atomic<int64_t> left = 0;
  };

  void run(int64_t index) {
    const ScopedValue scope(in_task, !branches_);
    try {
      (*task_)(index);
    } catch (...) {
      if (!has_failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  const Task* task_ = nullptr;
  int64_t count_ = 0;
  bool branches_ = false;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
  alignas(kApart) std::atomic<int64_t> unfinished_ = 0;
  std::array<Queue, cpu::kMaxQueues> queues_;
};

/// The caller waits for tasks, never for threads: a worker that is not scheduled in time takes none, and delays nobody.
class ThreadPool {
 public:
  static ThreadPool& instance() {
    static auto* pool = new ThreadPool;
    return *pool;
  }

  int size() const { return size_; }

  void resize(int size) {
    for (uint64_t none = 0; !taken_.compare_exchange_weak(none, kAllTaken); none = 0) std::this_thread::yield();
    if (const std::scoped_lock lock(workers_mutex_); size != size_) {
      stopping_ = true;
      ++calls_;
      calls_.notify_all();
      for (std::thread& worker : workers_) worker.join();
      workers_.clear();
      stopping_ = has_workers_ = false;
      size_ = size;
    }
    taken_ = 0;
  }

  /// False if no region is free.
  bool try_run(int64_t count, const Task& task, bool branches) {
    if (!has_workers_) start_workers();
    uint64_t taken = 0;
    while (!taken_.compare_exchange_weak(taken, taken | (taken + 1))) {
    }
    if (taken == kAllTaken) return false;
    const int index = std::countr_one(taken), queues = cpu::queue_count(size_);
    Region& region = regions_[index];
    region.open(count, task, branches, queues);
    uint32_t seen = calls_++;
    wake_two();
    region.take_tasks(queues);
    while (!region.is_done()) {
      if (branches && seen != calls_) seen = help();
      if (!region.is_done()) std::this_thread::yield();
    }
    const std::exception_ptr failure = region.close();
    taken_ -= uint64_t{1} << index;
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  static constexpr uint64_t kAllTaken = ~uint64_t{0};

  void start_workers() {
    const std::scoped_lock lock(workers_mutex_);
    for (int number = static_cast<int>(workers_.size()) + 1; number < size_; ++number)
      workers_.emplace_back([this, number] { serve(number); });
    has_workers_ = true;
  }

  /// Gives the count of calls that it has answered.
  uint32_t help() {
    const uint32_t seen = calls_;
    for (uint64_t taken = taken_; taken != 0; taken &= taken - 1)
      regions_[std::countr_zero(taken)].take_tasks(cpu::queue_count(size_));
    return seen;
  }

  void serve(int number) {
    const math::StandardFloatScope float_scope;
    worker_number = number;
    // A small pool bridges the gap between two kernels, and leaves the core to the loader between steps. A large one
    // takes longer to wake, and bridges that gap too.
    const std::chrono::microseconds spin_time(std::clamp(50 * size_, 150, 3000));
    for (uint32_t seen = help(); !stopping_; seen = help()) {
      const auto deadline = std::chrono::steady_clock::now() + spin_time;
      while (calls_ == seen && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      if (calls_ != seen) continue;
      ++sleepers_;
      calls_.wait(seen);
      --sleepers_;
      wake_two();
    }
  }

  /// Each of them wakes two more, so that no thread has to wake all.
  void wake_two() {
    for (int i = 0; i < 2 && sleepers_ > i; ++i) calls_.notify_one();
  }

  std::atomic<int> size_ = default_threads();
  std::atomic<bool> has_workers_ = false;
  std::atomic<bool> stopping_ = false;
  std::mutex workers_mutex_;
  std::vector<std::thread> workers_;

  /// Raised whenever there is something new to do. Idle workers watch nothing else.
  alignas(kApart) std::atomic<uint32_t> calls_ = 0;
  std::atomic<int> sleepers_ = 0;
  /// A bit for each region.
  alignas(kApart) std::atomic<uint64_t> taken_ = 0;
  std::array<Region, 64> regions_;
};

void run_in_parallel(int64_t count, const Task& task, bool branches) {
  if (count > 1 && !in_task && thread_count() > 1) {
    if (cpu::TaskLog* log = cpu::TaskLog::current()) {
      return log->run_region(count, [&](int64_t index) {
        const ScopedValue scope(in_task, !branches);
        task(index);
      });
    }
    if (ThreadPool::instance().try_run(count, task, branches)) return;
  }
  for (int64_t index = 0; index < count; ++index) task(index);
}

}  // namespace

int thread_count() { return ThreadPool::instance().size(); }

void set_thread_count(int count) {
  if (count < 0 || count > cpu::kMaxThreads)
    fail<InputError>("the thread count must be from 1 to {}, not {}", cpu::kMaxThreads, count);
  is_count_chosen = count != 0;
  ThreadPool::instance().resize(count == 0 ? default_threads() : count);
}

namespace cpu {

void forget_threads() {
  const int size = thread_count();
  std::construct_at(&ThreadPool::instance())->resize(size);
}

void suggest_thread_count(int count) {
  if (!is_count_chosen) ThreadPool::instance().resize(std::min(count, cpu::kMaxThreads));
}

void parallel_for(int64_t count, const Task& task) { run_in_parallel(count, task, false); }

void parallel_branches(int64_t count, const Task& branch) { run_in_parallel(count, branch, true); }

void parallel_ranges(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& task) {
  grain = std::max<int64_t>(grain, 1);
  parallel_for(divide_up(count, grain),
               [&](int64_t index) { task(index * grain, std::min(count, (index + 1) * grain)); });
}

}  // namespace cpu
}  // namespace tapeline
