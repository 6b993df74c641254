#pragma once

#include <tapeline/shape.h>

#include <optional>
#include <vector>

namespace tapeline {

/// Of a patch's axes that are longer than two strides, below which the coarsest level would have one pixel.
inline std::optional<int> longest_axis_to_shrink(const Shape& patch, const Shape& strides,
                                                 const std::vector<double>& pixel_lengths = {}) {
  const auto length = [&](int axis) {
    return static_cast<double>(patch[axis]) * (pixel_lengths.empty() ? 1 : pixel_lengths[axis]);
  };
  std::optional<int> longest;
  for (int axis = 0; axis < patch.size(); ++axis) {
    if (patch[axis] > 2 * strides[axis] && (!longest || length(axis) > length(*longest))) longest = axis;
  }
  return longest;
}

}  // namespace tapeline
