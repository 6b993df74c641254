#pragma once

#include <cstdint>

namespace tapeline::cpu {

/// Pixels of `channels` values each, of which one side takes every `step`th.
struct PixelRun {
  int64_t pixels;
  int64_t channels;
  int64_t step;
};

/// The vector loops of the kernels that work row by row.
template <class T>
struct RowLoops {
  /// result = the sum of weights[i] * rows[i], as one chain in order, from zero.
  void (*blend_rows)(T* result, const T* const* rows, const T* weights, int64_t row_count, int64_t count);
  /// Pixel p of the result blends the pixels sources[starts[p] ... starts[p + 1]) of the row in the same way.
  void (*blend_pixels)(T* result, const T* row, const int32_t* starts, const int32_t* sources, const T* weights,
                       int64_t pixels, int64_t channels);
  /// Where a candidate is larger than the best so far, or NaN, it replaces that, and `tap` the chosen one.
  void (*keep_larger)(T* best, T* chosen, const T* candidates, T tap, PixelRun run);
  /// Adds the gradients whose chosen tap is `tap`.
  void (*add_chosen)(T* totals, const T* gradients, const T* chosen, T tap, PixelRun run);
  /// The sum of numeric::digest_share.
  uint64_t (*digest)(const T* values, int64_t first_index, int64_t index_step, int64_t count);
};

template <class T>
const RowLoops<T>& row_loops();

/// Four values for each Philox block.
void fill_uniform(float* values, uint64_t key, int64_t first_block, int64_t blocks);

}  // namespace tapeline::cpu
