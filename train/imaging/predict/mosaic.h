#pragma once

#include <tapeline/shape.h>

#include <functional>
#include <span>
#include <vector>

namespace tapeline {

/// A small image with the statistics of a large one: pieces of it side by side, as many of the bright, the busy and the
/// empty ones as it has of each. `values` are channels-last, and NaN becomes 0. Each side of `mosaic` is a multiple of
/// its stride, and no longer than the padded image's.
std::vector<float> make_mosaic(std::span<const float> values, const Shape& size, const Shape& mosaic,
                               const Shape& strides);

/// The largest such size within `limit` that whole pieces fill.
Shape mosaic_size(const Shape& size, Shape limit, const Shape& strides);

/// The size of an image's mosaic. One with more pixels than a tile must be one that `fits`.
Shape choose_mosaic(const Shape& size, const Shape& strides, int64_t tile_pixels,
                    const std::function<bool(const Shape&)>& fits);

}  // namespace tapeline
