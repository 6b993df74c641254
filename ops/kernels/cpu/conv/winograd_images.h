#pragma once

#include <tapeline/kernels.h>

#include <optional>

#include "ops/kernels/cpu/conv/winograd_tiling.h"
#include "ops/kernels/cpu/conv/winograd_transforms.h"
#include "ops/kernels/cpu/product.h"
#include "ops/kernels/cpu/row_cache.h"

namespace tapeline::cpu::winograd {

/// One matrix for each point. Its columns lie in panels of their own, so that work on one panel streams through memory.
struct PointLayout {
  PointLayout(int64_t rows, int64_t columns, int64_t width)
      : panel_width(width),
        row_stride(padded_stride(std::min(columns, width))),
        // An odd number of cache lines, so that the points of one tile fall into different sets.
        matrix_stride(rows == 0 ? 0 : (rows * row_stride / kMaxLanes | 1) * kMaxLanes),
        size(divide_up(columns, width) * kPoints * matrix_stride) {}

  int64_t panel_width, row_stride, matrix_stride, size;
};

struct Points {
  PointLayout layout;
  float* data;

  /// Up to the end of the column's panel.
  Matrices from(int64_t row = 0, int64_t column = 0) const {
    const Matrices panel{data + column / layout.panel_width * kPoints * layout.matrix_stride, layout.row_stride,
                         layout.matrix_stride};
    return panel.from(row, column % layout.panel_width);
  }
};

/// One panel, with its memory.
class PointBuffer : public Points {
 public:
  PointBuffer(int64_t rows, int64_t columns) : Points{{rows, columns, columns}, nullptr}, memory_(layout.size) {
    data = memory_.data();
  }

 private:
  Scratch<float> memory_;
};

/// Forward and backward are one computation: a source is correlated with filters into a result. Backward, the source is
/// y's gradient and the filters are flipped and transposed. The weight gradient is then the product of the transformed
/// source, which is there already, with the transformed tiles of the forward pass's input x.
struct Problem {
  Problem(const StreamCall& stream_call, const ConvGeometry& geometry, bool is_backward)
      : call(stream_call),
        backward(is_backward),
        source(Volume::of(backward ? geometry.output_shape : geometry.input_shape)),
        result(Volume::of(backward ? geometry.input_shape : geometry.output_shape)),
        depth_taps(geometry.window[0].size),
        top(backward ? 2 - geometry.window[1].padding : geometry.window[1].padding),
        left(backward ? 2 - geometry.window[2].padding : geometry.window[2].padding),
        x_operand(backward ? ConvBackwardOperands(geometry).input : -1),
        tiling(geometry, backward) {}

  /// The 9 matrices of a depth tap, in a tensor of the weight's shape, and in the order in which the source meets them.
  Matrices filters(const float* weights, int64_t tap) const {
    const int64_t size = source.channels * result.channels;
    auto* data = const_cast<float*>(weights);
    if (backward) return {data + ((depth_taps - tap) * 9 - 1) * size, source.channels, -size};
    return {data + tap * 9 * size, result.channels, size};
  }

  void transform_filters(const float* weights, int64_t tap, Range sources, Range results, Matrices points) const {
    const Matrices all = filters(weights, tap);
    winograd_transforms().from_filters(
        backward ? all.from(results.begin, sources.begin) : all.from(sources.begin, results.begin), backward,
        sources.size(), results.size(), points);
  }

  /// The source plane that a tap of a result plane reads, or -1.
  int64_t source_plane(int64_t plane, int64_t tap) const {
    const int64_t depth = plane % result.depth + tap - depth_taps / 2;
    return depth >= 0 && depth < result.depth ? plane + tap - depth_taps / 2 : -1;
  }

  Range source_planes(const TileBox& box) const {
    const int64_t halo = depth_taps / 2;
    return {std::max(box.planes.begin - halo, box.planes.begin / result.depth * result.depth),
            std::min(box.planes.end + halo, round_up(box.planes.end, result.depth))};
  }

  bool shares_planes(const TileBox& box, const TileBox& next) const {
    return depth_taps > 1 && box.planes.end == next.planes.begin && box.rows == next.rows &&
           box.columns == next.columns;
  }

  // These ask the prefetcher for memory that will be needed after a product.
  void announce_result(const TileBox& box, Prefetcher& prefetcher) const;
  void announce_inputs(const TileBox& box, const TileBox& next, Prefetcher& prefetcher) const;
  void announce_filters(const float* weights, int64_t tap, Range sources, Range results, Prefetcher& prefetcher) const;

  const StreamCall& call;
  bool backward;
  Volume source, result;
  int64_t depth_taps;
  /// The source's padding.
  int64_t top, left;
  /// The number of the kernel's input that is x, if the weight gradient is wanted. Otherwise -1.
  int x_operand;
  WinogradTiling tiling;
};

/// Transforms some columns of tiles to their 36 points, and back. Each thread has its own.
/// Each function handles one row of tiles, whose points are the rows of a buffer from `first` on.
class Images {
 public:
  Images(const Problem& problem, Range columns);

  Range columns() const { return columns_; }

  void read_source(int64_t plane, int64_t tile_row, const Points& points, int64_t first);
  void read_x(int64_t plane, int64_t tile_row, const Points& points, int64_t first);
  void write_result(int64_t plane, int64_t tile_row, const Points& points, int64_t first);

 private:
  TileRow<const float*> tile_row_of(RowCache<float>& cache, int64_t plane, Range rows, int64_t channels) const;

  const Problem& problem_;
  Range columns_;
  int64_t pixels_;
  int64_t row_room_;
  /// Made when they are first needed, since a short task may need only one.
  std::optional<RowCache<float>> source_, x_;
  std::optional<Writer<float>> writer_;
  std::optional<Scratch<float>> result_rows_;
};

}  // namespace tapeline::cpu::winograd
