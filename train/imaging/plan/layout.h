#pragma once

#include <tapeline/monitor.h>

#include "train/imaging/plan/draft.h"

/// What has to be known before a data set can be opened. Each of these throws InputError.
namespace tapeline::plan {

/// Chooses `data.train`, and `data.val` if there is one, by the names of the folders in `root`.
void choose_folders(const std::filesystem::path& root, Draft& draft, Monitor& monitor);

/// Chooses the task and the classes that an nnU-Net or Decathlon file declares. Gives its names for the channels.
std::vector<std::string> read_dataset_json(const std::filesystem::path& file, Draft& draft);

/// Chooses the task and `model.dims` by a few of the targets. `has_classes` if a dataset.json named them.
void choose_task(Draft& draft, bool has_classes);

}  // namespace tapeline::plan
