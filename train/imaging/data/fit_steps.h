// Fits the steps between files and a model on the training cases, or takes them over from the run that is fine-tuned.
#pragma once

#include "train/imaging/data/survey.h"

namespace tapeline {

/// Fits the axes and the spacing, and what the survey tells of the normalisation. `spec` has its channels.
void fit_steps(const std::vector<Surveyed>& cases, const Config& config, const std::optional<DataSpec>& source,
               DataSpec& spec, Findings& findings);

/// Fits the rest of the normalisation, once the task knows its classes or targets. It may read cases again.
void fit_values(const std::vector<Surveyed>& cases, const Config& config, const std::optional<DataSpec>& source,
                const TaskTargets& task, int readers, DataSpec& spec, Findings& findings);

/// Writes what `auto` chose and what was taken over into the settings, which then give the same steps by themselves.
void resolve_steps(const DataSpec& spec, bool is_fine_tuned, DataConfig& data);

std::vector<const Surveyed*> training_cases(const std::vector<Surveyed>& cases);
/// One channel's, of each case that has data in it. Never empty.
std::vector<ChannelStatistics> statistics_of(const std::vector<const Surveyed*>& cases, size_t c);

/// The description of the data that `model.init_from` was trained on, if it has one and `spec` may take it over.
/// A run that has begun gives its own, as `stored`, and so needs its source no more.
std::optional<DataSpec> source_of(const Config& config, const DataSpec& spec, const std::string& stored);

}  // namespace tapeline
