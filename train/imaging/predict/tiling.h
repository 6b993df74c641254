#pragma once

#include <tapeline/shape.h>

#include <array>
#include <functional>

namespace tapeline {

/// How far neighbouring tiles overlap. Wide is the rule of version 0.1.0, which its models and its `--tile` keep.
enum class TileOverlap { Narrow, Wide };

/// Overlapping tiles along one axis. They start at multiples of the model's stride, so that each pools the same pixels
/// together as the whole image would.
struct AxisTiles {
  /// `size` is padded, and `longest_side` rounded up, to a multiple of `stride`.
  AxisTiles(int64_t size, int64_t longest_side, int64_t stride, TileOverlap overlap = TileOverlap::Wide);

  /// Without padding.
  int64_t size;
  int64_t side;
  std::vector<int64_t> starts;
  /// For each tile, its share of each of its pixels. A pixel's shares sum to 1, and fade towards a tile's ends, where
  /// the model lacks context.
  std::vector<std::vector<float>> weights;

  int64_t count() const { return std::ssize(starts); }
  /// How much of a tile lies inside the image.
  int64_t extent(int64_t tile) const { return std::min(side, size - starts[tile]); }
};

/// Tiles are run a layer of the first axis at a time, so a picture's are those of a volume of [H, 1, W].
using TileGrid = std::array<AxisTiles, 3>;
using TileIndex = std::array<int64_t, 3>;

inline std::array<int64_t, 3> as_tiled(const Shape& size) {
  return {size[0], size.size() == 3 ? size[1] : 1, size.back()};
}
TileGrid make_tile_grid(const Shape& size, const Shape& tile, const Shape& strides,
                        TileOverlap overlap = TileOverlap::Wide);

/// The padded image itself if that `fits`; else the tile that fits and whose copies have the fewest pixels together;
/// else a smaller one with less overlap. It asks `fits` only a few times, and takes it that a tile with fewer pixels
/// fits no worse.
Shape cheapest_tile(const Shape& size, const Shape& strides, TileOverlap overlap,
                    const std::function<bool(const Shape& tile)>& fits);

/// The padded size, with its longest sides cut until it has at most `pixels`, or is the smallest tile.
Shape cut_down(const Shape& size, const Shape& strides, int64_t pixels);

}  // namespace tapeline
