#pragma once

#include "train/imaging/scores/distance.h"

namespace tapeline {

/// The structural similarity of channels-last images, as MONAI computes it: the mean over the channels and over all
/// Gaussian windows of 11 pixels a side and deviation 1.5 that lie inside. A window is flat along an axis that is
/// shorter. Windows with a NaN are left out, and there is no score if that is all, or if every axis is short.
std::optional<double> ssim(std::span<const float> predicted, std::span<const float> truth, const PixelGrid& grid,
                           double data_range);

}  // namespace tapeline
