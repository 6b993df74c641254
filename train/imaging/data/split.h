// Divides the cases into those that teach and those that score.
#pragma once

#include "train/imaging/data/survey.h"

namespace tapeline {

/// The cases of both splits, with only `files` and `training` filled in. `channel_files` is as for `find_cases`.
std::vector<Surveyed> split_cases(const Config& config, std::vector<std::string>& channel_files, Findings& findings);

/// Warns of what makes the validation score mislead: cases that are nearly training cases, and classes that it lacks.
void check_split(const std::vector<Surveyed>& cases, const Config& config, const ClassMap& classes, Findings& findings);

}  // namespace tapeline
