#pragma once

#include "train/imaging/data/survey.h"

namespace tapeline {

/// Fits `spec.steps` on the training cases. `spec` has its channels. What `ct` needs is left to `fit_ct`.
void fit_steps(const std::vector<Surveyed>& cases, const Config& config, DataSpec& spec, Findings& findings);

/// If a channel is normalised as `ct`, reads the training cases again, now that their foreground is known.
void fit_ct(const std::vector<Surveyed>& cases, const TaskTargets& task, int readers, DataSpec& spec);

}  // namespace tapeline
