// Gathers the scores of many cases.
#pragma once

#include <tapeline/monitor.h>

#include "train/imaging/tasks/task.h"

namespace tapeline {

/// The scores of a config's `scores.custom`.
class CustomScores {
 public:
  CustomScores() = default;
  /// Throws InputError for a name that is not registered, given twice, or that of a built-in score.
  explicit CustomScores(const std::vector<Component>& wanted);

  bool empty() const { return scores_.empty(); }
  /// Appends each one's value. It makes the prediction NaN where the target is.
  void measure(std::vector<float> prediction, std::span<const float> target, const PixelGrid& grid,
               NamedScores& scores) const;

 private:
  std::vector<std::pair<std::string, CustomScore>> scores_;
};

/// Gathers the scores of many cases, for validation, `eval`, `score` and studies alike.
class Scorer {
 public:
  Scorer(DataSpec spec, const ScoresConfig& config, bool with_slow_scores = true);

  /// Whether `add` has a use for the input.
  bool wants_input() const;
  /// The example's targets must be on its file's grid. The reference holds until the next call.
  ImageScore& add(const std::string& name, const ModelOutput& output, const Example& example,
                  const Image* input = nullptr);
  /// With the images in byte order of their names. It is empty if there were none.
  Evaluation finish(Monitor& monitor);

 private:
  PixelGrid grid_in_common_unit(const std::string& name, const AppliedSteps& applied);

  DataSpec spec_;
  bool with_slow_scores_;
  double tolerance_;
  CustomScores custom_;
  std::vector<ImageScore> images_;
  /// The first unit of length that a file names. The others are converted to it.
  std::string unit_;
  /// The first case in each unit, once they are converted.
  std::map<std::string, std::string> case_by_unit_;
};

}  // namespace tapeline
