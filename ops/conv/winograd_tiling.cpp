#include "ops/conv/winograd_tiling.h"

#include "framework/base/layout.h"
#include "ops/conv/winograd_transforms.h"

namespace tapeline::cpu {
namespace {

// These order sums, so a change to them needs a new numerics version.

constexpr int64_t kCooperativeFilters = 32768;
constexpr int64_t kFewTiles = 256;
constexpr int64_t kCooperativeBlockTiles = 160;
constexpr int64_t kBlockBytes = 400'000;
constexpr int64_t kMinBlockTiles = 40;
constexpr int64_t kMaxBlockTiles = 64;
constexpr int64_t kMinStripTiles = 128;
constexpr int64_t kMinStripPlanes = 12;

}  // namespace

std::vector<Range> Range::split(int64_t most, int64_t unit) const {
  const int64_t units = divide_up(size(), unit);
  const int64_t count = divide_up(units, std::max<int64_t>(most / unit, 1));
  std::vector<Range> parts;
  for (int64_t i = 0; i < count; ++i) {
    parts.push_back(
        {begin + divide_up(units * i, count) * unit, std::min(end, begin + divide_up(units * (i + 1), count) * unit)});
  }
  return parts;
}

WinogradTiling::WinogradTiling(const Volume& result, int64_t source_channels, int64_t depth_taps,
                               bool with_weight_gradient) {
  const TileBox all{{0, result.batch * result.depth},
                    {0, divide_up(result.height, kTileSize)},
                    {0, divide_up(result.width, kTileSize)}};
  const int64_t tiles = all.planes.size() * all.tiles_per_plane();
  const int64_t filters = depth_taps * source_channels * result.channels;
  cooperative = filters >= kCooperativeFilters || (filters >= 8192 && tiles < kFewTiles);

  const int64_t tile_bytes = kPoints * sizeof(float) * (depth_taps * source_channels + result.channels);
  const int64_t block_tiles = cooperative
                                  ? kCooperativeBlockTiles
                                  : std::clamp<int64_t>(kBlockBytes / tile_bytes, kMinBlockTiles, kMaxBlockTiles);
  const std::vector<Range> bands = all.columns.split(block_tiles);
  block_columns = bands[0].size();
  block_rows = all.rows.split(block_tiles / block_columns)[0].size();
  block_planes =
      block_rows < all.rows.size() ? 1 : all.planes.split(block_tiles / (block_rows * block_columns))[0].size();

  // A strip's weight gradient costs a transform and a place in memory, so strips must not be too short.
  const int64_t strip_tiles =
      cooperative ? tiles : std::max<int64_t>(tiles / 64, with_weight_gradient ? kMinStripTiles : block_tiles);
  const int64_t strip_rows =
      depth_taps > 1 ? block_rows : std::clamp(strip_tiles / block_columns, block_rows, all.rows.size());
  const int64_t fitting_planes = strip_tiles / (strip_rows * block_columns);
  const int64_t strip_planes = depth_taps > 1 ? std::max<int64_t>(fitting_planes, kMinStripPlanes) : fitting_planes;
  for (const Range& planes : all.planes.split(strip_planes, block_planes)) {
    for (const Range& rows : all.rows.split(strip_rows, block_rows)) {
      for (const Range& columns : bands) strips.push_back({planes, rows, columns});
    }
  }
}

}  // namespace tapeline::cpu
