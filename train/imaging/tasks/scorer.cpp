#include "train/imaging/tasks/scorer.h"

#include <tapeline/text.h>

#include "train/imaging/images/reading.h"
#include "train/imaging/scores/names.h"

namespace tapeline {
namespace {

constexpr double kDefaultTolerance = 1;

/// Whether JSON or CSV has the name for something else.
bool is_reserved(std::string_view name) {
  constexpr auto kFields = std::to_array<std::string_view>(
      {"name", "class", "classes", "images", "fold", "folds", "unit", "tolerance", "data_range", "failures", "missed",
       "spurious", "both_empty", "pooled_dice", "chose_checkpoint", "trained_on", "latest_weights"});
  return name.ends_with("_std") || std::ranges::count(kFields, name) > 0 ||
         std::ranges::count(kScoreNames, name, &ScoreName::key) > 0;
}

}  // namespace

Registry<std::function<CustomScore(const Options&)>>& custom_scores() {
  static Registry<std::function<CustomScore(const Options&)>> registry("custom score");
  return registry;
}

CustomScores::CustomScores(const std::vector<Component>& wanted) {
  for (const Component& score : wanted) {
    if (is_reserved(score.type))
      fail<InputError>("'{}' is built into the results, so no custom score can have that name", score.type);
    if (std::ranges::count(wanted, score.type, &Component::type) > 1)
      fail<InputError>("the custom score '{}' is given twice", score.type);
    scores_.emplace_back(score.type, custom_scores().at(score.type)(score.options));
  }
}

void CustomScores::measure(std::vector<float> prediction, std::span<const float> target, const PixelGrid& grid,
                           NamedScores& scores) const {
  for (size_t i = 0; i < target.size(); ++i) prediction[i] = std::isnan(target[i]) ? NAN : prediction[i];
  const int first = grid.size[0] > 1 ? 0 : 1;
  const ScoreInput input{prediction,
                         target,
                         Shape{grid.size[0], grid.size[1], grid.size[2]}.from(first),
                         std::ssize(target) / pixels_of(grid.size),
                         {grid.spacing.begin() + first, grid.spacing.end()}};
  for (const auto& [name, score] : scores_) {
    const std::optional<double> value = score(input);
    scores.push_back({name, value && std::isfinite(*value) ? value : std::nullopt});
  }
}

Scorer::Scorer(DataSpec spec, const ScoresConfig& config, bool with_slow_scores)
    : spec_(std::move(spec)),
      with_slow_scores_(with_slow_scores),
      tolerance_(config.tolerance.value_or(kDefaultTolerance)),
      custom_(with_slow_scores ? CustomScores(config.custom) : CustomScores()) {
  spec_.target.peak = config.data_range.value_or(spec_.target.peak);
  if (!(tolerance_ >= 0) || !(spec_.target.peak > 0))
    fail<InputError>("scores.tolerance must be at least 0, and scores.data_range above 0");
}

bool Scorer::wants_input() const { return with_slow_scores_ && spec_.target.channels == spec_.in_channels; }

PixelGrid Scorer::grid_in_common_unit(const std::string& name, const AppliedSteps& applied) {
  const Image shell{.size = applied.size, .source = applied.source};
  const Grid own = grid_of(shell);
  if (unit_.empty() && own.has_spacing()) unit_ = own.unit;
  const Grid grid = own.in_unit(unit_);
  case_by_unit_.emplace(grid.has_spacing() ? grid.unit : "pixel", name);
  const Extents size = as_volume(applied.size);
  return {size, grid.spacing(), size[0] > 1 && !is_time_series(shell)};
}

ImageScore& Scorer::add(const std::string& name, const ModelOutput& output, const Example& example,
                        const Image* input) {
  const SlowScores slow{grid_in_common_unit(name, example.applied), tolerance_, wants_input() ? input : nullptr,
                        &custom_};
  ImageScore score = task_definition(spec_.task).score(output, spec_, example, with_slow_scores_ ? &slow : nullptr);
  score.name = name;
  return images_.emplace_back(std::move(score));
}

Evaluation Scorer::finish(Monitor& monitor) {
  if (images_.empty()) return {};
  std::ranges::sort(images_, {}, &ImageScore::name);
  const TaskDefinition& task = task_definition(spec_.task);
  Evaluation evaluation{.metric = task.metric.key, .images = std::move(images_)};
  std::vector<const NamedScores*> lists;
  for (const ImageScore& image : evaluation.images) lists.push_back(&image.all);
  evaluation.all = mean_scores(lists);
  task.summarize(evaluation, spec_);
  evaluation.score = evaluation.all[0].value.value_or(NAN);
  if (evaluation.classes.empty() || !with_slow_scores_) return evaluation;

  evaluation.tolerance = tolerance_;
  // Many writers leave the unit out, and mean that of the other files.
  if (!unit_.empty()) case_by_unit_.erase("");
  evaluation.unit = case_by_unit_.size() == 1 ? case_by_unit_.begin()->first : "mixed";
  if (case_by_unit_.size() > 1) {
    std::vector<std::string> examples;
    for (const auto& [unit, name] : case_by_unit_)
      examples.push_back(fmt::format("{} has {}", name,
                                     unit == "pixel" ? "no spacing"
                                     : unit.empty()  ? "a spacing"
                                                     : unit));
    monitor.warning(fmt::format("the cases' units of length differ, so the means of distances and volumes mix them: {}",
                                join(examples, ", ")));
  }
  return evaluation;
}

}  // namespace tapeline
