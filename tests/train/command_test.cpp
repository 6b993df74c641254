#include <tapeline/run_folder.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "tests/train/project.h"

namespace tapeline {
namespace {

using testing::HasSubstr;
using testing::Not;

const Strings kTrain = {"train", "config.yaml"};
const Strings kEndless = {"train.steps=1000000", "train.checkpoint_every=1000000"};

class Commands : public Project {
 protected:
  nlohmann::json json_of(const Strings& arguments, int status = 0) const {
    const Exit exit = command(arguments + Strings{"--json"});
    EXPECT_EQ(exit.status, status) << exit.err;
    return nlohmann::json::parse(exit.out);
  }

  void expect_failure(const Strings& arguments, int status, const std::string& message) const {
    const Exit exit = command(arguments);
    EXPECT_EQ(exit.status, status);
    EXPECT_THAT(exit.err, HasSubstr(message));
    EXPECT_EQ(exit.out, "");
  }

  /// Gives up after a minute, so that a failure does not hang the suite.
  void wait_for_steps(const std::string& run, size_t count) const {
    for (int waited = 0; waited < 6000 && logged_steps(root / run).size() < count; ++waited) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
};

TEST_F(Commands, EachHasHelp) {
  const std::string overview = command({"--help"}).out;
  for (const char* name : {"train", "predict", "eval", "check", "sample", "explain", "verify", "diff", "info"}) {
    EXPECT_THAT(overview, HasSubstr(name));
    const Exit help = command({name, "--help"});
    EXPECT_EQ(help.status, 0);
    EXPECT_THAT(help.out, HasSubstr(std::string("tapeline ") + name));
  }
}

TEST_F(Commands, ExitStatusesTellTheKindOfFailure) {
  expect_failure({}, 2, "Usage");
  expect_failure({"trian"}, 2, "trian");
  expect_failure(kTrain + Strings{"--threads", "0"}, 2, "--threads");
  expect_failure(kTrain + Strings{"train.stepz=3"}, 2, "train.steps");
  expect_failure(kTrain + Strings{"--resume"}, 2, "--out");
  expect_failure({"predict", "nothing", "images", "--out", "out"}, 2, "nothing");
  EXPECT_FALSE(fs::exists(root / "runs"));
  expect_failure(kTrain + Strings{"model.norm=none", "optimizer={type: sgd, lr: 1e12}", "train.steps=99"}, 3,
                 "diverged");
}

TEST_F(Commands, TrainPredictEvalVerifyAndDiff) {
  const Exit trained = command(kTrain + Strings{"--json"});
  EXPECT_THAT(trained.err, HasSubstr("step 6/6"));
  EXPECT_THAT(trained.err, Not(HasSubstr("\r")));
  const std::string folder = nlohmann::json::parse(trained.out).at("folder");
  EXPECT_TRUE(folder.starts_with("runs/"));

  const Strings predict = {"predict",         folder,   "images", "--out",       "out",
                           "--probabilities", "--tile", "16x20",  "--precision", "BF16"};
  EXPECT_EQ(json_of(predict).at("results").size(), 8);
  EXPECT_EQ(read_image(root / "out/probabilities/0.tif").channels, 2);
  EXPECT_EQ(json_of({"eval", folder, "--images", "images", "--targets", "masks"}).at("images").size(), 8);
  EXPECT_EQ(json_of({"verify", folder, "--threads", "3"}).at("equal_steps"), 6);

  run("other", {"optimizer.lr=0.021"});
  EXPECT_EQ(json_of({"diff", folder, "other"}, 1).at("config").at(0).at("key"), "optimizer.lr");
  EXPECT_THAT(command({"diff", folder, folder}).out, HasSubstr("Identical"));
}

TEST_F(Commands, CheckExplainAndInfo) {
  const nlohmann::json checked = json_of({"check", "config.yaml"});
  EXPECT_EQ(checked.at("train_images"), 6);
  EXPECT_EQ(checked.at("classes").at(1).at("value"), 255);
  EXPECT_EQ(checked.at("parameters"), 1694);
  EXPECT_GT(checked.at("memory").at("arena_bytes"), 0);
  EXPECT_EQ(json_of({"check", "config.yaml", "model.dims=3", "data.patch=auto"}, 2).at("ok"), false);

  const Strings explain = {"explain", "config.yaml", "precision.dtype=bfloat16"};
  EXPECT_THAT(command(explain).out, HasSubstr("conv[lower]"));
  const nlohmann::json fused = json_of(explain + Strings{"--profile"}).at("kernels");
  EXPECT_GT(fused.at(0).at("seconds"), 0);
  EXPECT_LT(fused.size(), json_of(explain + Strings{"fusion.enabled=false"}).at("kernels").size());
  const nlohmann::json planned = json_of(explain), &cost = planned.at("cost");
  EXPECT_EQ(cost.at("kernel_launches"), planned.at("kernels").size());
  EXPECT_EQ(cost.at("host_waits"), 0);
  EXPECT_GT(cost.at("bytes_moved"), cost.at("least_bytes"));
  EXPECT_THAT(json_of({"info"}).at("ops").dump(), HasSubstr("upsample"));
}

TEST_F(Commands, ExplainModelsManyCores) {
  const nlohmann::json json = json_of({"explain", ".", "--profile", "--cores", "16"}), &model = json.at("model");
  double total = model.at("parts").at("recording").get<double>() + model.at("parts").at("loader").get<double>();
  for (const nlohmann::json& launch : model.at("launches")) total += launch.at("seconds").get<double>();
  EXPECT_GT(model.at("parts").at("recording"), 0);
  EXPECT_NEAR(json.at("modelled_speedup").get<double>(), model.at("one_thread_seconds").get<double>() / total, 1e-6);
  EXPECT_THAT(command({"explain", ".", "--profile", "--cores", "2"}).out, HasSubstr("for 2 ideal cores"));
  expect_failure({"explain", ".", "--cores", "2"}, 2, "--cores needs --profile");
  expect_failure({"explain", ".", "--profile", "--cores", "2", "device=xla"}, 2, "the device is xla");
  expect_failure({"explain", ".", "--profile", "--cores", "5000"}, 2, "--cores must be at most");
}

TEST_F(Commands, CheckCountsValidationAndTriesTheStartingWeights) {
  const nlohmann::json with = json_of({"check", "."}).at("memory"),
                       without = json_of({"check", ".", "data.val=0"}).at("memory");
  EXPECT_EQ(without.at("validation_bytes"), 0);
  EXPECT_GT(with.at("peak_bytes"), without.at("peak_bytes"));
  const double used = json_of({"explain", ".", "--profile"}).at("arena_bytes");
  EXPECT_NEAR(with.at("arena_bytes").get<double>(), used, used / 20);
  expect_failure({"check", ".", "model.init_from=config.yaml"}, 2, "model.init_from");
}

TEST_F(Commands, CheckGivesTheSpacing) {
  EXPECT_TRUE(json_of({"check", "."}).at("spacing").is_null());
  const std::string header = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 4 4 4\nspacings: 2 2 2\nencoding: raw\n\n";
  for (const char* file : {"volumes/a.nrrd", "labels/a.nrrd"})
    put(file, header + std::string(40, 0) + std::string(24, 1));
  const Strings check = {"check",
                         ".",
                         "data.train={images: volumes, targets: labels}",
                         "data.val=0",
                         "model.dims=3",
                         "data.patch=auto",
                         "data.spacing=0.5"};
  const nlohmann::json spacing = json_of(check).at("spacing");
  EXPECT_EQ(spacing.at("median"), nlohmann::json({2, 2, 2}));
  EXPECT_EQ(spacing.at("target"), nlohmann::json({0.5, 0.5, 0.5}));
  EXPECT_THAT(command(check).out, HasSubstr("resampled to 0.5"));
}

TEST_F(Commands, CheckListsEachProblemOnce) {
  for (const char* file : {"images/0.png", "masks/0.png", "masks/1.png"}) replace_file(root / file, "");
  expect_failure({"check", "config.yaml"}, 2, "has 3 problems");
  const Strings problems = json_of({"check", "config.yaml"}, 2).at("problems");
  EXPECT_THAT(problems, testing::AllOf(testing::SizeIs(3), testing::Each(testing::StartsWith("/"))));
}

TEST_F(Commands, AWrongOptionOfADefaultTypeNamesItsLine) {
  expect_failure({"check", "config.yaml", "model.activation.slope=1"}, 2, "model: relu has no option");
  EXPECT_THAT(command({"check", "config.yaml", "model.activation.slope=1"}).err, Not(HasSubstr("config: ")));
}

TEST_F(Commands, AFolderStandsForItsConfig) {
  EXPECT_EQ(json_of({"train", ".", "--out", "run", "--stop-after", "2"}).at("step"), 2);
  EXPECT_EQ(json_of({"train", "run", "--resume"}).at("fingerprint"), run("whole").fingerprint);
}

TEST_F(Commands, PredictSpellsDevicesAndPrecisionsAsAConfigDoes) {
  run("run");
  const Strings predict = {"predict", "run", "images", "--out", "out"};
  EXPECT_EQ(command(predict + Strings{"--device", "CPU", "--precision", "half"}).status, 0);
  expect_failure(predict + Strings{"--device", "gpu"}, 2, "for the device 'gpu', only for cpu");
  expect_failure(predict + Strings{"--precision", "int8"}, 2, "--precision must be one of float32");
}

TEST_F(Commands, PredictNamesTheResultThatItCannotWrite) {
  run("run");
  const Strings predict = {"predict", "run", "images", "--probabilities", "--out"};
  const Exit full = command(predict + Strings{"out"}, {"sh", "-c", R"(ulimit -f 1 && exec "$0" "$@")"});
  EXPECT_EQ(full.status, 1);
  EXPECT_THAT(full.err, HasSubstr("cannot write out/probabilities/0.tif"));
  EXPECT_THAT(command(predict + Strings{"config.yaml"}).err, testing::StartsWith("error: cannot make the folder"));
}

TEST_F(Commands, MasksMayBeLearntWithAnImageLoss) {
  EXPECT_EQ(json_of(kTrain + Strings{"loss=mse"}).at("status"), "finished");
  expect_failure(kTrain + Strings{"loss=dice", "data.task=regression"}, 2, "is for data.task: segmentation");
}

TEST_F(Commands, SampleDataPassesTheCheck) {
  EXPECT_EQ(command({"sample", "data"}).status, 0);
  EXPECT_THAT(command({"check", "data/config.yaml"}).out, HasSubstr("No problems"));
}

TEST_F(Commands, ASignalGivesItsStatusAfterACheckpoint) {
  const Exit exit = command(kTrain + kEndless + Strings{"--out", "run"}, {}, [&](int process) {
    wait_for_steps("run", 2);
    ::kill(process, SIGTERM);
  });
  EXPECT_EQ(exit.status, 128 + SIGTERM);
  EXPECT_EQ(RunFolder(root / "run").read_checkpoint().record.step, logged_steps(root / "run").size());
}

TEST_F(Commands, KilledRunsResumeExactly) {
  const Strings settings = kEverything + Strings{"train.steps=1000000", "train.checkpoint_every=1"};
  for (const size_t steps : {2, 5, 9}) {
    const Exit exit = command(kTrain + settings + Strings{"--out", "run", "--resume"}, {}, [&](int process) {
      wait_for_steps("run", steps);
      ::kill(process, SIGKILL);
    });
    EXPECT_EQ(exit.status, -SIGKILL) << exit.err;
  }
  const int64_t last = std::ssize(logged_steps(root / "run")) + 2;
  EXPECT_EQ(command({"train", "run/config.yaml", "--resume", "--stop-after", std::to_string(last)}).status, 0);
  EXPECT_EQ(fingerprints(root / "run"), fingerprints(run("whole", settings, {.stop_after = last}).folder));
}

TEST_F(Commands, PluginsTrainAndAreNeverLoadedByAModel) {
  fs::copy_file(PLUGIN_GOOD, root / "good.so");
  const Strings settings = {"plugins=[good.so]", "model.activation={type: test_softsign, width: 2}",
                            "loss={test_focal: {power: 1}}"};
  ASSERT_EQ(json_of(kTrain + settings + Strings{"--out", "run"}).at("step"), 6);
  EXPECT_EQ(RunFolder(root / "run").read_record().provenance.plugin_digests.size(), 1);
  EXPECT_EQ(command({"verify", "run", "fusion.enabled=false"}).status, 0);

  const Strings predict = {"predict", "run", "images", "--out", "out"};
  expect_failure(predict, 2, "the op 'test_softsign', which is not built in: give its library with --plugin");
  EXPECT_EQ(command(predict + Strings{"--plugin", "good.so", "--plugin", PLUGIN_GOOD}).status, 0);

  replace_file(root / "good.so", read_file(PLUGIN_GOOD) + "rebuilt");
  EXPECT_EQ(command({"verify", "run"}).status, 0);
  expect_failure({"info", "--plugin", "good.so", "--plugin", PLUGIN_GOOD}, 2, "taken");
}

TEST_F(Commands, BrokenPluginsAreNamed) {
  expect_failure({"info", "--plugin", "missing.so"}, 2, "missing.so does not exist");
  expect_failure({"info", "--plugin", "config.yaml"}, 2, "cannot be loaded");
  expect_failure({"info", "--plugin", PLUGIN_NO_ENTRY_POINT}, 2, "TAPELINE_PLUGIN");
  expect_failure({"info", "--plugin", PLUGIN_OTHER_ABI}, 2, "ABI version");
}

class Processes : public Commands {
 protected:
  void SetUp() override {
    if (!fs::exists(TAPELINE_MPIRUN)) GTEST_SKIP() << "built without MPI";
  }

