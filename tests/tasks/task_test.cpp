#include <tapeline/json.h>
#include <tapeline/plugin.h>

#include <set>

#include "tests/tasks/toy_task.h"
#include "train/loop/loader.h"
#include "train/run/open_files.h"

namespace tapeline {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Tasks = ToyProject;

template <class Own>
void add_task(const std::string& name) {
  tasks().add(name, [] { return std::make_unique<Own>(); });
}

TEST_F(Tasks, LearnResumeAndVerifyWithEverySwitch) {
  const Strings all = {"precision.dtype=float16", "precision.grad_scaler.init_scale=64", "train.ema_decay=0.5",
                       "train.micro_batch_size=2", "train.steps=40"};
  const TrainResult whole = run("whole", all);
  EXPECT_LT(whole.best.value().score, 0.05);
  EXPECT_THAT(whole.warnings, IsEmpty());
  run("parts", all, {.stop_after = 5});
  EXPECT_EQ(run("parts", all, {.resume = true}).fingerprint, whole.fingerprint);
  EXPECT_TRUE(diff_runs(root / "whole", root / "parts").identical);
  EXPECT_EQ(difference("parts"), "");
  EXPECT_EQ(open_model(root / "parts").saved.metadata.at("slope"), "3.000000");
}

TEST_F(Tasks, TermsAreLoggedWithTheirWeightsAndDrawn) {
  MetricsReader log(RunFolder(run("run", {"train.micro_batch_size=2"}).folder).metrics);
  for (int64_t step = 1; step <= 12; ++step) {
    const StepRecord record = log.next_step().value();
    ASSERT_THAT(record.terms, ElementsAre(testing::Key("fit"), testing::Key("size")));
    EXPECT_NEAR(record.terms[0].second + record.terms[1].second, record.loss, 1e-6 * record.loss);
    EXPECT_EQ(record.terms[1].second > 0, step >= 4);
  }
  EXPECT_THAT(read_file(root / "run/report.html"),
              testing::AllOf(HasSubstr("Terms of the loss"), HasSubstr("Validation mse")));
}

TEST_F(Tasks, ALowerScoreCanBeTheBetter) {
  const TrainResult result = run("run");
  MetricsReader log(root / "run/metrics.jsonl");
  double lowest = INFINITY;
  while (const auto entry = log.next()) {
    if (const auto* scores = std::get_if<ValidationRecord>(&*entry)) lowest = std::min(lowest, scores->score);
  }
  const RunRecord record = RunFolder(result.folder).read_record();
  EXPECT_EQ(record.best.value().score, lowest);
  EXPECT_TRUE(record.best.value().lower_is_better);
  EXPECT_THAT(record.best.value().others, ElementsAre(testing::Key("worst")));
}

TEST_F(Tasks, FoldsHoldOutEachCaseOnceAndAreAveraged) {
  const StudyResult study = train_folds(config(), 4, {.out = root / "study"});
  std::set<std::string> cases;
  double total = 0;
  for (const TrainResult& fold : study.folds) {
    for (const std::string& name : RunFolder(fold.folder).read_record().val_cases)
      EXPECT_TRUE(cases.insert(name).second);
    total += fold.best.value().score;
  }
  EXPECT_EQ(cases.size(), 20);
  EXPECT_DOUBLE_EQ(study.scores.value().score, total / 4);
  EXPECT_THAT(read_file(root / "study/report.html"), HasSubstr("fold3"));
  EXPECT_EQ(difference("study"), "");

  std::filesystem::copy(root / "study", root / "copy", std::filesystem::copy_options::recursive);
  EXPECT_TRUE(diff_runs(root / "study", root / "copy").identical);
  Json record = parse_json(read_file(root / "study/study.json"));
  record["best"]["val"]["mse"] = 0;
  put("study/study.json", to_text(record));
  EXPECT_THAT(difference("study"), HasSubstr("study.json"));
  EXPECT_FALSE(diff_runs(root / "study", root / "copy").identical);
}

TEST_F(Tasks, OptionsHaveTypesRangesListsAndPaths) {
  put("sub/config.yaml", "extends: ../config.yaml\nmodel: {notes: n.txt, labels: [a, 1.10]}\ndata: {file: points.txt}");
  const RunConfig read = validated(load_config(root / "sub"));
  EXPECT_EQ(read.model.options.text("notes"), root / "sub/n.txt");
  EXPECT_EQ(flatten(read).at("model.labels"), R"(["a", "1.10"])");
  EXPECT_EQ(dynamic_cast<ToyTask&>(*read_task(read)).file, root / "sub/points.txt");
  EXPECT_EQ(to_yaml(parse_config(to_yaml(read), "/elsewhere/config.yaml")), to_yaml(read));
  EXPECT_THAT([&] { config({"data.points=101"}); }, Refuses("data.points must be a whole number from 1 to 100"));
  EXPECT_THAT([&] { config({"data.slop=1"}); }, Refuses("the nearest is 'data.slope'"));
  EXPECT_THAT([&] { config({"loss=l1"}); }, Refuses("a loss of its own"));
}

TEST_F(Tasks, KeysOfWhatIsRegisteredLaterKeepTheirLinesAndFolders) {
  const auto file =
      put("sub/config.yaml", "model: {type: late, notes: 1.10}\ndata:\n  task: late\n  file: a\n  points: 3");
  const RunConfig good = load_config(file), bad = load_config(file, {"data.points=0"}),
                  misspelt = parse_config("data:\n  task: late\n  pints: 3", file);
  EXPECT_THAT([&] { train(good); }, Refuses("config.yaml:3: data.task", "needs its plugin"));
  add_task<ToyTask>("late");
  models().add<LineOptions>("late", [](const LineOptions& options) { return std::make_unique<Line>(options); });
  EXPECT_EQ(validated(good).model.options.text("notes"), root / "sub/1.10");
  EXPECT_EQ(dynamic_cast<ToyTask&>(*read_task(validated(good))).file, root / "sub/a");
  EXPECT_THAT([&] { validated(bad); }, Refuses("command line: data.points"));
  EXPECT_THAT([&] { validated(misspelt); }, Refuses("config.yaml:3: unknown key 'data.pints'"));
}

TEST_F(Tasks, DataMayMoveButNotChange) {
  const auto in = [&](const char* name, const char* text) { return Strings{"data.file=" + put(name, text).string()}; };
  run("run", in("a", "same"), {.stop_after = 2});
  EXPECT_THAT([&] { run("run", in("b", "other"), {.resume = true}); }, Refuses("digest of the data"));
  EXPECT_THAT(
      [&] {
        run("run", {in("a", "same")[0], "data.slope=2"}, {.resume = true});
      },
      Refuses("data.slope: 3 -> 2"));
  EXPECT_EQ(run("run", in("c", "same"), {.resume = true}).step, 12);
}

TEST_F(Tasks, LossesComputeInFloat32UnlessTheyAsk) {
  static std::map<std::string, std::pair<DType, DType>> seen;
  const auto probe = [](const char* name) {
    return [name](const LossInput& input) {
      const Tensor product = matmul(input.prediction.transpose(0, 1), input.prediction);
      seen[name] = {input.prediction.dtype(), product.dtype()};
      return sum(product);
    };
  };
  losses().add("plain", [=](const Options&) { return probe("plain"); });
  losses().add("asking", [=](const Options&) {
    Loss loss = probe("asking");
    loss.under_autocast = true;
    return loss;
  });
  struct FromConfig : ToyTask {
    std::vector<LossTerm> default_loss() const override { return {{{"asking"}}, {{"plain"}}}; }
    Losses loss(const AutocastModel& network, const SampleBatch& batch, int64_t /*step*/) const override {
      const Tensor own = network(batch["x"]);
      seen["own"] = {own.dtype(), matmul(own.transpose(0, 1), own).dtype()};
      return config_losses(network, batch["x"], batch["y"]);
    }
  };
  add_task<FromConfig>("from_config");
  run("run", {"data.task=from_config", "precision.dtype=bfloat16", "train.steps=1"});
  EXPECT_EQ(seen["plain"], std::pair(DType::Float32, DType::Float32));
  EXPECT_EQ(seen["own"], std::pair(DType::Float32, DType::Float32));
  EXPECT_EQ(seen["asking"], std::pair(DType::BFloat16, DType::BFloat16));
}

TEST_F(Tasks, AModelThatFollowsTheStepResumes) {
  struct Fading : Line {
    using Line::Line;
    Tensor forward(const Tensor& x) override {
      return Line::forward(x) * (1 + 1.0 / static_cast<double>(1 + training_step()));
    }
  };
  models().add<LineOptions>("fading", [](const LineOptions& options) { return std::make_unique<Fading>(options); });
  run("parts", {"model=fading"}, {.stop_after = 5});
  const TrainResult resumed = run("parts", {"model=fading"}, {.resume = true});
  EXPECT_EQ(resumed.fingerprint, run("whole", {"model=fading"}).fingerprint);
  EXPECT_NE(resumed.fingerprint, run("plain").fingerprint);
  EXPECT_EQ(difference("parts"), "");
}

TEST_F(Tasks, AModelKeepsItsCachesAndTheModesOfItsParts) {
  struct Caching : Line {
    explicit Caching(const LineOptions& options) : Line(options) { encoder.eval(); }
    Tensor forward(const Tensor& x) override {
      if (!shift.defined()) shift = sin(ones({1}));
      return Line::forward(dropout(x, 0.5, encoder.is_training()) + shift);
    }
    Tensor shift;
  };
  models().add<LineOptions>("caching", [](const LineOptions& options) { return std::make_unique<Caching>(options); });
  run("parts", {"model=caching"}, {.stop_after = 6});
  EXPECT_EQ(run("parts", {"model=caching"}, {.resume = true}).fingerprint, run("whole", {"model=caching"}).fingerprint);
}

TEST_F(Tasks, DataThatIsDrawnAsItOpensFollowsTheSeed) {
  struct Drawn : ToyTask {
    TaskData open(RunConfig& config, Monitor& monitor) override {
      TaskData data = ToyTask::open(config, monitor);
      data.digest = std::to_string(current_random_stream().bits64());
      return data;
    }
  };
  add_task<Drawn>("drawn");
  const auto digest = [&](const char* name, const char* seed) {
    return RunFolder(run(name, {"data.task=drawn", "train.steps=1", seed}).folder).read_record().provenance.data_digest;
  };
  const std::string first = digest("a", "seed=1");
  EXPECT_EQ(digest("b", "seed=1"), first);
  EXPECT_NE(digest("c", "seed=2"), first);
}

TEST_F(Tasks, AModelThatCountsItsOwnCallsIsNotResumedWrongly) {
  struct Counting : Line {
    using Line::Line;
    Tensor forward(const Tensor& x) override { return Line::forward(x) * (++calls > 4 ? 1.0 : 0.5); }
    int calls = 0;
  };
  models().add<LineOptions>("counting", [](const LineOptions& options) { return std::make_unique<Counting>(options); });
  run("run", {"model=counting"}, {.stop_after = 6});
  EXPECT_THAT([&] { run("run", {"model=counting"}, {.resume = true}); }, Refuses("training_step()"));
  EXPECT_EQ(run("run", {"model=counting"}, {.resume = true, .accept_plugins = true}).step, 12);
}

TEST_F(Tasks, AnyModelStartsFromPartOfAFileThatMayThenGo) {
  const Tensor weight = full({4, 1}, 0.25), bias = zeros({4});
  const auto start_of = [&](const std::string& name, const NamedTensors& tensors, const std::string& key,
                            const Strings& more) {
    save_safetensors(root / "part.safetensors", {tensors});
    Strings settings = more;
    settings.push_back(key + "=" + (root / "part.safetensors").string());
    run(name, settings, {.stop_after = 2});
    std::filesystem::remove(root / "part.safetensors");
    EXPECT_EQ(run(name, settings, {.resume = true}).step, 12);
    EXPECT_EQ(difference(name), "");
    EXPECT_NE(open_model(root / name).model, nullptr);
    return load_safetensors(RunFolder(root / name).start).find("encoder.weight").to_vector();
  };
  EXPECT_EQ(start_of("a", {{"weight", weight}, {"bias", bias}}, "model.encoder_weights", {}), weight.to_vector());
  EXPECT_EQ(start_of("b", {{"trunk.weight", weight}, {"trunk.bias", bias}, {"other", bias}}, "model.init_from",
                     {"model.init_parts={encoder: trunk}"}),
            weight.to_vector());
}

TEST_F(Tasks, FineTuningThatDoesHarmKeepsItsStartingWeights) {
  const TrainResult source = run("source", {"train.steps=60"});
  const Strings ruin = {"model.init_from=" + source.folder.string(), "optimizer.lr=5", "train.steps=4"};
  run("run", ruin, {.stop_after = 1});
  const TrainResult result = run("run", ruin, {.resume = true});
  EXPECT_EQ(result.best.value().step, 0);
  EXPECT_EQ(result.best.value().score, source.best.value().score);
  EXPECT_THAT(RunFolder(result.folder).read_record().warnings, Contains(HasSubstr("holds the starting weights")));
  EXPECT_EQ(difference("run"), "");
  EXPECT_THAT([&] { difference("run", {"model.init_from=" + run("other").folder.string()}); },
              Refuses("model.init_from"));
}

TEST_F(Tasks, AModelNoBetterThanItsBaselineIsSaidToBeUntilItIs) {
  const Strings slow = {"optimizer.lr=0.02", "train.validate_every=100", "data.slope=30", "schedule.warmup_steps=50"};
  Strings brief = slow, longer = slow;
  brief.emplace_back("train.steps=1");
  longer.emplace_back("train.steps=100");
  EXPECT_THAT(run("run", brief).warnings, Contains(HasSubstr("a guess of 0")));
  EXPECT_THAT(read_file(root / "run/report.html"), HasSubstr("a guess of 0"));
  EXPECT_THAT(run("run", longer, {.resume = true}).warnings, IsEmpty());
}

TEST_F(Tasks, FoldsStartFromTheSameWeights) {
  const Strings from = {"model.init_from=" + run("source").folder.string()};
  run("study/fold0", {from[0], "data.val={folds: 2, fold: 0}"});
  run("source", {"train.steps=40"}, {.resume = true});
  EXPECT_THAT([&] { train_folds(config(from), 2, {.out = root / "study"}); }, Refuses("different weights"));
}

TEST_F(Tasks, VerifyAndDiffJudgeEveryFileAndFigure) {
  namespace fs = std::filesystem;
  const RunFolder good(run("good").folder), other(run("other", {"seed=1"}).folder), copy(root / "copy");
  const auto after = [&](const std::function<void()>& change) {
    fs::remove_all(copy.path);
    fs::copy(good.path, copy.path);
    change();
    return difference("copy");
  };
  const auto claiming = [&](const char* place, const Json& value) {
    return after([&] {
      Json record = parse_json(read_file(copy.record));
      record[Json::json_pointer(place)] = value;
      replace_file(copy.record, to_text(record));
    });
  };
  EXPECT_EQ(after([] {}), "");
  EXPECT_THAT(claiming("/best/step", 100), HasSubstr("step 100"));
  EXPECT_FALSE(diff_runs(good.path, copy.path).identical);
  EXPECT_THAT(claiming("/best/val/worst", 0), HasSubstr("best.val.worst"));
  EXPECT_THAT(claiming("/val_cases", {"1"}), HasSubstr("validation cases"));
  EXPECT_THAT(claiming("/last/val/mse", 0), HasSubstr("last.val.mse"));
  EXPECT_FALSE(diff_runs(good.path, copy.path).identical);
  EXPECT_THAT(after([&] {
                std::string log = read_file(copy.metrics);
                replace_file(copy.metrics, log.replace(log.find("\"lr\":0.1"), 8, "\"lr\":0.2"));
              }),
              HasSubstr("lr is 0.2"));
  EXPECT_FALSE(diff_runs(good.path, copy.path).identical);
  for (const auto file : {&RunFolder::model, &RunFolder::best, &RunFolder::checkpoint, &RunFolder::report}) {
    const std::string name = (copy.*file).filename();
    EXPECT_THAT(after([&] { replace_file(copy.*file, read_file(other.*file)); }), HasSubstr(name));
    EXPECT_EQ(diff_runs(good.path, copy.path).identical, file == &RunFolder::report) << name;
  }
  for (const auto file : {&RunFolder::model, &RunFolder::best}) {
    EXPECT_THAT(after([&] { fs::remove(copy.*file); }), HasSubstr("is missing"));
    EXPECT_FALSE(diff_runs(good.path, copy.path).identical);
  }
}

TEST_F(Tasks, AnotherBuildOfAPluginVerifiesAndResumesOnRequest) {
  plugin_loaders().add(".toy", [](const std::filesystem::path&) {});
  const Strings plugin = {"plugins=" + put("a.toy", "first build").string()};
  run("run", plugin, {.stop_after = 4});
  put("a.toy", "second build");
  EXPECT_EQ(difference("run"), "");
  EXPECT_THAT([&] { run("run", plugin, {.resume = true}); }, Refuses("other builds", "--accept-plugins"));
  EXPECT_EQ(run("run", plugin, {.resume = true, .accept_plugins = true}).fingerprint, run("whole", plugin).fingerprint);
}

TEST_F(Tasks, SamplesThatCannotBeStackedAreNamed) {
  struct Ragged : ToyTask {
    void sample(int64_t position, SampleWriter& sample) const override {
      sample.add("x", zeros({position == 6 ? 2 : 1}));
      sample.add("y", zeros({1}));
    }
  };
  add_task<Ragged>("ragged");
  EXPECT_THAT([&] { run("run", {"data.task=ragged"}); }, Refuses("sample 6 has 'x' (float32 [2])"));
}

TEST(Loader, GivesEachPositionsSamplesOnAnyThreadsAndPassesErrorsOn) {
  struct Counting : ToyTask {
    void sample(int64_t position, SampleWriter& sample) const override {
      if (position == 9) throw std::out_of_range("nine");
      std::ranges::copy(std::array{position, current_random_stream().below(1000)},
                        sample.add<int64_t>("x", {2}).begin());
    }
  } task;
  for (const int threads : {1, 3}) {
    // As the second of two processes, resumed at sample 2.
    Loader loader(
        task, 5, 1, [](int64_t n) { return 3 + 2 * n; }, threads);
    for (int64_t position = 3; position < 9; position += 2) {
      EXPECT_THAT(loader.next().upload({})["x"].to_vector<int64_t>(),
                  ElementsAre(position, RandomStream(5, "sample", position).below(1000)));
    }
    EXPECT_THROW(loader.next(), std::out_of_range);
  }
}

}  // namespace
}  // namespace tapeline
