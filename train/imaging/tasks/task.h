// What differs between segmentation, instances and regression.
#pragma once

#include "train/imaging/data/task_targets.h"
#include "train/imaging/scores/measures.h"

namespace tapeline {

/// A model's answer for one image, on the grid of the image's file.
struct ModelOutput {
  /// A class for each pixel, if the task has classes.
  std::vector<int16_t> labels;
  /// Channels-last: a regression's outputs in the targets' units, or the classes' probabilities if asked for.
  /// Where the image has no data they are NaN, and the label is kIgnoredLabel.
  std::vector<float> values;
  bool finite = true;
  /// Instances: as `Example::objects`.
  std::vector<int32_t> objects;
  /// Instances: how many were found, and dropped as too small.
  int64_t dropped_objects = 0;
};

/// What a picture shows of a target or a prediction: labels to tint the input with, or else an image.
struct Layer {
  std::vector<int16_t> labels;
  Image image;
};

/// How a prediction differs from its target at a pixel.
enum class Mistake : uint8_t { None, Missed, Spurious, Confused };

/// The pictures of one case, on its file's grid and in its units. NaN is no data.
struct Scene {
  Image input;
  Layer target;
  Layer prediction;
  /// Of the classes.
  std::vector<Color> colors;
  /// For each pixel, if the task has classes or objects and there is a prediction.
  std::vector<Mistake> mistakes;
};

/// The score by which a task's models are ranked.
struct RankingMetric : Metric {
  RankingMetric(std::string key, std::string name, std::string unit = "", int decimals = 4)
      : Metric{std::move(name), std::move(unit), decimals}, key(std::move(key)) {}

  std::string key;  ///< In JSON, and in `Scores::metric`.
};

class CustomScores;

/// What a task needs for the scores that take longer than a count of pixels.
struct SlowScores {
  PixelGrid grid;
  double tolerance = 1;
  /// The image in its file's units, if it has the targets' channels. It may be null.
  const Image* input = nullptr;
  const CustomScores* custom = nullptr;
};

/// All that differs between tasks. A new one is a file that implements this, a line in task.cpp's list, and a value
/// of `Task`.
class TaskDefinition : public TaskTargets {
 public:
  TaskDefinition(TaskRules rules, RankingMetric metric) : TaskTargets(std::move(rules)), metric(std::move(metric)) {}

  /// Fills in the answer for some pixels from `first` on, from the network's channels-last `outputs`.
  virtual void decode(std::span<const float> outputs, int64_t first, const DataSpec& spec,
                      ModelOutput& output) const = 0;
  /// Finishes an answer that needs all its pixels decoded first. It lies on the grid of `applied.size`.
  virtual void complete(ModelOutput& /*output*/, const DataSpec& /*spec*/, const AppliedSteps& /*applied*/) const {}
  /// What is written. It does not need the input's values, which may be freed first.
  virtual Image result(ModelOutput output, const DataSpec& spec, const Example& input) const = 0;
  /// Leaves the name empty.
  virtual ImageScore score(const ModelOutput& output, const DataSpec& spec, const Example& example,
                           const SlowScores* slow = nullptr) const = 0;
  /// Completes an evaluation that has its images, and their means as `all`.
  virtual void summarize(Evaluation& /*evaluation*/, const DataSpec& /*spec*/) const {}
  /// How labels or values, a target's or a model's, are drawn.
  virtual Layer draw(std::span<const int16_t> labels, std::span<const float> values, const DataSpec& spec,
                     const Example& example) const = 0;

  const RankingMetric metric;
};

const TaskDefinition& task_definition(ImageTaskKind task);
/// Without an `output`, the prediction stays empty. The example's targets must be on its file's grid.
Scene scene_of(const DataSpec& spec, const Example& example, const ModelOutput* output = nullptr);

/// With four decimals, or "-" for none.
std::string format_score(const std::optional<double>& score);

}  // namespace tapeline
