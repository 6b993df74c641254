// The part of planning that reads files and the clock.
#include "train/imaging/plan/planner.h"

#include <tapeline/check.h>
#include <tapeline/image_task.h>
#include <tapeline/plugin.h>
#include <tapeline/trial.h>

#include <chrono>

#include "train/imaging/plan/layout.h"
#include "train/imaging/plan/rules.h"
#include "train/imaging/tasks/task.h"

namespace tapeline::plan {
namespace {

namespace fs = std::filesystem;

/// For the process, the first plans, and the files that a run ends with.
constexpr double kFixedSeconds = 0.3;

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

}  // namespace

Plan make_plan(const fs::path& root, const std::vector<std::string>& given, double minutes, Monitor& monitor) {
  if (!fs::is_directory(root)) fail<InputError>("{}: is not a folder", root.string());
  Draft draft(given);
  choose_folders(fs::canonical(root), draft, monitor);
  const bool is_described = fs::exists(root / "dataset.json");
  const std::vector<std::string> channel_names =
      is_described ? read_dataset_json(root / "dataset.json", draft) : std::vector<std::string>();
  choose_task(draft, is_described);

  const Config config = draft.config();
  if (draft.given("data.patch") != nullptr && config.data.patch.empty())
    fail<InputError>("data.patch is auto, but a plan has plain numbers: give its sizes, or leave it out");
  monitor.note(fmt::format("The task is {}", task_rules(config.data.task).name));
  if (config.data.ignore && draft.given("data.ignore") == nullptr && !is_described)
    monitor.warning("255 in the masks is taken to mean not labelled; if it is a class, add data.ignore=null");
  for (const fs::path& plugin : config.plugins) load_plugin(plugin);
  Bench bench(std::clamp(2 * minutes, 0.5, 8.0), monitor);
  monitor.note("Reading the data");
  Facts facts = gather_facts(bench.open(config), config);
  facts.channel_names = channel_names;

  monitor.note("Timing a few steps");
  const auto cost = [&](const Config& candidate, bool rough) { return bench.measure(candidate, rough); };
  const double planned = choose_settings(facts, {minutes, memory_limit(1, thread_count()).bytes}, cost, draft);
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
