#include <tapeline/run_folder.h>

#include <csignal>
#include <thread>

#include "tests/train/project.h"
#include "train/loop/stop_signals.h"

namespace tapeline {
namespace {

using testing::HasSubstr;

using Resume = Project;
using Compare = Project;

struct Crash {};

void expect_same_files(const fs::path& first, const fs::path& second) {
  for (const char* name :
       {"metrics.jsonl", "model.safetensors", "best.safetensors", "checkpoint.safetensors", "run.json"}) {
    EXPECT_TRUE(read_file(first / name) == read_file(second / name)) << name;
  }
}

void edit_file(const fs::path& file, const std::string& before, const std::string& after) {
  std::string text = read_file(file);
  replace_file(file, text.replace(text.find(before), before.size(), after));
}

TEST_F(Resume, AfterEveryStepGivesTheSameFiles) {
  const Strings settings = kEverything + Strings{"train.validate_every=4"};
  for (int64_t step = 1; step < 6; ++step) {
    const TrainResult result = run("parts", settings, {.resume = true, .stop_after = step});
    EXPECT_EQ(result.status, RunStatus::Stopped);
    EXPECT_EQ(result.step, step);
    EXPECT_EQ(result.last.has_value(), step >= 4);
  }
  expect_same_files(resume("parts", settings).folder, run("whole", settings).folder);
}

TEST_F(Resume, AfterCrashesCutsTheLogBack) {
  const Strings settings = kEverything + Strings{"train.checkpoint_every=3"};
  const fs::path whole = run("whole", settings).folder;
  for (const int64_t last : {2, 5}) {
    recorder.on_step = [last](int64_t step) {
      if (step == last) throw Crash();
    };
    EXPECT_THROW(resume("parts", settings), Crash);
    replace_file(root / "parts/metrics.jsonl", read_file(root / "parts/metrics.jsonl") + R"({"step":9,"lo)");
  }
  recorder.on_step = [](int64_t step) { EXPECT_GT(step, 3); };
  expect_same_files(resume("parts", settings).folder, whole);
}

TEST_F(Resume, RestoresWhatFollowsTheCheckpoint) {
  const fs::path whole = run("whole").folder, parts = run("parts").folder;
  for (const char* name : {"model.safetensors", "best.safetensors", "run.json", "config.yaml"})
    fs::remove(parts / name);
  EXPECT_EQ(resume("parts").status, RunStatus::Finished);
  expect_same_files(parts, whole);
}

TEST_F(Resume, GoesByTheCheckpointIfTheRecordIsDamaged) {
  replace_file(run("run", {}, {.stop_after = 2}).folder / "run.json", "{");
  expect_same_files(resume("run").folder, run("whole").folder);
  EXPECT_THAT(recorder.warnings, HasSubstr("going by the checkpoint"));
}

TEST_F(Resume, CheckpointsComeAtTheirIntervalAndAfterEachValidation) {
  std::vector<int64_t> saved;
  const RunFolder folder(root / "run");
  recorder.on_step = [&](int64_t) {
    saved.push_back(fs::exists(folder.checkpoint) ? folder.read_checkpoint().record.step : 0);
  };
  run("run", {"train.checkpoint_every=2", "train.validate_every=3"});
  EXPECT_THAT(saved, testing::ElementsAre(0, 0, 2, 3, 4, 4));
}

TEST(StopSignalsDeathTest, ASecondInterruptEndsTheProcessAtOnce) {
  const auto interrupt_twice = [](int milliseconds_apart) {
    const StopSignals signals;
    std::raise(SIGINT);
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds_apart));
    std::raise(SIGINT);
  };
  interrupt_twice(0);
  EXPECT_EXIT(interrupt_twice(1050), testing::KilledBySignal(SIGINT), "");
}

TEST_F(Resume, LeavesAFinishedRunAlone) {
  const TrainResult first = run("run");
  const auto written = fs::last_write_time(first.folder / "run.json");
  EXPECT_EQ(resume("run").fingerprint, first.fingerprint);
  fs::remove(first.folder / "checkpoint.safetensors");
  EXPECT_EQ(resume("run").status, RunStatus::Finished);
  EXPECT_THAT([&] { resume("run", {"train.steps=9"}); }, Refuses("checkpoint is gone"));
  EXPECT_EQ(fs::last_write_time(first.folder / "run.json"), written);
}

