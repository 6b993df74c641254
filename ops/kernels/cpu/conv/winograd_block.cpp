#include "ops/kernels/cpu/conv/winograd_block.h"

namespace tapeline::cpu::winograd {
namespace {

Product product_for_each_point(Matrices a, bool transpose_a, Matrices b, Matrices c, Prefetcher& prefetcher) {
  return {.a_row_stride = transpose_a ? 1 : a.row_stride,
          .a_depth_stride = transpose_a ? a.row_stride : 1,
          .b_stride = b.row_stride,
          .c = c.data,
          .c_stride = c.row_stride,
          .batch = kPoints,
          .a_batch_stride = a.matrix_stride,
          .b_batch_stride = b.matrix_stride,
          .c_batch_stride = c.matrix_stride,
          .prefetcher = &prefetcher};
}

}  // namespace

Block::Layouts::Layouts(const Problem& problem, int64_t source_panel, int64_t result_panel)
    : slots(problem.tiling.box_size.planes + problem.depth_taps - 1),
      sources(slots * problem.tiling.box_size.rows * problem.tiling.box_size.columns, problem.source.channels,
              source_panel),
      results(problem.tiling.box_size.count(), problem.result.channels, result_panel) {}

Block::Block(const Problem& problem, const Layouts& layouts, float* memory)
    : problem_(problem),
      slots_(layouts.slots),
      sources_{layouts.sources, memory},
      results_{layouts.results, memory + layouts.sources.size} {}

void Block::move_to(const TileBox& box) {
  const Range needed = problem_.source_planes(box);
  const bool follows = problem_.shares_planes(box_, box);
  if (!follows) ring_start_ = needed.begin;
  new_source_planes_ = {follows ? new_source_planes_.end : needed.begin, needed.end};
  box_ = box;
}

int64_t Block::first_tile(const Images& images, int64_t row) const {
  return row % box_.rows.size() * box_.columns.size() + images.columns().begin - box_.columns.begin;
}

void Block::read_source(Images& images, Range rows) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t plane = new_source_planes_.begin + row / box_.rows.size();
    images.read_source(plane, box_.rows.begin + row % box_.rows.size(), sources_,
                       source_row(plane) + first_tile(images, row));
  }
}

void Block::read_x(Images& images, Range rows) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t plane = box_.planes.begin + row / box_.rows.size();
    images.read_x(plane, box_.rows.begin + row % box_.rows.size(), results_,
                  result_row(plane) + first_tile(images, row));
  }
}

void Block::write_result(Images& images, Range rows) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t plane = box_.planes.begin + row / box_.rows.size();
    images.write_result(plane, box_.rows.begin + row % box_.rows.size(), results_,
                        result_row(plane) + first_tile(images, row));
  }
}

/// Whether the rows of a later plane follow on from those of the first, for every tap.
bool Block::continues(int64_t first, int64_t plane, Range taps) const {
  for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
    const int64_t from = problem_.source_plane(first, tap);
    const int64_t to = problem_.source_plane(plane, tap);
    if ((from < 0) != (to < 0) || (from >= 0 && source_row(to) < source_row(from))) return false;
  }
  return true;
}

void Block::multiply_filters(Range tiles, Range taps, Range sources, Range results, Matrices filters, bool accumulate,
                             Prefetcher& prefetcher) const {
  Product product = product_for_each_point(sources_.from(), false, filters, results_.from(), prefetcher);
  product.columns = results.size();
  product.accumulate = accumulate;
  for (int64_t plane = box_.planes.begin, end = plane; plane < box_.planes.end; plane = end) {
    while (++end < box_.planes.end && continues(plane, end, taps)) {
    }
    const int64_t first = std::max(result_row(plane), tiles.begin);
    product.rows = std::min(result_row(end), tiles.end) - first;
    product.c = results_.from(first, results.begin).data;
    product.pieces.clear();
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      const int64_t source = problem_.source_plane(plane, tap);
      if (source < 0) continue;
      product.add(sources_.from(source_row(source) + first - result_row(plane), sources.begin).data,
                  filters.from((tap - taps.begin) * sources.size()).data, sources.size());
    }
    if (product.rows > 0 && !(accumulate && product.pieces.empty())) multiply(product);
  }
}

void Block::multiply_x(int64_t tap, Range sources, Range results, float* weight_gradient,
                       Prefetcher& prefetcher) const {
  const PointBuffer points(results.size(), sources.size());
  Product product = product_for_each_point(results_.from(), true, sources_.from(), points.from(), prefetcher);
  product.rows = results.size();
  product.columns = sources.size();
  for (int64_t plane = box_.planes.begin; plane < box_.planes.end; ++plane) {
    const int64_t source = problem_.source_plane(plane, tap);
    if (source < 0) continue;
    product.add(results_.from(result_row(plane), results.begin).data,
                sources_.from(source_row(source), sources.begin).data, box_.tiles_per_plane());
  }
  multiply(product);
  winograd_transforms().to_filters(points.from(), results.size(), sources.size(),
                                   problem_.filters(weight_gradient, tap).from(results.begin, sources.begin));
}

}  // namespace tapeline::cpu::winograd
