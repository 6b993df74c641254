#pragma once

#include "train/tasks/task.h"

namespace tapeline {

/// 8-bit RGB pictures of one case, of one size.
struct Panels {
  Image input;
  Image target;
  /// Empty if the scene has none.
  Image prediction;
  /// Which slice of a volume they show.
  std::optional<int64_t> slice;
};

/// Draws a scene upright and in its true proportions, with so many pixels along its longer side. Of a volume it shows
/// the plane with the finest pixels, at the slice with the most foreground.
Panels draw_panels(const Scene& scene, int64_t longest_side);

}  // namespace tapeline
