#pragma once

#include "train/data/survey.h"

namespace tapeline {

/// The cases of both splits, with only `files` and `training` filled in.
std::vector<Surveyed> find_pairs(const DataConfig& data, Findings& findings);
void warn_of_leaks(const std::vector<Surveyed>& pairs, Findings& findings);

}  // namespace tapeline
