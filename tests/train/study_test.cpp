// Folds, their ensemble, and `compare`.
#include <fmt/core.h>
#include <tapeline/predictor.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <set>

#include "tests/train/project.h"
#include "train/imaging/data/split.h"
#include "train/imaging/predict/ensemble.h"

namespace tapeline {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const Strings kStudy = {"train", ".", "--folds", "2", "--out"};

class Studies : public Project {
 protected:
  StudyResult study(const std::string& name, const Strings& overrides = {}, TrainOptions options = {}) {
    options.out = root / name;
    return train_folds(config(overrides), 2, options, recorder);
  }

  Strings held_out(const Strings& overrides) const {
    Findings findings;
    Strings channels, names;
    for (const Surveyed& each : split_cases(config(overrides), channels, findings)) {
      if (!each.training) names.push_back(each.files.name);
    }
    findings.fail_on_problems();
    return names;
  }

  void rename_cases(const std::function<std::string(int)>& name) const {
    for (int index = 0; index < 8; ++index) {
      for (const char* folder : {"images", "masks"})
        fs::rename(root / folder / fmt::format("{}.png", index), root / folder / (name(index) + ".png"));
    }
  }

  void expect_same_files(const std::string& first, const std::string& second) const {
    for (const char* file : {"scores.json", "scores.csv", "fold0/best.safetensors", "fold1/checkpoint.safetensors"})
      EXPECT_TRUE(read_file(root / first / file) == read_file(root / second / file)) << file;
  }
};

TEST_F(Studies, FoldsHoldEachCaseOutOnceAndKeepGroupsWhole) {
  rename_cases([](int index) { return fmt::format("p{}_{}", "aaabbcde"[index], index); });
  std::multiset<std::string> all;
  std::multiset<char> groups;
  for (int fold = 0; fold < 3; ++fold) {
    const Strings names = held_out({"data.group_by=p(.)", fmt::format("data.val={{folds: 3, fold: {}}}", fold)});
    EXPECT_THAT(names.size(), testing::AnyOf(2, 3));
    all.insert(names.begin(), names.end());
    std::set<char> own;
    for (const std::string& name : names) own.insert(name[1]);
    groups.insert(own.begin(), own.end());
  }
  EXPECT_EQ(std::set(all.begin(), all.end()).size(), 8);
  EXPECT_EQ(all.size(), 8);
  EXPECT_EQ(groups.size(), 5);
  EXPECT_THAT([&] { held_out({"data.group_by=p(.)", "data.val.folds=6"}); }, Refuses("6 folds", "only 5"));
}

TEST_F(Studies, TheirSettingsRoundTripAndAreChecked) {
  const Config given = config({"data.val={images: a, targets: b}", "data.val={folds: 3, fold: 2}",
                               "scores={tolerance: 0, data_range: 2.5, custom: [a, {type: b, c: 1}]}"});
  const auto settings = flatten(parse_config(to_yaml(given), "config.yaml"));
  EXPECT_EQ(settings, flatten(given));
  EXPECT_EQ(settings.at("data.val.fold"), "2");
  EXPECT_EQ(settings.at("scores.tolerance"), "0");
  EXPECT_THAT([&] { config({"data.val={folds: 3, fold: 3}"}); }, Refuses("data.val.fold", "below 3"));
  EXPECT_THAT([&] { config({"data.val={folds: 3, images: a}"}); }, Refuses("data.val.images"));
}

TEST_F(Studies, ScoreEachCaseByTheFoldThatHeldItOut) {
  const Evaluation all = study("study", {"train.validate_every=2"}).evaluation;
  ASSERT_EQ(all.images.size(), 8);
  for (const int fold : {0, 1}) {
    const Evaluation own =
        Predictor(root / fmt::format("study/fold{}", fold)).evaluate({root / "images", root / "masks"});
    for (size_t index = 0; index < 8; ++index) {
      ASSERT_EQ(all.images[index].fold == fold, !own.images[index].trained_on);
      if (own.images[index].trained_on) continue;
      EXPECT_EQ(all.images[index].score, own.images[index].score);
    }
  }
  const json scores = json::parse(read_file(root / "study/scores.json"));
  EXPECT_EQ(scores.at("dice"), all.score);
  EXPECT_EQ(scores.at("chose_checkpoint"), true);
  EXPECT_EQ(scores.at("latest_weights").at("chose_checkpoint"), false);
  EXPECT_THAT(read_file(root / "study/report.html"), HasSubstr("8 of the images chose the checkpoint"));

  run("alone", {"train.validate_every=2", "data.val={folds: 2, fold: 1}"});
  EXPECT_TRUE(read_file(root / "alone/best.safetensors") == read_file(root / "study/fold1/best.safetensors"));
  EXPECT_THAT([&] { resume("alone", {"data.val={folds: 2, fold: 0}"}); }, Refuses("data.val.fold"));
}

TEST_F(Studies, MarkTheCasesThatTheirStartingWeightsLearntFrom) {
  const fs::path first = run("first").folder;
  const Evaluation all = study("study", {"model.init_from=" + first.string()}).evaluation;
  EXPECT_EQ(std::ranges::count(all.images, true, &ImageScore::trained_on), 6);
}

TEST_F(Studies, ResumeAtAnyPointToTheSameBitsOnAnyThreads) {
  ASSERT_EQ(command(kStudy + Strings{"whole", "--threads", "1"}).status, 0);
  int steps = 0;
  recorder.on_step = [&](int64_t) {
    if (++steps == 10) std::raise(SIGTERM);
  };
  EXPECT_EQ(study("cut", {}, {.stop_after = 2}).folds.at(1).step, 2);
  EXPECT_EQ(study("cut").folds.back().signal, SIGTERM);
  EXPECT_FALSE(fs::exists(root / "cut/scores.json"));
  EXPECT_THAT([&] { Predictor(root / "cut"); }, Refuses("fold1 is not finished"));
  EXPECT_THAT(command({"compare", "cut"}).out, HasSubstr("stopped"));
  ASSERT_EQ(command({"train", "cut", "--resume", "--threads", "3"}).status, 0);
  expect_same_files("whole", "cut");
  fs::remove(root / "cut/scores.json");
  study("cut");
  expect_same_files("whole", "cut");
}

TEST_F(Studies, RefuseWhatWouldMixOrLoseResults) {
  study("study");
  const std::string scores = read_file(root / "study/scores.json"), settings = read_file(root / "study/config.yaml");
  EXPECT_THAT([&] { study("study", {"optimizer.lr=0.5"}); }, Refuses("optimizer.lr"));
  EXPECT_THAT([&] { train_folds(config(), 3, {root / "study"}); }, Refuses("2 folds, not 3"));
  EXPECT_THAT([&] { study("study/fold0"); }, Refuses("single run"));
  EXPECT_THAT([&] { study("."); }, Refuses("config.yaml"));
  EXPECT_THAT([&] { train_folds(config(), 1, {root / "one"}); }, Refuses("--folds"));
  EXPECT_EQ(read_file(root / "study/scores.json"), scores);
  EXPECT_EQ(read_file(root / "study/config.yaml"), settings);

  run("other", {"data.classes=[255, 0]"});
  fs::copy_file(root / "other/best.safetensors", root / "study/fold1/best.safetensors",
                fs::copy_options::overwrite_existing);
  EXPECT_THAT([&] { Predictor(root / "study"); }, Refuses("classes differ"));
  study("study", {"train.steps=9"}, {.stop_after = 7});
  EXPECT_FALSE(fs::exists(root / "study/scores.json"));
}

TEST_F(Studies, AverageFoldsThatEachPrepareAnImageInTheirOwnWay) {
  const fs::path image = root / "images/0.png";
  for (const std::string task : {"segmentation", "regression", "instances"}) {
    const bool has_classes = task != "regression";
    study(task, {"data.task=" + task, "data.normalize=dataset", "train.steps=20"});
    const auto values = [&](const fs::path& model) {
      const Prediction prediction = Predictor(model, {.probabilities = has_classes}).predict(image);
      return (has_classes ? prediction.probabilities : prediction.result).values;
    };
    std::vector<float> mean = values(root / task / "fold0");
    const std::vector<float> second = values(root / task / "fold1");
    EXPECT_NE(mean, second);
    for (size_t i = 0; i < mean.size(); ++i) mean[i] = (mean[i] + second[i]) / 2;
    EXPECT_EQ(values(root / task), mean);

    const Strings eval = {"eval", task, "--images", "images", "--targets", "masks", "--json", "--threads"};
    const Exit scored = command(eval + Strings{"1"});
    EXPECT_EQ(scored.status, 0) << scored.err;
    EXPECT_EQ(scored.out, command(eval + Strings{"3"}).out);
    if (task != "segmentation") continue;
    const std::vector<float> mask = Predictor(root / task).predict(image).result.values;
    for (size_t i = 0; i < mask.size(); ++i) ASSERT_EQ(mask[i], mean[2 * i + 1] > mean[2 * i] ? 255 : 0);
  }
}

TEST_F(Studies, AverageFoldsOfOtherSpacingsOnTheFilesGrid) {
  write_data({});
  for (int index = 0; index < 4; ++index) {
    const auto [image, mask] = make_ball({24, 28}, index);
    const std::vector<uint8_t> bytes(image.values.begin(), image.values.end());
    const std::string header = fmt::format(
        "NRRD0004\ntype: uchar\ndimension: 2\nsizes: 28 24\nspacings: {0} {0}\nencoding: raw\n\n", 2 + 0.5 * index);
    put(fmt::format("images/{}.nrrd", index), header + std::string(bytes.begin(), bytes.end()));
    write_image(at(fmt::format("masks/{}.png", index)), mask);
  }
  study("study", {"data.spacing=auto"});
  const auto spacing = [&](const char* file) { return load_model(root / file).data.steps.spacing.target; };
  ASSERT_NE(spacing("study/fold0/best.safetensors"), spacing("study/fold1/best.safetensors"));
  const auto probabilities = [&](const char* model) {
    return Predictor(root / model, {.probabilities = true}).predict(root / "images/0.nrrd").probabilities.values;
  };
  std::vector<float> mean = probabilities("study/fold0");
  std::ranges::transform(mean, probabilities("study/fold1"), mean.begin(),
                         [](float a, float b) { return (a + b) / 2; });
  EXPECT_EQ(mean.size(), 2 * 24 * 28);
  EXPECT_EQ(probabilities("study"), mean);
}

TEST_F(Studies, CompareShowsScoresSettingsCurvesAndErrorsWithNamesAsText) {
  rename_cases([](int index) { return fmt::format("=<script>{}", index); });
  const Strings common = {R"(data.classes={a: 0, "<u>": 255})", "train.validate_every=2"};
  const TrainResult first = run("<i>a", common);
  run("b", common + Strings{"optimizer.lr=0.01"});
  study("study", common);
  const json pair = json::parse(command({"compare", "<i>a", "b", "--json"}).out);
  EXPECT_EQ(pair.at("settings"), json({{"optimizer.lr", {"0.02", "0.01"}}}));
  EXPECT_EQ(pair.at("runs").at(0).at("best").at("val").at("dice"), first.best.value_or(ValidationRecord()).score);

  const Exit all = command({"compare", "<i>a", "b", "study", "--out", "page.html"});
  EXPECT_THAT(all.out, AllOf(HasSubstr("HD95"), HasSubstr("chose the checkpoint"), HasSubstr("different cases")));
  for (const char* file : {"page.html", "study/report.html"}) {
    const std::string page = read_file(root / file);
    for (const char* raw : {"<script", "<u>", "<i>", "://"}) EXPECT_THAT(page, Not(HasSubstr(raw))) << file;
    for (const char* shown : {"=&#60;script&#62;", "&#60;u&#62;", "alt=\"errors\"", "stroke=\"#f08a1c\""})
      EXPECT_THAT(page, HasSubstr(shown)) << file;
  }
  EXPECT_THAT(read_file(root / "study/scores.csv"), HasSubstr("\n\"'=<script>0\","));

  fs::remove_all(root / "images");
  const Exit without_data = command({"compare", "b", "--out", "page.html"});
  EXPECT_EQ(without_data.status, 0);
  EXPECT_THAT(without_data.err, HasSubstr("records alone"));
  EXPECT_THAT(command({"compare", "masks"}).err, HasSubstr("not a run folder"));
}

}  // namespace
}  // namespace tapeline
