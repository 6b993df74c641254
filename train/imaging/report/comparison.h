#pragma once

#include <tapeline/predictor.h>

#include "train/imaging/report/gallery.h"
#include "train/imaging/report/score_tables.h"

/// Runs and studies side by side.
namespace tapeline {

/// What a run or a study has recorded.
struct RunSummary {
  /// Throws InputError if the folder holds neither.
  explicit RunSummary(const std::filesystem::path& folder);
  /// Fills in `held_out` and `gallery`, for which it needs the data. It does nothing for a run without validation.
  void score_held_out(const PredictOptions& options, Monitor& monitor);

  std::string name;
  RunConfig config;
  /// The run itself, or those of a study's folds that have begun.
  std::vector<RunFolder> runs;
  /// 0 for a run.
  int64_t folds = 0;
  /// A study's scores are over all held-out predictions, and its step is the highest of its folds.
  RunProgress progress;
  bool chose_checkpoint = false;
  /// In byte order.
  std::vector<std::string> val_cases;

  Evaluation held_out;
  Gallery gallery;
};

/// The recorded scores, and all scores of those runs that have `held_out`.
std::vector<TextTable> run_tables(const std::vector<RunSummary>& runs);
/// A row for each key, and a column for each run. It is empty if nothing differs.
TextTable differing_settings(const std::vector<RunSummary>& runs);
/// What the tables' marks mean, and why the scores may not be comparable.
std::vector<std::string> comparison_notes(const std::vector<RunSummary>& runs);

std::string comparison_html(const std::vector<RunSummary>& runs);
/// The report.html of a study that has its `held_out`.
std::string study_html(const RunSummary& study);

}  // namespace tapeline
