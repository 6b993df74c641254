// Schedulers, containers and shared file systems.
#include <sys/stat.h>
#include <tapeline/machine.h>
#include <tapeline/run_folder.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "tests/train/project.h"
#include "train/distributed/process_group.h"
#include "train/loop/stop_signals.h"

namespace tapeline {
namespace {

using testing::HasSubstr;

using Cgroups = ScratchTest;
using Cluster = Project;

const Strings kResume = {"train", "config.yaml", "--out", "run", "--resume"};
// A sanitizer's library wants to be loaded first.
const Strings kWithoutLocks = {"env", "LD_PRELOAD=" NO_LOCKS, "ASAN_OPTIONS=verify_asan_link_order=0"};

TEST_F(Cgroups, Version2TakesTheTightestOfAllAncestors) {
  EXPECT_TRUE(std::isinf(cgroup_limits(root).cores) && std::isinf(cgroup_limits(root).bytes));
  put("proc/self/cgroup", "0::/slurm/job:7/task\n");
  put("sys/fs/cgroup/slurm/cpu.max", "250000 100000\n");
  put("sys/fs/cgroup/slurm/memory.max", "9000\n");
  put("sys/fs/cgroup/slurm/job:7/memory.max", "5000\n");
  put("sys/fs/cgroup/slurm/job:7/task/cpu.max", "max 100000\n");
  put("sys/fs/cgroup/slurm/job:7/task/memory.max", "max\n");
  put("sys/fs/cgroup/slurm/other/memory.max", "1\n");
  EXPECT_EQ(cgroup_limits(root).cores, 2.5);
  EXPECT_EQ(cgroup_limits(root).bytes, 5000);
}

TEST_F(Cgroups, Version1IsFoundOnAHostAndInAContainer) {
  put("proc/self/cgroup", "5:cpuset:/other\n4:memory:/job/step\n3:cpu,cpuacct:/docker/abc\n0::/\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
  put("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "7000\n");
  put("sys/fs/cgroup/memory/job/step/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(cgroup_limits(root).cores, 3);
  EXPECT_EQ(cgroup_limits(root).bytes, 7000);
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_TRUE(std::isinf(cgroup_limits(root).cores));
}

TEST_F(Cluster, OmpNumThreadsIsTheDefault) {
  const auto threads = [&](const std::string& value, const Strings& flags = {}) {
    return nlohmann::json::parse(command(Strings{"info", "--json"} + flags, {"env", "OMP_NUM_THREADS=" + value}).out)
        .at("threads");
  };
  EXPECT_EQ(threads("1"), 1);
  EXPECT_EQ(threads("37,2"), 37);
  EXPECT_EQ(threads("37", {"--threads", "3"}), 3);
  EXPECT_EQ(threads("many"), threads(""));
}

TEST(Launch, IsReadFromEachLaunchersVariables) {
  using Variables = std::map<std::string, int>;
  const auto launch = [](Variables variables) {
    variables.insert({{"SLURM_STEP_NUM_TASKS", 8}, {"SLURM_LOCALID", 2}});
    for (const auto& [name, value] : variables) ::setenv(name.c_str(), std::to_string(value).c_str(), 1);
    const Launch found = Launch::from_environment();
    for (const auto& variable : variables) ::unsetenv(variable.first.c_str());
    return std::array{found.rank, found.size, found.local_rank, found.unconnected_tasks};
  };
  EXPECT_EQ(launch({{"PMIX_RANK", 6}}), (std::array{6, 8, 2, 1}));
  EXPECT_EQ(launch({{"PMI_RANK", 6}, {"PMI_SIZE", 8}}), (std::array{6, 8, 2, 1}));
  EXPECT_EQ(launch({}), (std::array{0, 1, 2, 8}));
  EXPECT_EQ(launch({{"OMPI_COMM_WORLD_RANK", 3},
                    {"PMIX_RANK", 3},
                    {"OMPI_COMM_WORLD_SIZE", 4},
                    {"OMPI_COMM_WORLD_LOCAL_RANK", 1}}),
            (std::array{3, 4, 1, 1}));
}

class Memory : public Project {
 protected:
  void SetUp() override {
    if (command({"--version"}, limited(kLimit)).status != 0) GTEST_SKIP() << "a sanitizer needs more address space";
  }
  static Strings limited(int64_t bytes) { return {"prlimit", "--data=" + std::to_string(bytes)}; }
  nlohmann::json planned(const Strings& settings, int64_t limit = kLimit) const {
    const Exit exit = command(Strings{"check", ".", "--json", "--threads", "1"} + settings, limited(limit));
    EXPECT_EQ(exit.status, 0) << exit.err;
    return nlohmann::json::parse(exit.out).at("memory");
  }

  static constexpr int64_t kLimit = 300 << 20;
};

TEST_F(Memory, WhatCannotFitIsRefusedWithSettingsThatDo) {
  const auto refusal = [&](const Strings& settings) {
    const Exit exit = command(Strings{"train", ".", "--out", "run", "--threads", "1"} + settings, limited(kLimit));
    EXPECT_EQ(exit.status, 2);
    EXPECT_FALSE(fs::exists(root / "run"));
    return exit.err;
  };
  const auto after = [](const std::string& text, const std::string& start, char end) {
    const size_t first = text.rfind(start);
    return text.substr(first, text.find(end, first) - first);
  };
  const Strings many = {"train.batch_size=4096", "data.patch=[128, 128]"};
  const std::string fitting = after(refusal(many), "train.micro_batch_size=", '\n');
  EXPECT_LT(planned(many + Strings{fitting}).at("peak_bytes"), kLimit);
  const int doubled = 2 * std::stoi(fitting.substr(fitting.find('=') + 1));
  const Strings larger = {"check", ".", "--threads", "1", "train.micro_batch_size=" + std::to_string(doubled)};
  EXPECT_THAT(command(larger + many, limited(kLimit)).err, HasSubstr("ulimit -d"));

  const std::string large = refusal({"data.patch=[16384, 16384]"});
  EXPECT_LT(planned({after(large, "train.micro_batch_size=", ' '), after(large, "data.patch=", '\'')}).at("peak_bytes"),
            kLimit);
  EXPECT_THAT(refusal({"model.channels=[60000, 60000]"}), HasSubstr("a smaller model"));
}

TEST_F(Memory, TheCacheShrinksToWhatTheLimitLeaves) {
  const auto [image, mask] = make_ball({500, 500}, 0);
  write_image(root / "images/0.png", image);
  write_image(root / "masks/0.png", mask);
  for (int copy = 1; copy < 80; ++copy) {
    for (const char* folder : {"images", "masks"})
      replace_file(root / folder / (std::to_string(copy) + ".png"), read_file(root / folder / "0.png"));
  }
  const Strings settings = {"data.val=0", "train.steps=100"};
  const nlohmann::json free = planned(settings);
  const nlohmann::json tight = planned(settings, free.at("peak_bytes"));
  EXPECT_LT(tight.at("cache_bytes"), free.at("cache_bytes"));
  EXPECT_GT(tight.at("cache_bytes"), 0);
  EXPECT_LT(tight.at("peak_bytes"), tight.at("limit_bytes"));
}

TEST_F(Cluster, AWarningSignalSavesAndALaterTermStillWaitsForIt) {
  recorder.on_step = [](int64_t step) {
    if (step != 2) return;
    std::raise(SIGUSR1);
    std::this_thread::sleep_for(std::chrono::milliseconds(1050));
    std::raise(SIGTERM);
  };
  EXPECT_EQ(run("run").signal, SIGUSR1);
  EXPECT_EQ(RunFolder(root / "run").read_checkpoint().record.step, 2);
}

TEST(StopSignals, AreNotedUntilTheLastOfSeveralTrainersEnds) {
  std::optional<StopSignals> first(std::in_place), second(std::in_place);
  first.reset();
  std::raise(SIGUSR2);
  EXPECT_EQ(second.value().received(), SIGUSR2);
  second.reset();
  EXPECT_EQ(std::signal(SIGUSR2, SIG_DFL), SIG_DFL);
}

TEST_F(Cluster, AnIgnoredHangUpStaysIgnored) {
  recorder.on_step = [](int64_t) { std::raise(SIGHUP); };
  const auto outer = std::signal(SIGHUP, SIG_DFL);
  EXPECT_EQ(run("run").signal, SIGHUP);
  std::signal(SIGHUP, SIG_IGN);
  EXPECT_EQ(resume("run").status, RunStatus::Finished);
  std::signal(SIGHUP, outer);
}

TEST_F(Cluster, AContainersFirstProcessEndsOnASignal) {
  const Strings container = {"unshare", "--map-root-user", "--pid", "--fork", "--kill-child"};
  if (command({"--version"}, container).status != 0) GTEST_SKIP() << "no namespaces here";
  // Opening the pipe waits until the command reads its config from it. If the signal is lost, it reads an empty one.
  ASSERT_EQ(::mkfifo((root / "pipe").c_str(), 0600), 0);
  const Exit exit = command({"check", "pipe"}, container, [&](int process) {
    const std::ofstream pipe(root / "pipe");
    const std::string id = std::to_string(process);
    ::kill(std::stoi(read_file("/proc/" + id + "/task/" + id + "/children")), SIGINT);
  });
  EXPECT_EQ(exit.status, 128 + SIGINT);
}

TEST_F(Cluster, WithoutLocksASecondTrainerIsStillRefused) {
  Exit second;
  recorder.on_step = [&](int64_t step) {
    if (step == 1) second = command(kResume, kWithoutLocks);
  };
  run("run", {}, {.stop_after = 2});
  EXPECT_EQ(second.status, 2);
  EXPECT_THAT(second.err, HasSubstr("process " + std::to_string(::getpid())));
  EXPECT_EQ(command(kResume + Strings{"--stop-after", "3"}, kWithoutLocks).status, 0);

  const std::string holder = second.err.substr(second.err.find(" on "));
  put("run/.lock", "tapeline process 2000000000 on another-host\n1\n");
  EXPECT_THAT(command(kResume, kWithoutLocks).err, HasSubstr("another-host). If that one has ended, remove run/.lock"));
  put("run/.lock", "tapeline process 2000000000" + holder.substr(0, holder.find(')')) + "\n1\n");
  EXPECT_EQ(command(kResume, kWithoutLocks).status, 0);
}

TEST_F(Cluster, ATrainerWhoseLockWasTakenWritesNoMore) {
  const fs::path whole = run("whole").folder;
  recorder.on_step = [&](int64_t step) {
    if (step != 2) return;
    EXPECT_THAT(command(kResume).err, HasSubstr("remove run/.lock"));
    fs::remove(root / "run/.lock");
    EXPECT_EQ(command(kResume).status, 0);
  };
  EXPECT_THAT([&] { run("run"); }, testing::ThrowsMessage<SystemError>(HasSubstr("another process has begun")));
  for (const char* name : {"metrics.jsonl", "checkpoint.safetensors"})
    EXPECT_TRUE(read_file(root / "run" / name) == read_file(whole / name)) << name;
}

}  // namespace
}  // namespace tapeline
