#pragma once

#include "train/imaging/data/survey.h"

namespace tapeline {

/// The classes of the targets, which may gain some that only the predictions have, and how the predictions spell them.
struct ClassMaps {
  ClassMap truth;
  ClassMap predicted;
};

/// What one prediction holds.
struct PredictedValues {
  MaskCensus census;
  float highest = 0;
};

/// Relates another tool's values to the targets' classes, where only one way fits. Values that it cannot place have
/// no class in `predicted`. `stated` is the user's own list, which may be empty. Throws InputError.
ClassMaps relate_classes(const std::vector<Surveyed>& targets, const std::vector<PredictedValues>& predictions,
                         const Config& config, const std::vector<ClassEntry>& stated, Findings& findings);

}  // namespace tapeline