TEST_F(Resume, RefusesAChangedRunAndListsTheDifferences) {
  run("run", {}, {.stop_after = 2});
  const std::string before = read_file(root / "run/config.yaml");
  EXPECT_THAT([&] { run("run"); }, Refuses("--resume"));
  const Strings changed = {"optimizer.lr=0.5", "seed=3", "train.steps=5"};
  EXPECT_THAT([&] { resume("run", changed); }, Refuses("optimizer.lr: 0.02 -> 0.5", "seed", "train.steps"));
  write_image(root / "images/2.png", make_ball({24, 28}, 99).first);
  EXPECT_THAT([&] { resume("run"); }, Refuses("digest of the data"));
  EXPECT_EQ(read_file(root / "run/config.yaml"), before);
}

TEST_F(Resume, AllowsMovedFoldersAndOtherIntervals) {
  const std::string expected = run("whole").fingerprint;
  run("run", {}, {.stop_after = 2});
  fs::rename(root / "images", root / "moved");
  EXPECT_EQ(resume("run", {"data.train.images=" + (root / "moved").string(), "train.validate_every=2",
                           "train.checkpoint_every=1", "train.patience=9", "data.cache_mib=0"})
                .fingerprint,
            expected);
}

TEST_F(Resume, RaisedStepsExtendARunThatStillVerifies) {
  run("run", {"schedule.type=cosine"});
  EXPECT_EQ(resume("run", {"schedule.type=cosine", "train.steps=9"}).step, 9);
  const Verification verification = verify_run(root / "run");
  EXPECT_EQ(verification.difference, "");
  EXPECT_EQ(verification.equal_steps, 9);
}

TEST_F(Resume, NeverReplacesAUsersFiles) {
  const std::string before = read_file(root / "config.yaml");
  EXPECT_THAT([&] { resume("."); }, Refuses("config.yaml"));
  EXPECT_EQ(read_file(root / "config.yaml"), before);
}

TEST_F(Resume, RefusesADamagedCheckpoint) {
  const fs::path file = run("run", {}, {.stop_after = 2}).folder / "checkpoint.safetensors";
  const std::string good = read_file(file);
  std::string flipped_weight = good, other_step = good;
  flipped_weight[good.size() - 100] ^= 1;
  other_step[good.find(R"(\"step\": 2)") + 10] = '3';
  for (const std::string& damaged : {flipped_weight, other_step, good.substr(0, good.size() / 2), std::string()}) {
    replace_file(file, damaged);
    EXPECT_THAT([&] { resume("run"); }, Refuses("checkpoint.safetensors"));
  }
  EXPECT_EQ(logged_steps(root / "run").size(), 2);
}

TEST_F(Resume, WarnsOfAnotherNumericsVersionAndGoesOn) {
  const RunFolder folder(run("run", {}, {.stop_after = 2}).folder);
  SavedRun saved = folder.read_checkpoint();
  ++saved.record.provenance.numerics_version;
  folder.write_checkpoint(saved.config, saved.record, saved.state.value().tensors);
  EXPECT_EQ(resume("run").step, 6);
  EXPECT_THAT(recorder.warnings, HasSubstr("numerics version"));
  EXPECT_THAT([&] { verify_run(folder.path); }, Refuses("numerics version"));
}

TEST_F(Resume, ASecondTrainerIsRefused) {
  Exit second;
  recorder.on_step = [&](int64_t step) {
    if (step == 1) second = command({"train", "config.yaml", "--out", "run", "--resume"});
  };
  EXPECT_EQ(run("run").status, RunStatus::Finished);
  EXPECT_EQ(second.status, 2);
  EXPECT_THAT(second.err, HasSubstr("another process"));
}

