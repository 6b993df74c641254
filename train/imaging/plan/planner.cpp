// The part of planning that reads files and the clock.
#include "train/imaging/plan/planner.h"

#include <tapeline/check.h>
#include <tapeline/image_task.h>
#include <tapeline/plugin.h>
#include <tapeline/trial.h>

#include <chrono>

#include "train/imaging/data/dataset.h"
#include "train/imaging/data/dataset_json.h"
#include "train/imaging/images/reading.h"
#include "train/imaging/inspect/inspect.h"
#include "train/imaging/plan/rules.h"
#include "train/imaging/tasks/task.h"

namespace tapeline::plan {
namespace {

namespace fs = std::filesystem;

/// For the process, the first plans, and the files that a run ends with.
constexpr double kFixedSeconds = 0.3;

/// Leaves out the settings that must agree with `model.dims`, while that is not chosen.
const std::vector<std::string> kWithoutShapes = {"model=null", "data.patch=auto", "data.spacing=null"};

class Timer {
 public:
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Ends a validation once its pace is known.
struct ValidationTimer : Monitor {
  struct Enough {};

  explicit ValidationTimer(double limit) : limit(limit) {}
  void progressed(double images_done, int64_t total_images) override {
    share = images_done / static_cast<double>(total_images);
    if (timer.seconds() > limit && images_done > 1 && share < 0.5) throw Enough();
  }

  double limit;
  Timer timer;
  double share = 1;
};

/// Times configs on their real data, which it reads again only when their `data` settings change.
class Bench {
 public:
  /// `seconds` is how long steps are timed for.
  Bench(double seconds, Monitor& monitor) : seconds_(seconds), monitor_(&monitor) {}

  const Dataset& open(const Config& config) {
    std::map<std::string, std::string> settings = flatten(config);
    std::erase_if(settings, [](const auto& entry) {
      return (!entry.first.starts_with("data.") || entry.first == "data.patch") && entry.first != "model.dims";
    });
    if (dataset_ && settings == settings_) return *dataset_;
    dataset_.reset();
    const Timer opening;
    dataset_ = std::make_shared<Dataset>(config, task_definition(config.data.task), thread_count());
    settings_ = settings;
    opening_seconds_ = opening.seconds();

    const Timer reading;
    const int64_t count = std::min<int64_t>(std::ssize(dataset_->files(Split::Train)), 16);
    int64_t read = 0;
    while (read < count && reading.seconds() < seconds_) dataset_->example(Split::Train, read++);
    reading_seconds_ = reading.seconds() / static_cast<double>(read);
    return *dataset_;
  }

  Costs measure(Config config, bool rough) {
    // The length is not known yet, and a long run fills the cache.
    config.train.epochs.reset();
    config.train.steps = INT32_MAX;
    open(config);
    const Timer starting;
    std::unique_ptr<Task> task = read_task(validated(config));
    dynamic_cast<ImageTask&>(*task).dataset = dataset_;
    Trial trial(config, Monitor::silent(), std::move(task));
    MemoryPlan memory;
    double start = kFixedSeconds + opening_seconds_;
    try {
      memory = trial.plan_memory(bytes_at_start_);
      trial.start();
      start += starting.seconds();  // Without a download, which the run need not repeat.
      trial.load_starting_weights(*monitor_);
    } catch (const Error& error) {
      return {.obstacle = error.what()};
    }
    const double cached = static_cast<double>(memory.cache) / static_cast<double>(dataset_->summary().bytes);
    Costs costs{.start = start,
                .reading = reading_seconds_,
                .cached_share = std::min(1.0, cached),
                .threads = thread_count(),
                .loader_threads = loader_threads()};
    costs.step = time_steps(trial, rough ? seconds_ / 4 : seconds_);
    if (rough || dataset_->files(Split::Val).empty()) return costs;
    ValidationTimer validation(seconds_);
    try {
      trial.validate(validation);
    } catch (const ValidationTimer::Enough&) {  // NOLINT(bugprone-empty-catch)
    }
    costs.validation = validation.timer.seconds() / validation.share;
    return costs;
  }

 private:
  /// A first round compiles the plans and fills the cache. Later rounds repeat its batches, and the median one counts.
  static double time_steps(Trial& trial, double seconds) {
    constexpr double kRateShare = 0.1;
    const Timer first_round;
    int64_t steps = 0;
    trial.prefetch(INT32_MAX);
    for (; steps < 3 || first_round.seconds() < seconds / 4; ++steps) trial.step(kRateShare);
    std::vector<float> rounds;
    for (const Timer all; rounds.size() < 2 || all.seconds() < seconds;) {
      // The loader runs on past the round, as it does in a run, and the first step waits for it.
      trial.prefetch(steps + 1);
      trial.step(kRateShare);
      const Timer round;
      for (int64_t step = 1; step < steps; ++step) trial.step(kRateShare);
      rounds.push_back(static_cast<float>(round.seconds() / static_cast<double>(steps - 1)));
    }
    return percentile(rounds, 0.5);
  }

