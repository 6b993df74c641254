#pragma once

#include <tapeline/imaging_config.h>

namespace tapeline {

/// The part of a task that a config needs. train/imaging/tasks/task.h has the whole, and the list behind these
/// functions.
struct TaskRules {
  std::string name;
  std::vector<LossTerm> default_loss;
  /// Whether its target files are masks, so that class settings and losses on labels apply.
  bool has_masks = false;
  /// Whether the masks' values tell objects apart, instead of classes.
  bool has_objects = false;
};

const TaskRules& task_rules(ImageTaskKind task);
/// In the order of the enumeration.
std::vector<std::string> task_names();

}  // namespace tapeline
