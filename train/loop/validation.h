#pragma once

#include "train/imaging/predict/inference.h"
#include "train/imaging/report/gallery.h"
#include "train/loop/learner.h"

namespace tapeline {

struct Validation {
  Evaluation evaluation;
  Gallery gallery;
  /// Whether all the model's outputs were.
  bool finite = true;
};

/// Scores the learner's published weights on the validation files, in float32 as `eval` does.
Validation run_validation(const Job& job, const Learner& learner, Monitor& monitor, bool with_slow_scores = false);

/// The most that validation takes, beside the model and the data set. It runs nothing.
Inference::Memory validation_memory(const Config& config, const Dataset& dataset, Model& model, const Device& device);

}  // namespace tapeline
