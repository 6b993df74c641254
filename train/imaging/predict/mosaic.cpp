#include "train/imaging/predict/mosaic.h"

#include <tapeline/parallel.h>

#include <cmath>
#include <numeric>

#include "train/imaging/data/orient.h"
#include "train/imaging/predict/tiling.h"

namespace tapeline {
namespace {

/// Smaller pieces sample an image better, but their seams make up more of what the model sees.
int64_t piece_side(int64_t size, int64_t side, int64_t stride, int dims) {
  if (side >= size) return side;
  const int64_t large_enough = dims == 2 ? 64 : 32, fewest = dims == 2 ? 4 : 3;
  const int64_t piece = std::max(round_up(std::max<int64_t>(16, 2 * stride), stride),
                                 std::min(round_up(large_enough, stride), side / fewest / stride * stride));
  return std::min(side, piece);
}

/// Calls `visit(z, y, values)` for each row of a piece inside the image.
template <class Visit>
void for_each_row(std::span<const float> values, const Extents& size, const Extents& start, const Extents& piece,
                  const Visit& visit) {
  const int64_t channels = std::ssize(values) / pixels_of(size);
  for (int64_t z = 0; z < std::min(piece[0], size[0]); ++z) {
    for (int64_t y = 0; y < std::min(piece[1], size[1]); ++y) {
      const int64_t first = ((start[0] + z) * size[1] + start[1] + y) * size[2] + start[2];
      visit(z, y, values.subspan(first * channels, std::min(piece[2], size[2]) * channels));
    }
  }
}

float or_zero(float value) { return std::isnan(value) ? 0 : value; }

Extents unravel(int64_t index, const Extents& counts) {
  return {index / (counts[1] * counts[2]), index / counts[2] % counts[1], index % counts[2]};
}

/// Sums over a piece: of squares, of values, and of squared steps between neighbours.
using Sums = std::array<double, 3>;

/// Sorts the pieces by their squares, and takes one from each of `count` equal runs: the one that keeps the sums of
/// those taken nearest to what they stand for. Even steps of rank alone would miss what the few brightest add.
std::vector<int64_t> choose_pieces(const std::vector<Sums>& sums, int64_t count) {
  const int64_t pieces = std::ssize(sums);
  std::vector<int64_t> ranked(pieces), chosen(count);
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::stable_sort(ranked, {}, [&](int64_t piece) { return sums[piece][0]; });
  Sums mean{}, spread{}, owed{};
  for (size_t k = 0; k < mean.size(); ++k) {
    for (const Sums& own : sums) mean[k] += own[k] / static_cast<double>(pieces);
    for (const Sums& own : sums) spread[k] += (own[k] - mean[k]) * (own[k] - mean[k]);
  }
  spread[2] += 1e-4 * spread[0];  // Steps that are slight beside the values must not decide.
  for (int64_t index = count; index-- > 0;) {
    const int64_t first = index * pieces / count;
    const auto run = std::span(ranked).subspan(first, std::max<int64_t>((index + 1) * pieces / count - first, 1));
    for (const int64_t piece : run) {
      for (size_t k = 0; k < owed.size(); ++k) owed[k] += sums[piece][k] / static_cast<double>(run.size());
    }
    chosen[index] = std::ranges::min(run, {}, [&](int64_t piece) {
      double miss = 0;
      for (size_t k = 0; k < owed.size(); ++k)
        miss += spread[k] > 0 ? (owed[k] - sums[piece][k]) * (owed[k] - sums[piece][k]) / spread[k] : 0;
      return miss;
    });
    for (size_t k = 0; k < owed.size(); ++k) owed[k] -= sums[chosen[index]][k];
  }
  return chosen;
}

}  // namespace

Shape mosaic_size(const Shape& size, Shape limit, const Shape& strides) {
  for (int axis = 0; axis < size.size(); ++axis)
    limit[axis] -= limit[axis] % piece_side(size[axis], limit[axis], strides[axis], size.size());
  return limit;
}

Shape choose_mosaic(const Shape& size, const Shape& strides, int64_t tile_pixels,
                    const std::function<bool(const Shape&)>& fits) {
  const int64_t least = size.size() == 2 ? 512 * 512 : 96 * 96 * 96;
  // A sixteenth more work, but in 3-D room for 27 pieces that are two strides long.
  const int64_t wanted = std::max(size.product() / 16, 216 * strides.product());
  int64_t pixels = std::clamp(wanted, least, std::max(least, tile_pixels));
  while (pixels > tile_pixels && !fits(cut_down(size, strides, pixels))) pixels = std::max(tile_pixels, pixels * 7 / 8);
  // Rounding down to whole pieces can leave room for one more along some axes.
  const Shape room = cut_down(size, strides, pixels), whole = cut_down(size, strides, INT64_MAX);
  Shape mosaic = mosaic_size(size, room, strides);
  for (int axis = 0; axis < size.size(); ++axis) {
    Shape longer = mosaic;
    while (longer[axis] < whole[axis] && mosaic_size(size, longer, strides)[axis] <= mosaic[axis])
      longer[axis] += strides[axis];
    longer = mosaic_size(size, longer, strides);
    if (longer.product() <= room.product()) mosaic = longer;
  }
  return mosaic;
}

std::vector<float> make_mosaic(std::span<const float> values, const Shape& size, const Shape& mosaic,
                               const Shape& strides) {
  const Extents whole = as_volume(size), sides = as_volume(mosaic), steps = as_volume(strides);
  Extents piece{}, cells{}, places{};
  for (int axis = 0; axis < 3; ++axis) {
    piece[axis] = piece_side(whole[axis], sides[axis], steps[axis], size.size());
    cells[axis] = divide_up(whole[axis], piece[axis]);
    places[axis] = sides[axis] / piece[axis];
  }
  const auto start_of = [&](int64_t cell) {
    Extents start = unravel(cell, cells);
    for (int axis = 0; axis < 3; ++axis)
      start[axis] = cells[axis] == 1 ? 0 : start[axis] * (whole[axis] - piece[axis]) / (cells[axis] - 1);
    return start;
  };

  const int64_t channels = std::ssize(values) / size.product(), count = places[0] * places[1] * places[2];
  std::vector<Sums> sums(pixels_of(cells));
  cpu::parallel_for(std::ssize(sums), [&](int64_t cell) {
    Sums own{};
    for_each_row(values, whole, start_of(cell), piece, [&](int64_t, int64_t, std::span<const float> row) {
      for (int64_t i = 0; i < std::ssize(row); ++i) {
        const double value = or_zero(row[i]), step = i < channels ? 0 : value - or_zero(row[i - channels]);
        own = {own[0] + value * value, own[1] + value, own[2] + step * step};
      }
    });
    sums[cell] = own;
  });

  const std::vector<int64_t> chosen = choose_pieces(sums, count);
  std::vector<float> result(mosaic.product() * channels);
  for (int64_t index = 0; index < count; ++index) {
    const Extents place = unravel(index, places);
    const int64_t cell = chosen[index];
    for_each_row(values, whole, start_of(cell), piece, [&](int64_t z, int64_t y, std::span<const float> row) {
      const int64_t first =
          ((place[0] * piece[0] + z) * sides[1] + place[1] * piece[1] + y) * sides[2] + place[2] * piece[2];
      std::ranges::transform(row, &result[first * channels], or_zero);
    });
  }
  return result;
}

}  // namespace tapeline
