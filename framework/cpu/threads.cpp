#include "framework/cpu/threads.h"

#include <tapeline/execution.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "framework/base/check.h"
#include "framework/base/float_scope.h"
#include "framework/base/layout.h"
#include "framework/base/limits.h"

namespace tapeline {
namespace {

constexpr int kMaxThreads = 1024;
/// Long enough to bridge the gap between two kernels, and short enough to leave the core to the loader between steps.
constexpr std::chrono::microseconds kSpinTime{150};

int default_threads() { return std::min(default_thread_count(), kMaxThreads); }

/// Whether the program has set the number.
std::atomic<bool> is_count_chosen = false;

/// The caller waits for tasks, never for threads: a worker that is not scheduled in time takes none, and delays nobody.
class ThreadPool {
 public:
  static ThreadPool& instance() {
    static auto* pool = new ThreadPool;
    return *pool;
  }

  int size() const { return size_; }

  void resize(int size) {
    while (busy_.exchange(true)) std::this_thread::yield();
    if (size != size_) {
      stopping_ = true;
      wake_workers();
      for (std::thread& worker : workers_) worker.join();
      workers_.clear();
      stopping_ = false;
      size_ = size;
    }
    busy_ = false;
  }

  /// False if the pool is taken.
  bool try_run(int64_t count, const std::function<void(int64_t)>& task) {
    if (busy_.exchange(true)) return false;
    while (workers_.size() + 1 < size_) workers_.emplace_back([this] { serve(); });
    task_ = &task;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) wake_workers();
    take_tasks();
    while (unfinished_ > 0) std::this_thread::yield();
    const std::exception_ptr failure = std::exchange(failure_, nullptr);
    busy_ = false;
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  void take_tasks() {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      // The job cannot end while a claimed task is unfinished, so `task_` and `count_` are safe to read.
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      try {
        (*task_)(count_ - left);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        if (!failure_) failure_ = std::current_exception();
      }
      --unfinished_;
    }
  }

  void serve() {
    const StandardFloatScope float_scope;
    const auto is_called = [this] { return unclaimed_ > 0 || stopping_; };
    while (!stopping_) {
      take_tasks();
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!is_called() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      if (is_called()) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      call_.wait(lock, is_called);
      --sleepers_;
    }
  }

  void wake_workers() {
    const std::scoped_lock lock(mutex_);
    call_.notify_all();
  }

  std::atomic<int> size_ = default_threads();
  std::vector<std::thread> workers_;
  std::atomic<bool> busy_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable call_;

  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  std::exception_ptr failure_;
  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
};

}  // namespace

int thread_count() { return ThreadPool::instance().size(); }

void set_thread_count(int count) {
  if (count < 0 || count > kMaxThreads)
    fail<InputError>("the thread count must be from 1 to {}, not {}", kMaxThreads, count);
  is_count_chosen = count != 0;
  ThreadPool::instance().resize(count == 0 ? default_threads() : count);
}

namespace cpu {

void suggest_thread_count(int count) {
  if (!is_count_chosen) ThreadPool::instance().resize(std::min(count, kMaxThreads));
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  if (count > 1 && thread_count() > 1 && ThreadPool::instance().try_run(count, task)) return;
  for (int64_t index = 0; index < count; ++index) task(index);
}

void parallel_ranges(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& task) {
  grain = std::max<int64_t>(grain, 1);
  parallel_for(divide_up(count, grain),
               [&](int64_t index) { task(index * grain, std::min(count, (index + 1) * grain)); });
}

}  // namespace cpu
}  // namespace tapeline
