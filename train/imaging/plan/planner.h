#pragma once

#include <tapeline/monitor.h>

#include "train/imaging/plan/draft.h"

namespace tapeline::plan {

struct Plan {
  Draft draft;
  /// What its run should take on this machine.
  double minutes = 0;
};

/// Surveys the data in `root`, times a few steps, and chooses all that `given` leaves open. Throws InputError.
Plan make_plan(const std::filesystem::path& root, const std::vector<std::string>& given, double minutes,
               Monitor& monitor);

}  // namespace tapeline::plan
