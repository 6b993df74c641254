#pragma once

#include "train/imaging/data/orient.h"

namespace tapeline {

/// How a pair of images lies in space. A picture is a volume of depth 1.
struct PixelGrid {
  Extents size{};
  std::array<double, 3> spacing = {1, 1, 1};
  /// Whether the first axis is one of space. If not, it counts frames, between which nothing is measured.
  bool is_volume = false;

  /// A pixel's area, or a voxel's volume.
  double pixel_volume() const { return (is_volume ? spacing[0] : 1) * spacing[1] * spacing[2]; }
};

/// The exact Euclidean distance transform, in time linear in the pixels. `values` holds 0 at some pixels and infinity
/// at the others, and receives each pixel's squared distance to the nearest of the former.
void transform_to_squared_distances(std::span<float> values, const PixelGrid& grid);

}  // namespace tapeline