TEST_F(Resume, ASignalFinishesTheStepAndSaves) {
  const std::string expected = run("whole").fingerprint;
  for (const auto& [signal, last] : {std::pair{SIGINT, 2}, std::pair{SIGTERM, 4}}) {
    recorder.on_step = [signal = signal, last = last](int64_t step) {
      if (step == last) std::raise(signal);
    };
    EXPECT_EQ(resume("run").signal, signal);
    EXPECT_EQ(RunFolder(root / "run").read_checkpoint().record.step, last);
  }
  EXPECT_EQ(resume("run").fingerprint, expected);
}

TEST_F(Resume, AFailedWriteLeavesTheLastCheckpointGood) {
  const std::string expected = run("whole").fingerprint;
  const fs::path checkpoint = run("run", {}, {.stop_after = 2}).folder / "checkpoint.safetensors";
  // Room for every file but the checkpoint. The limit counts blocks of 512 bytes.
  const std::string limit =
      "ulimit -f " + std::to_string(fs::file_size(checkpoint) / 512 - 1) + R"( && exec "$0" "$@")";
  const Exit full =
      command({"train", "config.yaml", "train.checkpoint_every=3", "--out", "run", "--resume"}, {"sh", "-c", limit});
  EXPECT_EQ(full.status, 1);
  EXPECT_THAT(full.err, HasSubstr("cannot write run/checkpoint.safetensors"));
  EXPECT_EQ(RunFolder(root / "run").read_checkpoint().record.step, 2);
  EXPECT_EQ(resume("run").fingerprint, expected);
}

TEST_F(Compare, VerifyFindsTheFirstDifferingStep) {
  const fs::path folder = run("run", kEverything).folder;
  EXPECT_EQ(verify_run(folder).equal_steps, 6);
  edit_file(folder / "metrics.jsonl", fingerprints(folder)[3], "0123456789abcdef");
  EXPECT_EQ(verify_run(folder).first_differing_step, 4);
  EXPECT_EQ(verify_run(folder, {.steps = 3}).difference, "");
}

TEST_F(Compare, VerifyRefusesWhatItCannotJudge) {
  EXPECT_THAT([&] { verify_run(run("loose", {"deterministic=false"}).folder); }, Refuses("deterministic: false"));
  const fs::path folder = run("run").folder, cut = run("cut").folder;
  fs::resize_file(cut / "metrics.jsonl", 300);
  EXPECT_THAT([&] { verify_run(cut); }, Refuses("metrics.jsonl"));
  write_image(root / "images/2.png", make_ball({24, 28}, 99).first);
  EXPECT_THAT([&] { verify_run(folder); }, Refuses("digest of the data"));
  edit_file(folder / "run.json", R"("format_version": 1)", R"("format_version": 2)");
  EXPECT_THAT([&] { verify_run(folder); }, Refuses("run.json", "format version 2"));
}

TEST_F(Compare, DiffNamesOtherDataAndTheCommandsEndWithStatusOne) {
  const fs::path first = run("first").folder;
  EXPECT_EQ(command({"verify", "first", "optimizer.lr=0.5"}).status, 1);
  write_image(root / "images/2.png", make_ball({24, 28}, 99).first);
  EXPECT_EQ(diff_runs(first, run("second").folder).provenance.at(0).key, "digest of the data");
}

TEST_F(Compare, DiffGoesByFingerprints) {
  const fs::path base = run("base").folder;
  const RunDifference unfused = diff_runs(base, run("unfused", {"fusion.enabled=false"}).folder);
  EXPECT_TRUE(unfused.identical);
  EXPECT_TRUE(unfused.tensors.empty());

  // A cosine schedule starts at the constant one's rate.
  const RunDifference decayed = diff_runs(base, run("decayed", {"schedule.type=cosine"}).folder);
  EXPECT_FALSE(decayed.identical);
  EXPECT_EQ(decayed.first_differing_step, 2);
  EXPECT_EQ(decayed.config.at(0).key, "schedule.type");
  EXPECT_FALSE(decayed.tensors.empty());

  EXPECT_EQ(diff_runs(base, run("short", {}, {.stop_after = 4}).folder).first_differing_step, 5);
}

}  // namespace
}  // namespace tapeline
