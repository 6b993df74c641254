// What training a study and verifying it share.
#pragma once

#include "train/loop/job.h"

namespace tapeline {

/// As `train`. A run that has not begun reads its data in that format, if one is given.
TrainResult train_in_format(const RunConfig& config, const TrainOptions& options, Monitor& monitor,
                            std::optional<int> format);

/// Of a finished study, by its task or else as the mean over its folds. It writes nothing.
StudyScores score_study(const StudyFolder& study, const RunConfig& config, Monitor& monitor);

}  // namespace tapeline
