#pragma once

#include <vector>

#include "framework/cpu/stream.h"
#include "ops/kernels/winograd_order.h"

namespace tapeline::cpu {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

/// From 0 to `length` in parts of `size`, of which the last may be smaller.
struct Cut {
  int64_t length, size;

  int64_t count() const { return divide_up(length, size); }
  Range operator[](int64_t index) const { return {index * size, std::min(length, (index + 1) * size)}; }
};

/// 4x4 tiles of an image. Planes count through the whole batch.
struct TileBox {
  Range planes, rows, columns;

  int64_t tiles_per_plane() const { return rows.size() * columns.size(); }
  int64_t tiles() const { return planes.size() * tiles_per_plane(); }
};

/// How a convolution's tiles are shared out. Only the boxes of a weight's gradient bear on the bits.
struct WinogradTiling {
  enum class Sharing {
    /// Each thread takes strips of boxes of its own.
    Strips,
    /// The same, for one of the two gradients.
    StripsOfOneGradient,
    /// With large filters or very few boxes, all threads work on the same boxes, and divide their channels.
    Channels,
  };

  WinogradTiling(const ConvGeometry& geometry, bool backward);

  int64_t box_count() const;
  TileBox box(int64_t number) const;
  /// Runs of boxes, each of which is a subtree.
  std::vector<Range> strips() const;

  TileCounts all;
  /// A box is transformed, multiplied and transformed back while it is in the cache.
  TileCounts box_size{};
  bool has_depth_taps;
  /// Whether the transformed filters are small enough to keep. Otherwise each product transforms those that it needs.
  bool keeps_filters;
  Sharing sharing = Sharing::Channels;
};

// The algorithm as a whole, for geometries that `takes_winograd`.
void winograd_conv(const StreamCall& call, const ConvGeometry& geometry);
void winograd_conv_backward(const StreamCall& call, const ConvGeometry& geometry);

}  // namespace tapeline::cpu
