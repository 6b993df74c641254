// Where the tiles of an image lie, and how much each counts at each pixel.
#pragma once

#include <tapeline/tensor.h>

#include <array>
#include <functional>
#include <vector>

namespace tapeline {

/// How far a model looks. It is measured on the weights at hand, so it holds for any model, whatever its ops.
struct ReceptiveField {
  /// In pixels along one axis: the farthest that a change of the input still moves the output noticeably.
  int64_t reach = 0;
  /// Whether it moves outputs at any distance, as through the statistics of instance and group norm. Then the extent of
  /// an input decides what the model makes of each part of it.
  bool is_global = false;
};

/// Runs `forward`, which takes and gives channels-last tensors, on two strips of noise that differ in their middle.
ReceptiveField measure_receptive_field(const std::function<Tensor(const Tensor&)>& forward, const Shape& strides,
                                       int axis, int64_t channels, const Device& device);

/// What a model asks of its tiles along one axis.
struct TileRule {
  int64_t stride = 1;
  /// How far the model looks to each side of a pixel. Tiles overlap by twice that, and are at least four times as long.
  int64_t reach = 0;
  /// A shorter image is padded to this length.
  int64_t least_size = 0;

  int64_t padded(int64_t size) const { return round_up(std::max(size, least_size), stride); }
};
/// One for each of the model's axes.
using TileRules = std::vector<TileRule>;

/// Overlapping tiles along one axis. They start at multiples of the model's stride, so that each pools the same pixels
/// together as the whole image would.
struct AxisTiles {
  /// `longest_side` is rounded up to a multiple of the stride, and to what the reach needs.
  AxisTiles(int64_t size, int64_t longest_side, const TileRule& rule = {});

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
TileGrid make_tile_grid(const Shape& size, const Shape& tile, const TileRules& rules);
Shape padded_size(Shape size, const TileRules& rules);

/// The padded image itself if that `fits`; else the tile that fits and whose copies have the fewest pixels together;
/// else a smaller one, down to the least that the rules allow. It asks `fits` only a few times, and takes it that a
/// tile with fewer pixels fits no worse.
Shape cheapest_tile(const Shape& size, const TileRules& rules, const std::function<bool(const Shape& tile)>& fits);

}  // namespace tapeline
