#include "ops/kernels/cpu/conv/winograd_images.h"

namespace tapeline::cpu::winograd {
namespace {

/// The last panel first, as WinogradTransforms::to_tiles needs.
template <class Pointer, class Transform>
void for_each_panel(TileRow<Pointer> image, const Points& points, int64_t first, const Transform& transform) {
  for (int64_t end = image.pixel_stride; end > 0; end = image.first_channel) {
    image.first_channel = (end - 1) / points.layout.panel_width * points.layout.panel_width;
    image.channels = end - image.first_channel;
    transform(image, points.from(first, image.first_channel));
  }
}

/// The pixels of a box, and so many rows more above and below.
void announce(const StreamCall& call, const StreamOperand& operand, const TileBox& box, int64_t above, int64_t below,
              Prefetcher& prefetcher) {
  const Volume volume = Volume::of(operand.shape());
  const int64_t left = box.columns.begin * kTileSize, right = std::min(box.columns.end * kTileSize, volume.width);
  const int64_t top = std::max<int64_t>(box.rows.begin * kTileSize - above, 0);
  const int64_t bottom = std::min(box.rows.end * kTileSize + below, volume.height);
  for (int64_t plane = box.planes.begin; plane < box.planes.end && left < right && top < bottom; ++plane) {
    call.announce(operand,
                  {(plane * volume.height + top) * volume.width + left, right - left, bottom - top, volume.width},
                  prefetcher);
  }
}

}  // namespace

void Problem::announce_result(const TileBox& box, Prefetcher& prefetcher) const {
  announce(call, call.outputs[0], box, 0, 0, prefetcher);
}

void Problem::announce_inputs(const TileBox& box, const TileBox& next, Prefetcher& prefetcher) const {
  TileBox fresh{source_planes(next), next.rows, next.columns};
  if (shares_planes(box, next)) fresh.planes.begin = source_planes(box).end;
  const bool is_below = box.planes == next.planes && box.rows.end == next.rows.begin;
  announce(call, call.inputs[0], fresh, is_below ? top - 2 : top, 2 - top, prefetcher);
  if (x_operand >= 0) announce(call, call.inputs[x_operand], next, 0, 0, prefetcher);
}

void Problem::announce_filters(const float* weights, int64_t tap, Range sources, Range results,
                               Prefetcher& prefetcher) const {
  const Range rows = backward ? results : sources, columns = backward ? sources : results;
  const Matrices taps = filters(weights, tap).from(rows.begin, columns.begin);
  for (int64_t i = 0; i < 9; ++i) {
    prefetcher.add(taps.data + i * taps.matrix_stride, columns.size() * sizeof(float), rows.size(),
                   taps.row_stride * sizeof(float));
  }
}

Images::Images(const Problem& problem, Range columns)
    : problem_(problem),
      columns_(columns),
      pixels_(columns.size() * kTileSize),
      row_room_(round_up(pixels_ * problem.result.channels, kMaxLanes) + kMaxLanes) {}

void Images::read_source(int64_t plane, int64_t tile_row, const Points& points, int64_t first) {
  const int64_t top = tile_row * kTileSize - problem_.top;
  if (!source_)
    source_.emplace(problem_.call, 0, 1, kPatchSize, columns_.begin * kTileSize - problem_.left, pixels_ + 2);
  for_each_panel(tile_row_of(*source_, plane, {top, top + kPatchSize}, problem_.source.channels), points, first,
                 winograd_transforms().from_patches);
}

void Images::read_x(int64_t plane, int64_t tile_row, const Points& points, int64_t first) {
  const int64_t top = tile_row * kTileSize;
  if (!x_) x_.emplace(problem_.call, problem_.x_operand, 1, kTileSize, columns_.begin * kTileSize, pixels_);
  for_each_panel(tile_row_of(*x_, plane, {top, top + kTileSize}, problem_.result.channels), points, first,
                 winograd_transforms().from_tiles);
}

void Images::write_result(int64_t plane, int64_t tile_row, const Points& points, int64_t first) {
  if (!writer_) {
    writer_.emplace(problem_.call, 0);
    result_rows_.emplace(kTileSize * row_room_);
  }
  const Volume& result = problem_.result;
  const int64_t first_column = columns_.begin * kTileSize;
  const int64_t width = std::min(pixels_, result.width - first_column);
  const int64_t height = std::min(kTileSize, result.height - tile_row * kTileSize);
  const bool spills = width < pixels_ || result.channels % kMaxLanes != 0;
  const int64_t start =
      (plane * result.height + tile_row * kTileSize) * result.row_size() + first_column * result.channels;
  TileRow<float*> image{{}, columns_.size(), result.channels};
  for (int64_t i = 0; i < kTileSize; ++i) {
    float* spare = result_rows_->data() + i * row_room_;
    image.rows[i] = spills || i >= height ? spare : writer_->place(start + i * result.row_size(), spare);
  }
  for_each_panel(image, points, first,
                 [](const TileRow<float*>& part, Matrices panel) { winograd_transforms().to_tiles(panel, part); });
  for (int64_t i = 0; i < height; ++i)
    writer_->write(start + i * result.row_size(), width * result.channels, image.rows[i]);
}

TileRow<const float*> Images::tile_row_of(RowCache<float>& cache, int64_t plane, Range rows, int64_t channels) const {
  const int64_t depth = problem_.result.depth;
  TileRow<const float*> image{{}, columns_.size(), channels};
  for (int64_t i = 0; i < rows.size(); ++i) image.rows[i] = cache.row(plane / depth, plane % depth, rows.begin + i);
  return image;
}

}  // namespace tapeline::cpu::winograd
