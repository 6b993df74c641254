// A run's folder loses nothing, and tells the truth.
#include <tapeline/run_folder.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <sstream>

#include "tests/train/project.h"
#include "train/imaging/predict/ensemble.h"

namespace tapeline {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

using Keeping = Project;
using Truth = Project;

Strings lines_of(const fs::path& file) {
  Strings lines;
  std::istringstream text(read_file(file));
  for (std::string line; std::getline(text, line);) lines.push_back(line + "\n");
  return lines;
}

TEST_F(Keeping, DamagedLogLinesCostOnlyThemselves) {
  const Strings whole = lines_of(run("whole").folder / "metrics.jsonl");
  const std::string other_number = R"({"step":92)" + whole[1].substr(whole[1].find(','));
  int index = 0;
  for (const std::string& damaged : {"x" + whole[1], std::string(40, '\0') + "\n", other_number, std::string()}) {
    const std::string name = std::to_string(index++), kept = whole[0] + damaged + whole[2] + whole[3];
    const fs::path log = run(name, {}, {.stop_after = 4}).folder / "metrics.jsonl";
    // An editor may drop the last line break, and a kill leaves lines beyond the checkpoint.
    replace_file(log, index % 2 == 0 ? kept.substr(0, kept.size() - 1) : kept + whole[4] + "{\"st");
    recorder.warnings.clear();
    resume(name);
    EXPECT_EQ(read_file(log), kept + whole[4] + whole[5] + whole[6]);
    EXPECT_THAT(recorder.warnings, HasSubstr("no intact line for 1 of the first 4 steps"));
  }
}

TEST_F(Keeping, ClosedStreamsNeverLeadIntoARunsFiles) {
  const Exit exit = command({"train", "config.yaml", "--out", "run"}, {"sh", "-c", R"(exec "$0" "$@" <&- >&- 2>&-)"});
  EXPECT_EQ(exit.status, 0);
  EXPECT_EQ(read_file(root / "run/metrics.jsonl"), read_file(run("open").folder / "metrics.jsonl"));
  EXPECT_EQ(read_file(root / "run/.lock"), "");
}

TEST_F(Keeping, ARestartKeepsTheModelsAndLogOfTheLostCheckpoint) {
  const RunFolder folder(run("run", {"train.validate_every=2"}, {.stop_after = 4}).folder);
  const Strings before = {read_file(folder.model), read_file(folder.best), read_file(folder.metrics)};
  fs::remove(folder.checkpoint);
  EXPECT_EQ(run("run", {"train.validate_every=2"}, {.resume = true, .stop_after = 1}).step, 1);
  const RunFolder copies(root / "run/earlier/1");
  EXPECT_TRUE((Strings{read_file(copies.model), read_file(copies.best), read_file(copies.metrics)}) == before);
  EXPECT_FALSE(fs::exists(folder.best));
}

TEST_F(Keeping, AResumeKeepsAConfigThatItDidNotWrite) {
  run("run", {}, {.stop_after = 1});
  run("run", {"train.checkpoint_every=5"}, {.resume = true, .stop_after = 2});
  EXPECT_FALSE(fs::exists(root / "run/earlier"));
  const std::string own = read_file(root / "config.yaml");
  fs::copy_file(root / "run/checkpoint.safetensors", root / "checkpoint.safetensors");
  EXPECT_EQ(resume(".").step, 6);
  EXPECT_EQ(read_file(root / "earlier/1/config.yaml"), own);
}

TEST_F(Keeping, NoNewRunOrSampleReplacesAFileOrLink) {
  for (const std::string name : {"config.yaml", "run.json", "metrics.jsonl", "model.safetensors", "best.safetensors",
                                 "checkpoint.safetensors", "report.html", ".lock"}) {
    put((fs::path("file" + name) / name).string(), "mine");
    EXPECT_THROW(run("file" + name), InputError) << name;
    EXPECT_THROW(resume("file" + name), InputError) << name;
    EXPECT_EQ(read_file(root / ("file" + name) / name), "mine");
  }
  fs::create_symlink("unmounted/config.yaml", at("link/config.yaml"));
  EXPECT_THAT([&] { run("link"); }, Refuses("config.yaml"));
  EXPECT_EQ(command({"sample", "link"}).status, 2);
  EXPECT_TRUE(fs::is_symlink(root / "link/config.yaml"));
}

TEST_F(Keeping, PathsAndNamesNeedNotBeUtf8) {
  fs::rename(root / "images", root /
                                  "donn\xe9"
                                  "es");
  const Strings latin = {"data.train.images=" + (root / "donn\xe9"
                                                        "es")
                                                    .string(),
                         "data.classes={a: 0, n\xe9: 255}"};
  const fs::path folder = run("r\xfcn", latin, {.stop_after = 2}).folder;
  EXPECT_EQ(Config(load_config(folder)).data.train.images.at(0), root /
                                                                     "donn\xe9"
                                                                     "es");
  EXPECT_EQ(train(load_config(folder), {.out = folder, .resume = true}).step, 6);
  EXPECT_EQ(verify_run(folder).difference, "");
}

TEST_F(Keeping, ARunThatCouldNotReadItsConfigNeverStarts) {
  EXPECT_THROW(run("run", {"model.out_channels=1025"}), InputError);
  EXPECT_THAT(
      [&] {
        run("run", {"data.patch=auto", "model.channels=[1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]"});
      },
      Refuses("could not be resumed", "data.patch"));
  EXPECT_FALSE(fs::exists(root / "run"));
}

TEST_F(Keeping, AStopCutsAValidationShortAndTheResumeMakesUpForIt) {
  struct Stopper : Monitor {
    void progressed(double /*done*/, int64_t /*total*/) override {
      ++calls;
      std::raise(SIGUSR1);
    }
    int calls = 0;
  };
  const Strings settings = {"train.validate_every=3"};
  const fs::path whole = run("whole", settings).folder;
  for (const int64_t step : {3, 6}) {
    Stopper stopper;
    const TrainResult result = train(config(settings), {.out = root / "run", .resume = true}, stopper);
    EXPECT_TRUE(result.step == step && result.status == RunStatus::Stopped && result.signal == SIGUSR1);
    EXPECT_EQ(stopper.calls, 1);
    EXPECT_EQ(run("run", settings, {.resume = true, .stop_after = step}).last.value().step, step);
  }
  for (const char* name : {"metrics.jsonl", "best.safetensors", "checkpoint.safetensors", "run.json"})
    EXPECT_TRUE(read_file(root / "run" / name) == read_file(whole / name)) << name;
}

TEST_F(Truth, VerifyJudgesEveryFileOfTensors) {
  const Strings settings = {"train.validate_every=2", "train.ema_decay=0.5"};
  const fs::path folder = run("run", settings).folder, other = run("other", settings + Strings{"seed=1"}).folder;
  for (const char* name : {"model.safetensors", "best.safetensors", "checkpoint.safetensors"}) {
    const std::string own = read_file(folder / name);
    replace_file(folder / name, read_file(other / name));
    EXPECT_THAT(verify_run(folder).difference, HasSubstr(name));
    replace_file(folder / name, own);
  }
  EXPECT_EQ(verify_run(folder).difference, "");

  LoadedModel best = load_model(folder / "best.safetensors");
  best.saved.options.set("upsample", "nearest");
  save_model(folder / "best.safetensors", best.saved, best.model->state_dict());
  EXPECT_THAT(verify_run(folder).difference, HasSubstr("best.safetensors describes another model"));
}

TEST_F(Truth, VerifyJudgesTheRecordAndTheLoggedLoss) {
  const RunFolder folder(run("run").folder);
  const auto difference_with = [&](const char* pointer, const nlohmann::ordered_json& value) {
    const std::string own = read_file(folder.record);
    auto json = nlohmann::ordered_json::parse(own);
    json[nlohmann::ordered_json::json_pointer(pointer)] = value;
    replace_file(folder.record, json.dump());
    std::string difference = verify_run(folder.path).difference;
    replace_file(folder.record, own);
    return difference;
  };
  EXPECT_THAT(difference_with("/best/val/dice", 0.999), HasSubstr("best.val.dice is 0.999"));
  EXPECT_THAT(difference_with("/fingerprint", "0"), HasSubstr("run.json has 0"));
  EXPECT_THAT(difference_with("/best", nullptr), HasSubstr("best is null"));
  std::string log = read_file(folder.metrics);
  replace_file(folder.metrics, log.insert(log.find("\"loss\":") + 7, "-"));
  EXPECT_EQ(verify_run(folder.path).first_differing_step, 1);
}

TEST_F(Truth, AKilledRunVerifies) {
  recorder.on_step = [](int64_t step) {
    if (step == 5) throw std::domain_error("killed");
  };
  EXPECT_THROW(run("run", {"train.validate_every=2"}), std::domain_error);
  const Verification verification = verify_run(root / "run");
  EXPECT_EQ(verification.difference, "");
  EXPECT_EQ(verification.equal_steps, 5);
}

TEST_F(Truth, OfTiedScoresTheLatestIsBestAndPatienceStillEnds) {
  // The weights move, but too little to change a pixel's class.
  const Strings settings = {"optimizer={type: sgd, lr: 1e-6}", "model.norm=none", "train.steps=50",
                            "train.validate_every=2", "train.patience=3"};
  const TrainResult result = run("run", settings);
  EXPECT_EQ(result.step, 8);
  EXPECT_EQ(result.best.value().step, 8);
  EXPECT_TRUE(read_file(result.folder / "best.safetensors") == read_file(result.folder / "model.safetensors"));
  EXPECT_EQ(resume("run", settings).step, 8);
}

TEST_F(Truth, ValidationWithoutForegroundChoosesNothing) {
  auto [image, mask] = make_ball({24, 28}, 50);
  std::ranges::fill(mask.values, 0);
  write_image(at("val/images/a.png"), image);
  write_image(at("val/masks/a.png"), mask);
  const TrainResult result =
      run("run", {"data.val.images=" + (root / "val/images").string(),
                  "data.val.targets=" + (root / "val/masks").string(), "train.validate_every=1", "train.patience=1"});
  EXPECT_EQ(result.best.value().step, 6);
  EXPECT_THAT(recorder.warnings, HasSubstr("the latest weights count as the best"));
}

TEST_F(Truth, AHighEmaDecayStillValidatesWhatWasLearnt) {
  EXPECT_GT(run("run", {"train.steps=60", "train.ema_decay=0.9999"}).best.value().score, 0.85);
}

TEST_F(Truth, TheRecordHasEveryDocumentedKey) {
  const auto record = nlohmann::json::parse(read_file(run("run").folder / "run.json"));
  const std::string page = read_file(TAPELINE_CONFIGS "/../docs/run-folder.md");
  for (const auto& item : record.items()) EXPECT_THAT(page, HasSubstr("`" + item.key() + "`"));
  EXPECT_EQ(record.at("val_cases").size(), 2);
  EXPECT_EQ(record.at("val_cases"), nlohmann::json::parse(command({"check", ".", "--json"}).out).at("val_cases"));
  EXPECT_THAT(record.at("machine").at("system").get<std::string>(), StartsWith("Linux"));
}

}  // namespace
}  // namespace tapeline
