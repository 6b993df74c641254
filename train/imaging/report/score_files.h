#pragma once

#include <tapeline/monitor.h>
#include <tapeline/scores.h>

#include <nlohmann/json_fwd.hpp>

/// An evaluation for other programs. It must have images.
namespace tapeline {

/// What a run's log keeps.
Scores logged_scores(const Evaluation& scores);
nlohmann::ordered_json scores_json(const Evaluation& evaluation);
/// A study's scores.json: the scores of the weights that it uses, and the means of those that its folds ended with.
std::string study_scores_text(const Evaluation& preferred, const Evaluation& latest);
/// A row for each image, or for each of its classes.
std::string scores_csv(const Evaluation& evaluation);

}  // namespace tapeline
