#pragma once

#include <tapeline/image.h>

namespace tapeline {

/// An image's coarse texture, by which near-duplicates are found: 16 x 16 or 8 x 8 x 8 cells, each less its neighbours.
/// Brightness, contrast and size do not enter it, and a few strong edges, such as a field of view's, count little.
/// It is empty for a flat image.
using Thumbnail = std::vector<int8_t>;

Thumbnail thumbnail_of(const Image& image);

/// The sum of squared differences. Nothing unless both have the same cells.
std::optional<int64_t> distance(const Thumbnail& first, const Thumbnail& second);

}  // namespace tapeline
