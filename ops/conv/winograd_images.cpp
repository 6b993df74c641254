#include "ops/conv/winograd_images.h"

namespace tapeline::cpu::winograd {
namespace {

/// The last panel first, as WinogradTransforms::to_tiles needs.
template <class Pointer, class Transform>
void for_each_panel(TileRow<Pointer> image, const PointBuffer& points, int64_t first, const Transform& transform) {
  for (int64_t end = image.pixel_stride; end > 0; end = image.first_channel) {
    image.first_channel = (end - 1) / points.panel_width() * points.panel_width();
    image.channels = end - image.first_channel;
    transform(image, points.from(first, image.first_channel));
  }
}

}  // namespace

Images::Images(const Problem& problem, Range columns)
    : problem_(problem),
      columns_(columns),
      pixels_(columns.size() * kTileSize),
      row_room_(round_up(pixels_ * problem.result.channels, kMaxLanes) + kMaxLanes),
      source_(problem.call, 0, 1, kPatchSize, columns.begin * kTileSize - problem.left, pixels_ + 2),
      writer_(problem.call, 0),
      result_rows_(kTileSize * row_room_) {
  if (problem.x_operand >= 0)
    x_.emplace(problem.call, problem.x_operand, 1, kTileSize, columns.begin * kTileSize, pixels_);
}

void Images::read_source(int64_t plane, int64_t tile_row, const PointBuffer& points, int64_t first) {
  const int64_t top = tile_row * kTileSize - problem_.top;
  for_each_panel(tile_row_of(source_, plane, {top, top + kPatchSize}, problem_.source.channels), points, first,
                 winograd_transforms().from_patches);
}

void Images::read_x(int64_t plane, int64_t tile_row, const PointBuffer& points, int64_t first) {
  const int64_t top = tile_row * kTileSize;
  for_each_panel(tile_row_of(*x_, plane, {top, top + kTileSize}, problem_.result.channels), points, first,
                 winograd_transforms().from_tiles);
}

void Images::write_result(int64_t plane, int64_t tile_row, const PointBuffer& points, int64_t first) {
  const Volume& result = problem_.result;
  const int64_t first_column = columns_.begin * kTileSize;
  const int64_t width = std::min(pixels_, result.width - first_column);
  const int64_t height = std::min(kTileSize, result.height - tile_row * kTileSize);
  const bool spills = width < pixels_ || result.channels % kMaxLanes != 0;
  const int64_t start =
      (plane * result.height + tile_row * kTileSize) * result.row_size() + first_column * result.channels;
  TileRow<float*> image{{}, columns_.size(), result.channels};
  for (int64_t i = 0; i < kTileSize; ++i) {
    float* spare = &result_rows_[i * row_room_];
    image.rows[i] = spills || i >= height ? spare : writer_.place(start + i * result.row_size(), spare);
  }
  for_each_panel(image, points, first,
                 [](const TileRow<float*>& part, Matrices panel) { winograd_transforms().to_tiles(panel, part); });
  for (int64_t i = 0; i < height; ++i)
    writer_.write(start + i * result.row_size(), width * result.channels, image.rows[i]);
}

void Images::announce(const StreamOperand& operand, int64_t plane, Range rows, Prefetcher& prefetcher) const {
  const Volume volume = Volume::of(operand.shape());
  const int64_t first_column = columns_.begin * kTileSize;
  const int64_t count = std::min(pixels_, volume.width - first_column) * volume.channels;
  rows = {std::max<int64_t>(rows.begin, 0), std::min(rows.end, volume.height)};
  const int64_t joined = count == volume.row_size() ? rows.size() : 1;
  for (int64_t row = rows.begin; row < rows.end && count > 0; row += joined) {
    const int64_t start = (plane * volume.height + row) * volume.row_size() + first_column * volume.channels;
    problem_.call.announce(operand, start, count * joined, prefetcher);
  }
}

TileRow<const float*> Images::tile_row_of(RowCache<float>& cache, int64_t plane, Range rows, int64_t channels) const {
  const int64_t depth = problem_.result.depth;
  TileRow<const float*> image{{}, columns_.size(), channels};
  for (int64_t i = 0; i < rows.size(); ++i) image.rows[i] = cache.row(plane / depth, plane % depth, rows.begin + i);
  return image;
}

}  // namespace tapeline::cpu::winograd
