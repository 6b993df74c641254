#include "train/imaging/tasks/task.h"

#include <tapeline/check.h>

namespace tapeline {

const TaskDefinition& segmentation_task();
const TaskDefinition& regression_task();
const TaskDefinition& instances_task();

namespace {

/// In the order of the enumeration.
constexpr std::array kTasks = {segmentation_task, regression_task, instances_task};

Mistake mistake_of(bool is_missed, bool is_spurious) {
  return is_missed ? (is_spurious ? Mistake::Confused : Mistake::Missed)
                   : (is_spurious ? Mistake::Spurious : Mistake::None);
}

/// Of objects, only those without a match are mistakes, since the rest count as found.
std::vector<Mistake> find_mistakes(const ModelOutput& output, const Example& example) {
  std::vector<Mistake> mistakes(output.objects.empty() ? output.labels.size() : output.objects.size());
  if (!output.objects.empty()) {
    const MatchedObjects matched = matched_objects(output.objects, example.objects);
    for (size_t pixel = 0; pixel < mistakes.size(); ++pixel) {
      const int32_t truth = example.objects[pixel], guess = output.objects[pixel];
      mistakes[pixel] = mistake_of(truth > 0 && !std::ranges::binary_search(matched.truth, truth),
                                   truth >= 0 && guess > 0 && !std::ranges::binary_search(matched.predicted, guess));
    }
    return mistakes;
  }
  for (size_t pixel = 0; pixel < mistakes.size(); ++pixel) {
    const int16_t truth = example.labels[pixel], guess = output.labels[pixel];
    if (truth != kIgnoredLabel && truth != guess) mistakes[pixel] = mistake_of(truth > 0, guess > 0);
  }
  return mistakes;
}

}  // namespace

const TaskDefinition& task_definition(ImageTaskKind task) { return kTasks.at(static_cast<size_t>(task))(); }
const TaskRules& task_rules(ImageTaskKind task) { return task_definition(task); }

std::vector<std::string> task_names() {
  std::vector<std::string> names(kTasks.size());
  std::ranges::transform(kTasks, names.begin(), [](auto task) { return task().name; });
  return names;
}

Scene scene_of(const DataSpec& spec, const Example& example, const ModelOutput* output) {
  const TaskDefinition& task = task_definition(spec.task);
  // Objects take the standard colours in turn.
  const ClassMap drawn = task.has_objects ? ClassMap{std::vector<ClassEntry>(13, {0})} : spec.classes;
  return {example.applied.restored(example.image), task.draw(example.labels, example.targets, spec, example),
          output != nullptr ? task.draw(output->labels, output->values, spec, example) : Layer(), drawn.colors(),
          output != nullptr ? find_mistakes(*output, example) : std::vector<Mistake>()};
}

std::string format_score(const std::optional<double>& score) { return score ? fmt::format("{:.4f}", *score) : "-"; }

}  // namespace tapeline
