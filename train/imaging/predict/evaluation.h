#pragma once

#include "train/imaging/predict/ensemble.h"

/// Scores of trained models, which know what part each case had in their training.
namespace tapeline {

/// Hears of each case's scores, with a way to draw it.
using ShowCase = std::function<void(const ImageScore&, const std::function<Scene()>&)>;

/// The names of those cases that a run or model file was trained on, or a run that it was fine-tuned from.
std::vector<std::string> cases_learnt_by(const std::filesystem::path& source, const std::vector<CaseFiles>& cases);

/// As `Predictor::evaluate`. `files` are those of the ensemble's models.
Evaluation evaluate_folders(Ensemble& ensemble, const std::vector<std::filesystem::path>& files, const Folders& folders,
                            const ScoresConfig& scores, Monitor& monitor);

/// Scores each model, which must lie in its run's folder, on that run's validation cases. Several are the folds of a
/// study. Throws InputError if the cases are no longer those that the runs held out.
Evaluation evaluate_held_out(const std::vector<std::filesystem::path>& files, const PredictOptions& options,
                             Monitor& monitor, const ShowCase& show = {});

}  // namespace tapeline
