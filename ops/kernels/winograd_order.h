#pragma once

#include <tapeline/graph.h>
#include <tapeline/kernels.h>

// Where Winograd's algorithm is used, and how it orders the weight's gradient, as docs/order-of-sums.md specifies.
namespace tapeline {

inline constexpr int64_t kTileSize = 4;
inline constexpr int64_t kPatchSize = 6;
inline constexpr int64_t kPoints = kPatchSize * kPatchSize;

/// Unless it is float64.
inline bool takes_winograd(const ConvGeometry& geometry) {
  const auto is_plain = [](const WindowAxis& axis) {
    return axis.stride == 1 && axis.dilation == 1 && axis.padding <= 2;
  };
  const WindowAxis& deep = geometry.window[0];
  return std::ranges::all_of(geometry.window, is_plain) && geometry.window[1].size == 3 &&
         geometry.window[2].size == 3 && deep.size <= 3 && deep.size == 2 * deep.padding + 1 && geometry.groups == 1 &&
         geometry.inputs() >= 8 && geometry.outputs() >= 8;
}

/// The size of the fewest parts of at most `most` that cover `length`.
constexpr int64_t even_part(int64_t length, int64_t most) { return divide_up(length, divide_up(length, most)); }

/// Numbers of tiles. Planes count through the whole batch.
struct TileCounts {
  int64_t planes, rows, columns;

  static constexpr int64_t kLargeFilter = 32768;

  static TileCounts of(const Volume& image) {
    return {image.batch * image.depth, divide_up(image.height, kTileSize), divide_up(image.width, kTileSize)};
  }

  /// The tiles of one chain. Small filters take short chains, since their work divides only by tiles.
  static TileCounts box_of(const ConvGeometry& geometry) {
    const bool is_small = geometry.window[0].size * geometry.inputs() * geometry.outputs() < kLargeFilter;
    return of(Volume::of(geometry.input_shape)).box(is_small ? 64 : kPartTerms);
  }

  /// A part of at most so many tiles.
  TileCounts box(int64_t most) const {
    const int64_t across = even_part(columns, std::min<int64_t>(most, 32)), down = even_part(rows, most / across);
    return {even_part(planes, most / (down * across)), down, across};
  }

  int64_t count() const { return planes * rows * columns; }
};

}  // namespace tapeline
