#include <tapeline/execution.h>
#include <tapeline/predictor.h>
#include <tapeline/run_folder.h>

#include <cmath>

#include "tests/train/project.h"
#include "train/loop/learner.h"
#include "train/run/open_files.h"

namespace tapeline {
namespace {

using testing::HasSubstr;
using testing::Not;

using Training = Project;

std::vector<float> weights_of(const fs::path& file) {
  std::vector<float> all;
  for (const auto& entry : load_safetensors(file).tensors) {
    for (const float value : entry.second.to_vector()) all.push_back(value);
  }
  return all;
}

TEST_F(Training, LearnsAndPredicts) {
  const TrainResult result = run("run", {"train.steps=60"});
  EXPECT_EQ(result.status, RunStatus::Finished);
  EXPECT_GT(result.best.value().score, 0.9);

  const auto [image, mask] = make_ball({37, 45}, 100);
  const Image predicted = Predictor(result.folder).predict(image).result;
  ASSERT_EQ(predicted.size, mask.size);
  int wrong = 0;
  for (size_t pixel = 0; pixel < mask.values.size(); ++pixel) wrong += predicted.values[pixel] != mask.values[pixel];
  EXPECT_LT(wrong, mask.pixels() / 25);
}

TEST_F(Training, LearnsVolumesOfOddAndMixedSizes) {
  write_data({{9, 13, 11}, {12, 7, 15}, {10, 10, 10}, {5, 14, 9}});
  const TrainResult result =
      run("run", {"model.dims=3", "data.patch=[8, 8, 8]", "train.steps=80", "train.batch_size=4"});
  EXPECT_GT(result.best.value().score, 0.8);
  EXPECT_EQ(Predictor(result.folder).predict(root / "images/1.nii").result.size, (Shape{12, 7, 15}));
}

TEST_F(Training, RegressionAnswersInTheTargetsUnitsAndType) {
  write_data(std::vector<Shape>(8, {24, 28}), [](Image&, Image& target) {
    for (float& value : target.values) value = 20000 + 100 * value;
    target.type = SampleType::UInt16;
  });
  const TrainResult result = run("run", {"data.task=regression", "train.steps=80"});
  EXPECT_EQ(result.best.value().metric, "psnr");
  EXPECT_GT(result.best.value().score, 14);

  Image predicted = Predictor(result.folder).predict(root / "images/0.png").result;
  EXPECT_EQ(predicted.type, SampleType::UInt16);
  std::sort(predicted.values.begin(), predicted.values.end());
  EXPECT_NEAR(predicted.values[predicted.pixels() / 3], 20000, 2500);
  EXPECT_NEAR(predicted.values[predicted.pixels() * 9 / 10], 45500, 4000);
}

TEST_F(Training, BitsIgnoreThreadsFusionAndValidation) {
  const Strings expected = fingerprints(run("plain", kEverything).folder);
  ASSERT_EQ(expected.size(), 6);
  EXPECT_EQ(fingerprints(run("unfused", kEverything + Strings{"fusion.enabled=false"}).folder), expected);
  EXPECT_EQ(fingerprints(run("often", kEverything + Strings{"train.validate_every=1"}).folder), expected);
  set_thread_count(3);
  EXPECT_EQ(fingerprints(run("threads", kEverything).folder), expected);
  set_thread_count(0);
  EXPECT_NE(run("seed", kEverything + Strings{"seed=1"}).fingerprint, expected.back());
}

TEST_F(Training, ResolvedConfigRepeatsTheRun) {
  const TrainResult first = run("first", {"data.patch=auto", "train.epochs=3"});
  EXPECT_EQ(first.step, 5);  // 3 x 6 files, 4 at a time
  EXPECT_THAT(read_file(first.folder / "config.yaml"), Not(HasSubstr("patch: auto")));
  EXPECT_EQ(train(load_config(first.folder / "config.yaml"), {root / "second"}).fingerprint, first.fingerprint);
}

TEST_F(Training, MicroBatchesAverageToTheWholeBatch) {
  const Strings linear = {"model.norm=none", "loss={cross_entropy: 1}", "optimizer={type: sgd, lr: 0.1}",
                          "train.steps=2"};
  const fs::path whole = run("whole", linear).folder,
                 parts = run("parts", linear + Strings{"train.micro_batch_size=1"}).folder;
  EXPECT_NEAR(logged_steps(whole)[1].loss, logged_steps(parts)[1].loss, 1e-5);
  EXPECT_THAT(weights_of(parts / "model.safetensors"),
              testing::Pointwise(testing::FloatNear(1e-5), weights_of(whole / "model.safetensors")));
}

TEST_F(Training, MemoryDoesNotGrowWithMicroBatches) {
  const auto arena_bytes = [&](const std::string& batch_size) {
    const Job job(config({"train.micro_batch_size=2", "train.batch_size=" + batch_size}));
    const ProcessGroup alone;
    Learner learner(job, alone);
    learner.prefetch(0, 1);
    Trace trace(Trace::Mode::Profile);
    learner.step(0.1);
    return trace.report().arena_bytes;
  };
  EXPECT_LE(arena_bytes("32"), arena_bytes("4") * 11 / 10);
}

TEST_F(Training, ModelFilesHoldTheMovingAverage) {
  const auto after = [&](int steps, const std::string& setting) {
    const std::string count = "train.steps=" + std::to_string(steps);
    return weights_of(run(count + setting, {count, setting, "model.norm=none"}).folder / "model.safetensors");
  };
  std::vector<float> expected = after(1, "optimizer.lr=0");
  int step = 0;
  for (const double decay : {1.0 / 10, 2.0 / 11, 0.2}) {
    const std::vector<float> moved = after(++step, "seed=0");
    for (size_t i = 0; i < moved.size(); ++i)
      expected[i] = static_cast<float>(decay * expected[i] + (1 - decay) * moved[i]);
  }
  EXPECT_THAT(after(3, "train.ema_decay=0.2"), testing::Pointwise(testing::FloatNear(1e-6), expected));
}

TEST_F(Training, PatienceStopsAndKeepsTheBestWeights) {
  // Validation wants the opposite of what training teaches, so its score falls as the weights move on.
  auto [image, mask] = make_ball({24, 28}, 50);
  for (float& value : mask.values) value = 255 - value;
  write_image(at("val/images/a.png"), image);
  write_image(at("val/masks/a.png"), mask);
  const Strings settings = {"data.val.images=" + (root / "val/images").string(),
                            "data.val.targets=" + (root / "val/masks").string(),
                            "data.classes=[0, 255]",
                            "seed=1",
                            "train.steps=50",
                            "train.validate_every=1",
                            "train.patience=3"};
  const TrainResult result = run("run", settings);
  const int64_t best = result.best.value().step;
  EXPECT_EQ(result.status, RunStatus::Finished);
  EXPECT_LT(best, result.step);
  ValidationRecord first_best;
  MetricsReader log(result.folder / "metrics.jsonl");
  while (const auto entry = log.next()) {
    const auto* validation = std::get_if<ValidationRecord>(&*entry);
    if (validation != nullptr && validation->score > first_best.score) first_best = *validation;
  }
  EXPECT_EQ(result.step, first_best.step + 3);
  EXPECT_EQ(result.best.value().score, first_best.score);
  const std::vector<float> kept = weights_of(result.folder / "best.safetensors");
  EXPECT_EQ(kept, weights_of(run("until", settings, {.stop_after = best}).folder / "model.safetensors"));
  EXPECT_NE(kept, weights_of(result.folder / "model.safetensors"));
  EXPECT_EQ(RunFolder(result.folder).preferred_model(), result.folder / "best.safetensors");
  EXPECT_EQ(resume("run", settings).step, result.step);
  EXPECT_EQ(resume("run", settings + Strings{"train.patience=4"}).step, result.step + 1);
}

TEST_F(Training, InitFromGivesTheStartingWeightsAndTheirAverage) {
  const fs::path start = run("start", {"model.norm=none", "train.steps=20"}).folder / "model.safetensors";
  const Strings still = {"model.norm=none", "optimizer.lr=0", "seed=7", "model.init_from=" + start.string()};
  EXPECT_EQ(weights_of(run("plain", still).folder / "model.safetensors"), weights_of(start));
  const Strings averaged = still + Strings{"train.ema_decay=0.9"};
  EXPECT_EQ(weights_of(run("averaged", averaged, {.stop_after = 1}).folder / "model.safetensors"), weights_of(start));
  EXPECT_EQ(verify_run(root / "plain").difference, "");

  replace_file(start, read_file(run("other", {"model.norm=none"}).folder / "model.safetensors"));
  EXPECT_EQ(verify_run(root / "plain").difference, "");
  fs::remove(root / "plain/starting_weights.safetensors");
  EXPECT_THAT([&] { verify_run(root / "plain"); }, Refuses("digest of model.init_from"));
  fs::remove(start);
  EXPECT_EQ(resume("averaged", averaged).step, 6);
}

TEST_F(Training, MicroBatchesMoveTheRunningStatisticsInTurn) {
  const auto statistics = [&](const std::string& steps, const std::string& batch) {
    const Strings settings = {"optimizer.lr=0", "train.micro_batch_size=2", "train.steps=" + steps,
                              "train.batch_size=" + batch};
    return weights_of(run(steps, settings).folder / "model.safetensors");
  };
  EXPECT_EQ(statistics("1", "8"), statistics("4", "2"));
}

TEST_F(Training, EvalOfTheRunFolderRepeatsTheBestValidation) {
  const TrainResult result =
      run("run", {"data.val={images: " + (root / "images").string() + ", targets: " + (root / "masks").string() + "}",
                  "train.validate_every=1", "train.steps=12", "train.ema_decay=0.5"});
  EXPECT_EQ(Predictor(result.folder).evaluate({root / "images", root / "masks"}).score, result.best.value().score);
}

TEST_F(Training, SkippedStepsChangeOnlyTheScale) {
  const Strings overflowing = kEverything + Strings{"precision.grad_scaler.init_scale=1e30"};
  const fs::path one = run("one", overflowing + Strings{"train.steps=1"}).folder, six = run("six", overflowing).folder;
  EXPECT_EQ(weights_of(one / "model.safetensors"), weights_of(six / "model.safetensors"));
  const std::vector<StepRecord> steps = logged_steps(six);
  EXPECT_TRUE(steps.back().skipped);
  EXPECT_EQ(steps.back().loss_scale, steps.front().loss_scale / 32);
}

TEST_F(Training, DivergenceNamesTheOpAndKeepsTheCheckpoint) {
  const Strings explosive = {"model.norm=none", "optimizer={type: sgd, lr: 1e12}", "train.steps=100",
                             "train.checkpoint_every=1"};
  EXPECT_THAT([&] { run("run", explosive); }, Diverges("first op", "'conv'", "is kept"));
  const RunFolder folder(root / "run");
  EXPECT_EQ(folder.read_record().status, RunStatus::Diverged);
  EXPECT_THAT(weights_of(folder.checkpoint), testing::Each(Not(testing::IsNan())));
}

TEST_F(Training, WeightsThatOverflowAreNeverSaved) {
  const Strings overflowing = {"optimizer={type: sgd, lr: 1e38, weight_decay: 1e6}", "train.steps=1"};
  EXPECT_THAT([&] { run("run", overflowing); }, Diverges("step 1", "not finite"));
  EXPECT_FALSE(fs::exists(root / "run/checkpoint.safetensors"));
}

TEST_F(Training, RawIntensitiesThatOverflowFloat16AreNormalisedFirst) {
  write_data(std::vector<Shape>(4, {8, 8, 8}), [](Image& image, Image&) {
    for (float& value : image.values) value *= 3000;
    image.type = SampleType::Float32;
  });
  const Strings half = {"model.dims=3", "data.patch=[8, 8, 8]", "precision.dtype=float16",
                        "precision.grad_scaler.init_scale=64"};
  for (const StepRecord& step : logged_steps(run("normalised", half).folder)) EXPECT_FALSE(step.skipped);
  EXPECT_THAT([&] { run("raw", half + Strings{"data.normalize=none"}); }, Refuses("overflows float16"));
}

TEST_F(Training, TheScalerGivesUpAtItsFloor) {
  const Strings explosive = {"precision.dtype=float16", "model.norm=none", "optimizer={type: sgd, lr: 1e12}",
                             "train.steps=100"};
  EXPECT_THAT([&] { run("run", explosive); }, Diverges("lowest loss scale", "first op", "float16"));
  EXPECT_EQ(logged_steps(root / "run").back().loss_scale, 0x1p-13);
}

TEST_F(Training, BatchNormOnASingleValueIsRefusedBeforeTheFolderIsMade) {
  EXPECT_THAT(
      [&] {
        run("run", {"data.patch=[2, 2]", "train.micro_batch_size=1"});
      },
      Refuses("single value", "[2, 2]"));
  EXPECT_FALSE(fs::exists(root / "run"));
}

TEST_F(Training, NondeterministicRunsDrawAndRecordASeed) {
  const Strings loose = {"deterministic=false"};
  const fs::path first = run("first", loose, {.stop_after = 2}).folder, second = run("second", loose).folder;
  const uint64_t seed = load_config(first / "config.yaml").seed.value();
  EXPECT_NE(seed, load_config(second / "config.yaml").seed.value());
  EXPECT_EQ(resume("first", loose).status, RunStatus::Finished);
  EXPECT_EQ(load_config(first / "config.yaml").seed, seed);
  EXPECT_TRUE(deterministic());
}

TEST_F(Training, AllProblemsComeAtOnceAndLeaveNoFolder) {
  fs::remove(root / "masks/3.png");
  const Strings wrong = {"loss={dise: 1}", "model.activation=rellu", "precision.policy={conf: lower}"};
  EXPECT_THAT([&] { run("run", wrong); }, Refuses("dise", "rellu", "conf", "3.png"));
  EXPECT_FALSE(fs::exists(root / "run"));
}

TEST_F(Training, WhatCannotTrainLeavesNoFolder) {
  EXPECT_THAT([&] { run("run", {"model.channels=[4, 4, 4, 4, 4, 4]"}); }, Refuses("data.patch", "32"));
  EXPECT_THAT([&] { run("run", {"loss={cross_entropy: {class_weights: [1, 2, 3]}}"}); }, testing::Throws<InputError>());
  const std::string other = (run("other", {"model.channels=[4, 6]"}).folder / "model.safetensors").string();
  EXPECT_THAT([&] { run("run", {"model.init_from=" + other}); }, Refuses("init_from", "encoder.1.conv1.weight"));
  EXPECT_FALSE(fs::exists(root / "run"));
}

TEST_F(Training, ReportKeepsNamesAsText) {
  for (const char* folder : {"images", "masks"}) {
    for (const fs::path& file : list_images(root / folder)) {
      fs::rename(file, root / folder / ("<script>" + file.filename().string()));
    }
  }
  const std::string page = read_file(run("<i>run", {R"(data.classes={a: 0, "<u>&": 255})"}).folder / "report.html");
  for (const char* raw : {"<script", "<u>", "<i>", "://"}) EXPECT_THAT(page, Not(HasSubstr(raw)));
  for (const char* shown : {"&#60;script&#62;", "&#60;u&#62;&#38;", "<svg", "data:image/png;base64,iVBORw0KGgo"}) {
    EXPECT_THAT(page, HasSubstr(shown));
  }
}

TEST(ShippedConfigs, AllLoad) {
  int count = 0;
  for (const auto& entry : fs::recursive_directory_iterator(TAPELINE_CONFIGS)) {
    if (entry.path().extension() != ".yaml") continue;
    EXPECT_NO_THROW(load_config(entry.path())) << entry.path();
    ++count;
  }
  EXPECT_GE(count, 4);
}

}  // namespace
}  // namespace tapeline
