// The thread pool, and the model of it.

#include <tapeline/parallel.h>

#include <atomic>
#include <thread>

#include "framework/cpu/task_log.h"
#include "tests/framework/support.h"

namespace tapeline::cpu {
namespace {

using Pool = EngineTest;

TEST_F(Pool, RunsEachTaskOnceAtAnyDepth) {
  for (const int threads : {2, 19, 70}) {
    set_thread_count(threads);
    constexpr int64_t kBranches = 80, kMost = 2 * kBranches;
    std::vector<int> runs(kBranches * kMost);
    parallel_branches(kBranches, [&](int64_t branch) {
      parallel_for(branch, [&](int64_t task) {
        parallel_for(2, [&](int64_t half) { ++runs[branch * kMost + 2 * task + half]; });
      });
    });
    int wrong = 0;
    for (int64_t i = 0; i < std::ssize(runs); ++i) wrong += runs[i] != (i % kMost < i / kMost * 2 ? 1 : 0);
    EXPECT_EQ(wrong, 0) << threads;
  }
}

// Each task waits for the other, so this ends only if two threads share the branch.
TEST_F(Pool, IdleThreadsHelpABranch) {
  set_thread_count(2);
  for (const int64_t busy : {0, 1}) {
    std::atomic<int> arrived = 0;
    parallel_branches(2, [&](int64_t branch) {
      parallel_for(branch == busy ? 2 : 0, [&](int64_t /*task*/) {
        for (++arrived; arrived < 2;) std::this_thread::yield();
      });
    });
    EXPECT_EQ(arrived, 2);
  }
}

TEST_F(Pool, FinishesTheOtherTasksAndRethrows) {
  set_thread_count(3);
  std::atomic<int> done = 0;
  const auto task = [&](int64_t index) {
    if (index == 2) throw Error("no luck");
    ++done;
  };
  expect_errors({{"no luck", [&] { parallel_branches(4, [&](int64_t) { parallel_for(5, task); }); }}});
  parallel_for(2, task);
  EXPECT_EQ(done, 4 * 4 + 2);
}

TEST_F(Pool, ALogHasTheTasksOfManyThreadsAndRunsThemAlone) {
  set_thread_count(64);
  const Tensor a = rand({1 << 18}), b = rand({1 << 17});
  evaluate();
  TaskLog log;
  const Tensor first = a + 1, second = b + 1;
  evaluate();
  const auto caller = std::this_thread::get_id();
  parallel_for(3, [&](int64_t /*index*/) { EXPECT_EQ(std::this_thread::get_id(), caller); });
  const std::vector<LaunchTimes> launches = log.finish();
  ASSERT_EQ(launches.size(), 2);
  const TaskTimes& wave = launches[1].times;
  expect_all({{"outside kernels", launches[0].times.seconds > 0 && launches[0].times.regions.at(0).size() == 3},
              {"a branch for each kernel", launches[1].kernels.size() == 2 && wave.regions.at(0).size() == 2},
              {"tasks within", wave.regions.at(0)[0].regions.at(0).size() > 2}});
}

TEST(CoreModel, SchedulesTasksInTheirOrder) {
  const auto expect_time = [](const TaskTimes& times, int cores, double seconds, int barriers) {
    EXPECT_NEAR(times.seconds_on(cores), seconds + barriers * kBarrierSeconds, 1e-9);
  };
  const TaskTimes long_last{1, {{{1}, {1}, {4}}, {{2}, {2}}}}, long_first{1, {{{4}, {1}, {1}}}};
  expect_time(long_last, 2, 1 + 5 + 2, 2);
  expect_time(long_last, 64, 1 + 4 + 2, 2);
  expect_time(long_first, 2, 1 + 4, 1);
  expect_time({0, {std::vector<TaskTimes>(65, {1})}}, 32, 3, 1);
  // The second core joins the first branch at 2, and takes two of its five tasks.
  expect_time({0, {{{1, {std::vector<TaskTimes>(5, {1})}}, {2}}}}, 2, 4, 2);
  EXPECT_EQ(long_last.total_seconds(), 11);
}

TEST(CoreModel, KeepsEachTasksLeastTime) {
  std::vector<LaunchTimes> log;
  keep_least(log, {{{}, {1, {{{5}, {2}}}}}});
  keep_least(log, {{{}, {2, {{{3}, {4}}}}}});
  keep_least(log, {{{}, {7}}});
  EXPECT_EQ(log.at(0).times.total_seconds(), 1 + 3 + 2);
}

}  // namespace
}  // namespace tapeline::cpu
