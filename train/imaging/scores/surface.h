#pragma once

#include "train/imaging/scores/distance.h"

namespace tapeline {

struct SurfaceScores {
  /// The larger of the two directions' 95th percentiles. None unless both masks have the class.
  std::optional<double> hd95;
  /// The share of both surfaces that lies within the tolerance of the other. None if neither mask has the class.
  std::optional<double> dice;
};

/// For each class, as MONAI computes them: a surface is the class's pixels that share a face with any other pixel, or
/// with the outside. Pixels whose `truth` is negative are not scored, and count as outside in both masks.
std::vector<SurfaceScores> score_surfaces(std::span<const int16_t> predicted, std::span<const int16_t> truth,
                                          int64_t classes, const PixelGrid& grid, double tolerance);

}  // namespace tapeline
