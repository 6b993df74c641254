#pragma once

#include <array>

#include "ops/kernels/winograd_order.h"

// F(4x4, 3x3): y = A'[(G w G') * (B' x B)]A.
namespace tapeline::cpu {

/// Matrices at equal distances: one for each of the 36 points, or for each of a filter's 9 taps.
struct Matrices {
  float* data;
  int64_t row_stride;
  int64_t matrix_stride;

  Matrices from(int64_t row, int64_t column = 0) const {
    return {data + row * row_stride + column, row_stride, matrix_stride};
  }
};

/// Some channels of the tiles along a few image rows.
template <class Pointer>
struct TileRow {
  std::array<Pointer, kPatchSize> rows;
  int64_t tiles;
  int64_t pixel_stride;
  int64_t first_channel;
  int64_t channels;
};

/// Image rows are read and written in whole vectors, so they need 16 values of room after their end.
struct WinogradTransforms {
  /// B' x B of the overlapping 6x6 patches along six image rows. Each patch becomes one row of `points`.
  void (*from_patches)(const TileRow<const float*>& image, Matrices points);
  /// A x A' of the 4x4 tiles along four image rows, for the weight gradient.
  void (*from_tiles)(const TileRow<const float*>& image, Matrices points);
  /// A' m A. A last, partial vector spills into the next pixel's first channels, so write those afterwards.
  void (*to_tiles)(Matrices points, const TileRow<float*>& image);
  /// G w G'. With `transpose`, the taps' matrices are columns x rows.
  void (*from_filters)(Matrices taps, bool transpose, int64_t rows, int64_t columns, Matrices points);
  /// G' m G.
  void (*to_filters)(Matrices points, int64_t rows, int64_t columns, Matrices taps);
};

const WinogradTransforms& winograd_transforms();

}  // namespace tapeline::cpu
