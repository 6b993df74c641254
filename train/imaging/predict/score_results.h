#pragma once

#include <tapeline/predictor.h>

namespace tapeline {

struct ResultsToScore {
  /// Its `data.train` names the targets, and may name the images and scored masks. Its task, `scores`, and what says
  /// how masks are read count too.
  Config config;
  /// A folder or a pattern.
  std::filesystem::path predictions;
  /// The predictions' values for the targets' classes. If empty, they are found.
  std::vector<ClassEntry> predicted_classes;
};

/// Scores any tool's results. It goes on past a bad or missing file, and throws BatchError at the end.
Evaluation score_results(const ResultsToScore& results, Monitor& monitor);

}  // namespace tapeline
