#pragma once

#include "train/imaging/tasks/task.h"

namespace tapeline {

/// 8-bit RGB pictures of one case, of one size.
struct Panels {
  Image input;
  Image target;
  /// Empty if the scene has none.
  Image prediction;
  /// Which slice of a volume they show.
  std::optional<int64_t> slice;
  /// Where the prediction differs from the target, if there is one.
  Image errors;
};

/// What the panel of errors marks with: missed or too low, spurious or too high, and confused. Colour-blind readers can
/// tell them apart.
inline constexpr std::array<Color, 3> kErrorColors = {{{60, 150, 255}, {255, 130, 0}, {255, 245, 110}}};

/// Draws a scene upright and in its true proportions, with so many pixels along its longer side. Of a volume it shows
/// the plane with the finest pixels, at the slice with the most errors, or else the most foreground.
Panels draw_panels(const Scene& scene, int64_t longest_side);

}  // namespace tapeline