  double seconds_;
  Monitor* monitor_;
  int64_t bytes_at_start_ = resident_bytes();
  std::map<std::string, std::string> settings_;
  std::shared_ptr<const Dataset> dataset_;
  double opening_seconds_ = 0, reading_seconds_ = 0;
};

/// Gives whether the answer changed the draft. It cannot if the user has set one of its keys.
bool take(const Answer& answer, const std::string& reason, Draft& draft, Monitor& monitor) {
  const auto is_open = [&](const auto& setting) { return !draft.has(setting.first); };
  if (!std::ranges::all_of(answer.settings, is_open)) return false;
  for (const auto& [key, value] : answer.settings) draft.choose(key, value, answer.meaning);
  monitor.note(fmt::format("{}, so {}", reason, answer.arguments()));
  return true;
}

void choose_folders(const fs::path& root, Draft& draft, Monitor& monitor) {
  const bool has_images = draft.given("data.train.images") != nullptr,
             has_targets = draft.given("data.train.targets") != nullptr;
  if (draft.given("data.train.source") != nullptr || (has_images && has_targets)) return;
  Draft trial = draft;
  for (const char* key : {"data.train.images", "data.train.targets"}) trial.choose(key, "unknown", "");
  DataConfig data = trial.config(kWithoutShapes).data;
  if (!has_images) data.train.images.clear();
  if (!has_targets) data.train.targets.clear();
  Findings findings;
  const Question layout = find_layout(root, data.train, data.task, findings);
  if (!layout.is_clear) findings.ask(layout);
  findings.fail_on_problems();
  for (const std::string& note : findings.notes) monitor.note(note);
  for (const auto& [key, value] : layout.answers[0].settings) {
    if (key.starts_with("data.train") || (draft.given("data.val") == nullptr && draft.given("data.train") == nullptr))
      draft.choose(key, value, layout.evidence);
  }
}

/// What the user's settings say of the model's axes, or 0.
int given_dims(const Draft& draft) {
  if (const config::YamlNode* dims = draft.given("model.dims"); dims != nullptr && !dims->text.empty())
    return dims->text == "3" ? 3 : 2;
  for (const char* key : {"data.patch", "data.spacing"}) {
    const config::YamlNode* sizes = draft.given(key);
    if (sizes != nullptr && sizes->children.size() > 1) return sizes->children.size() == 3 ? 3 : 2;
  }
  const config::YamlNode* type = draft.given("model.type");
  return type != nullptr && type->text == "resnet_unet" ? 2 : 0;
}

/// Pages that nothing names are slices only if the first image and its target both have them.
void choose_dims(Draft& draft) {
  const DataConfig data = draft.config(kWithoutShapes).data;
  if (!data.train.source.type.empty()) return;  // It has no files to go by.
  Findings findings;
  const std::vector<CaseFiles> cases = find_cases(data.train, findings);
  findings.fail_on_problems();
  Reading reading{{.keep_palette = true}};
  reading.stacks = true;
  reading.nodata = data.nodata;
  const Image target = read_image_as(cases[0].targets[0], reading);
  const bool is_stack = target.size.size() == 3 && std::ranges::min(target.size) > 1 &&
                        read_image_as(cases[0].images[0], reading).size.size() == 3;
  if (!is_stack) {
    draft.choose("model.dims", "2", "the cases are pictures");
  } else if (data.slices || given_dims(draft) == 2 || is_time_series(target)) {
    draft.choose("model.dims", "2",
                 is_time_series(target) ? "the cases are time series" : "as the given settings need");
    draft.choose("data.slices", "true", "a 2-D model learns from stacks frame by frame");
  } else {
    draft.choose("model.dims", "3", "the cases are volumes");
  }
}

/// Opens the data, and again with each answer that the files leave no doubt of. Other questions go to the user.
const Dataset& open_data(Bench& bench, Draft& draft, Monitor& monitor) {
  for (bool has_changed = false;; has_changed = false) {
    try {
      const Dataset& dataset = bench.open(draft.config());
      for (const Answer& answer : dataset.summary().advice)
        has_changed |= take(answer, "The names of the files show it", draft, monitor);
      if (!has_changed) return dataset;
    } catch (const Questions& questions) {
      for (const Question& one : questions.asked())
        has_changed |= one.is_clear && take(one.answers[0], one.evidence, draft, monitor);
      if (!has_changed) throw;
    }
  }
}

}  // namespace

Plan make_plan(const fs::path& root, const std::vector<std::string>& given, double minutes, Monitor& monitor) {
  if (!fs::is_directory(root)) fail<InputError>("{}: is not a folder", root.string());
  Draft draft(given);
  choose_folders(fs::canonical(root), draft, monitor);
  choose_dims(draft);
  if (draft.given("data.patch") != nullptr && draft.config().data.patch.empty())
    fail<InputError>("data.patch is auto, but a plan has plain numbers: give its sizes, or leave it out");
  for (const fs::path& plugin : draft.config().plugins) load_plugin(plugin);
  Bench bench(std::clamp(2 * minutes, 0.5, 8.0), monitor);
  monitor.note("Reading the data");
  const Dataset& dataset = open_data(bench, draft, monitor);
  if (!draft.has("data.task")) draft.choose("data.task", "segmentation", "the masks' values are classes");
  const Config config = draft.config();
  monitor.note(fmt::format("The task is {}", task_rules(config.data.task).name));
  Facts facts = gather_facts(dataset, config);
  if (const auto described = DatasetJson::of_targets(config.data.train.targets))
    facts.channel_names = described->channel_names;

  monitor.note("Timing a few steps");
  const auto cost = [&](const Config& candidate, bool rough) { return bench.measure(candidate, rough); };
  const double planned = choose_settings(facts, {minutes, memory_limit(1, thread_count()).bytes}, cost, draft);
  for (const std::string& warning : draft.warnings) monitor.warning(warning);
  for (const std::string& warning : bench.open(draft.config()).summary().warnings) monitor.warning(warning);
  if (planned > 1.25 * minutes) {
    monitor.warning(fmt::format("the run will take about {} minutes, since {}", about(planned),
                                draft.given("train.steps") != nullptr || config.train.epochs
                                    ? "its length is given"
                                    : "reading the data and the fewest steps take that long"));
  }
  return {std::move(draft), planned};
}

}  // namespace tapeline::plan
