// What training a study and verifying it share.
#pragma once

#include "train/loop/job.h"

namespace tapeline {

/// Of a finished study, by its task or else as the mean over its folds. It writes nothing.
StudyScores score_study(const StudyFolder& study, const RunConfig& config, Monitor& monitor);

}  // namespace tapeline
