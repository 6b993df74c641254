#pragma once

#include <tapeline/data.h>

#include "train/imaging/data/data_spec.h"

namespace tapeline {

/// One sample's part of a batch.
using Patch = TrainingPatch;

/// Cuts a random patch out of an example, flipped, turned, zoomed and bent. If `anchor` is given, it holds that pixel.
void cut_patch(const Example& example, const AugmentConfig& augment, std::optional<int64_t> anchor,
               RandomStream& random, const Patch& patch);

bool changes_intensity(const AugmentConfig& augment);

/// Leaves padding alone. With `targets_too` the targets follow the image, but for its noise.
void change_intensity(const Example& example, const AugmentConfig& augment, bool targets_too, RandomStream& random,
                      const Patch& patch);

/// Between 1 / (1 + amount) and 1 + amount, with a factor as likely as its inverse.
double random_factor(double amount, RandomStream& random);

}  // namespace tapeline
