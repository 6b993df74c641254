#pragma once

#include <tapeline/scores.h>

namespace tapeline {

/// For each name in any of the lists: the mean of the values that are there, their number and their deviation.
NamedScores mean_scores(const std::vector<const NamedScores*>& lists);

/// Fills in `all` of the evaluation and of its classes, from those of its images.
void summarize_all_scores(Evaluation& evaluation);

}  // namespace tapeline
