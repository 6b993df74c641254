#include "train/imaging/predict/tiling.h"

namespace tapeline {
namespace {

/// What a tile of this side would overlap by, if it were long enough.
int64_t wanted_overlap(int64_t side, int64_t stride, TileOverlap overlap) {
  // No less than small tiles need, and no more than a UNet sees across a border.
  const int64_t wide = std::clamp<int64_t>(side / 4, 32, std::max<int64_t>(32, 12 * stride));
  // Trained UNets take little from further away than this.
  const int64_t narrow = std::clamp(side / 8, std::max<int64_t>(24, 3 * stride), std::max<int64_t>(32, 6 * stride));
  return round_up(overlap == TileOverlap::Wide ? wide : std::min(wide, narrow), stride);
}

int64_t overlap_of(int64_t side, int64_t stride, TileOverlap overlap) {
  return std::min(wanted_overlap(side, stride, overlap), side / 2 / stride * stride);
}

int64_t tile_count(int64_t padded, int64_t side, int64_t stride, TileOverlap overlap) {
  return 1 + divide_up(padded - side, side - overlap_of(side, stride, overlap));
}

/// Tiles of one stride could not overlap.
int64_t shortest_side(int64_t stride) { return round_up(std::max<int64_t>(2 * stride, 8), stride); }

Shape padded_size(Shape size, const Shape& strides) {
  std::ranges::transform(size, strides, size.begin(),
                         [](int64_t side, int64_t stride) { return round_up(side, stride); });
  return size;
}

struct Candidate {
  /// The pixels of all tiles together, and of one.
  int64_t work = 1;
  int64_t pixels = 1;
  Shape tile;
};

/// The tiles that no other beats in both work and size, from the padded image down to the smallest.
std::vector<Candidate> candidates(const Shape& padded, const Shape& strides, TileOverlap overlap) {
  std::vector<Candidate> best(1);
  for (int axis = 0; axis < padded.size(); ++axis) {
    const int64_t whole = padded[axis], stride = strides[axis];
    std::vector<Candidate> longer;
    for (int64_t side = std::min(shortest_side(stride), whole), fewest = INT64_MAX; side <= whole; side += stride) {
      const int64_t count = tile_count(whole, side, stride, overlap);
      // A sliver would seem cheap only because it is too thin for its overlap.
      if (count >= fewest || (count > 1 && side < 2 * wanted_overlap(side, stride, overlap))) continue;
      fewest = count;
      for (Candidate each : best) {
        each.tile.push_back(side);
        longer.push_back({each.work * count * side, each.pixels * side, each.tile});
      }
    }
    // Of equal tiles, the one with the shortest first axis wins, since the blend holds a layer of that depth.
    std::ranges::sort(longer, [](const Candidate& a, const Candidate& b) {
      if (a.work != b.work || a.pixels != b.pixels) return std::pair(a.work, a.pixels) < std::pair(b.work, b.pixels);
      return std::ranges::lexicographical_compare(a.tile, b.tile);
    });
    best.clear();
    for (const Candidate& each : longer) {
      if (best.empty() || each.pixels < best.back().pixels) best.push_back(each);
    }
  }
  return best;
}

}  // namespace

AxisTiles::AxisTiles(int64_t size, int64_t longest_side, int64_t stride, TileOverlap overlap) : size(size) {
  const int64_t padded = round_up(size, stride);
  side = std::min(padded, std::max(round_up(std::min(longest_side, padded), stride), shortest_side(stride)));
  const int64_t tiles = tile_count(padded, side, stride, overlap);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    starts.push_back(tile * ((padded - side) / stride) / std::max<int64_t>(tiles - 1, 1) * stride);
  }

  const auto weight_at = [this](int64_t offset) {
    const double distance = static_cast<double>(std::min(offset, side - 1 - offset)) + 0.5;
    return distance * distance * distance;
  };
  std::vector<double> totals(padded);
  for (const int64_t start : starts) {
    for (int64_t offset = 0; offset < side; ++offset) totals[start + offset] += weight_at(offset);
  }
  for (const int64_t start : starts) {
    std::vector<float>& shares = weights.emplace_back(side);
    for (int64_t offset = 0; offset < side; ++offset) shares[offset] = weight_at(offset) / totals[start + offset];
  }
}

TileGrid make_tile_grid(const Shape& size, const Shape& tile, const Shape& strides, TileOverlap overlap) {
  const auto along = [&](int axis) { return AxisTiles(size[axis], tile[axis], strides[axis], overlap); };
  return {along(0), size.size() == 3 ? along(1) : AxisTiles(1, 1, 1), along(size.size() - 1)};
}

Shape cheapest_tile(const Shape& size, const Shape& strides, TileOverlap overlap,
                    const std::function<bool(const Shape& tile)>& fits) {
  const Shape padded = padded_size(size, strides);
  if (fits(padded)) return padded;
  const std::vector<Candidate> all = candidates(padded, strides, overlap);
  Shape tile = all.back().tile;
  if (!fits(tile)) {
    const Shape smallest = cut_down(tile, strides, 0);
    while (tile != smallest && !fits(tile)) {
      for (int axis = 0; axis < tile.size(); ++axis) tile[axis] = std::max(smallest[axis], tile[axis] - strides[axis]);
    }
    return tile;
  }
  // Not `partition_point`: where `fits` breaks the order, the answer must not depend on the standard library.
  size_t too_large = 0, chosen = all.size() - 1;
  while (too_large + 1 < chosen) {
    const size_t middle = (too_large + chosen) / 2;
    (fits(all[middle].tile) ? chosen : too_large) = middle;
  }
  return all[chosen].tile;
}

Shape cut_down(const Shape& size, const Shape& strides, int64_t pixels) {
  Shape cut = padded_size(size, strides);
  while (cut.product() > pixels) {
    int axis = -1;
    for (int other = 0; other < cut.size(); ++other) {
      if (cut[other] > shortest_side(strides[other]) && (axis < 0 || cut[other] > cut[axis])) axis = other;
    }
    if (axis < 0) break;
    cut[axis] -= strides[axis];
  }
  return cut;
}

}  // namespace tapeline