  /// Each rank leaves its process id in a file, pid.RANK.
  Exit launch(int processes, const Strings& arguments, const std::function<void(int)>& meanwhile = {}) const {
    const Strings on_this_host = {"--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"};
    const Strings sharing_cores = {"--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"};
    const Strings ranks = {"-np", std::to_string(processes), "sh", "-c",
                           R"(echo $$ > pid.$OMPI_COMM_WORLD_RANK && exec "$0" "$@")"};
    return command(kTrain + arguments + Strings{"--out", "run", "--resume"},
                   Strings{"env", "-u", "OMP_NUM_THREADS", TAPELINE_MPIRUN, "--allow-run-as-root"} + on_this_host +
                       sharing_cores + ranks,
                   meanwhile);
  }
};

TEST_F(Processes, ShareAStudy) {
  train_folds(config({"train.micro_batch_size=2"}), 2, {root / "alone"});
  ASSERT_EQ(launch(2, {"train.micro_batch_size=2", "--folds", "2"}).status, 0);
  EXPECT_EQ(read_file(root / "run/scores.json"), read_file(root / "alone/scores.json"));
}

TEST_F(Processes, AnyNumberGivesTheSameBits) {
  const fs::path alone = run("alone", kEverything).folder;
  ASSERT_EQ(launch(2, kEverything + Strings{"--stop-after", "2"}).status, 0);
  ASSERT_EQ(launch(3, kEverything + Strings{"--stop-after", "4"}).status, 0);
  const Exit surplus = launch(5, kEverything);
  EXPECT_EQ(surplus.status, 0);
  EXPECT_THAT(surplus.err, HasSubstr("micro_batch_size"));
  EXPECT_EQ(read_file(root / "run/metrics.jsonl"), read_file(alone / "metrics.jsonl"));
}

TEST_F(Processes, DivideTheCoresThatTheyMayUseUnlessToldOtherwise) {
  const auto threads = [&](const Strings& arguments) {
    EXPECT_EQ(launch(2, Strings{"train.micro_batch_size=2"} + arguments).status, 0);
    return nlohmann::json::parse(read_file(root / "run/run.json")).at("machine").at("threads").get<int>();
  };
  const int cores =
      nlohmann::json::parse(command({"info", "--json"}, {"env", "-u", "OMP_NUM_THREADS"}).out).at("threads");
  EXPECT_EQ(threads({"--stop-after", "1"}), std::max(1, cores / 2));
  EXPECT_EQ(threads({"--threads", "3"}), 3);
}

TEST_F(Processes, StopEarlyTogether) {
  EXPECT_EQ(launch(2, {"train.micro_batch_size=2", "optimizer.lr=0", "model.norm=none", "train.validate_every=1",
                       "train.patience=2"})
                .status,
            0);
  EXPECT_EQ(logged_steps(root / "run").size(), 3);
}

TEST_F(Processes, ASignalStopsAllAtTheSameStep) {
  const Exit exit = launch(2, kEndless + Strings{"train.micro_batch_size=2"}, [&](int) {
    wait_for_steps("run", 2);
    ::kill(std::stoi(read_file(root / "pid.1")), SIGTERM);
  });
  EXPECT_EQ(exit.status, 128 + SIGTERM);
  EXPECT_EQ(RunFolder(root / "run").read_record().status, RunStatus::Stopped);
  EXPECT_EQ(RunFolder(root / "run").read_checkpoint().record.step, logged_steps(root / "run").size());
}

TEST_F(Processes, AFailingRankEndsTheJob) {
  run("run", {"train.micro_batch_size=2"}, {.stop_after = 1});
  const Exit exit = launch(2, {"train.micro_batch_size=2", "seed=5"});
  EXPECT_EQ(exit.status, 2);
  EXPECT_THAT(exit.err, HasSubstr("cannot resume"));
}

}  // namespace
}  // namespace tapeline
