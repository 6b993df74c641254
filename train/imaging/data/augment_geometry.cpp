#include <tapeline/math.h>

#include <cmath>
#include <utility>

#include "train/imaging/data/augment.h"

namespace tapeline {
namespace {

using Index = Extents;
using Point = std::array<double, 3>;

/// The box of source pixels that a patch shows, and which way round.
struct Window {
  Index source{}, patch{};
  Index start{};                        ///< The source pixel at the patch's first.
  std::array<int, 3> axis = {0, 1, 2};  ///< The source axis along each of the patch's.
  Index direction = {1, 1, 1};
  Point pivot{};  ///< What turning and zooming leave in place.

  Index row_start(int64_t z, int64_t y) const {
    Index at = start;
    at[axis[0]] += direction[0] * z;
    at[axis[1]] += direction[1] * y;
    return at;
  }
  int64_t offset(const Index& at) const { return (at[0] * source[1] + at[1]) * source[2] + at[2]; }
};

Window place_window(const Example& example, const Shape& patch, const AugmentConfig& augment,
                    std::optional<int64_t> anchor, RandomStream& random) {
  Window w{as_volume(example.image.size), as_volume(patch)};
  int64_t turns = augment.rotate90 ? random.below(4) : 0;
  // A quarter turn would stretch things whose pixels are not square.
  const Point& lengths = example.applied.proportions;
  if (std::max(lengths[1], lengths[2]) > 1.2 * std::min(lengths[1], lengths[2])) turns &= 2;
  if (turns > 0) {
    if (turns != 2) w.axis = {0, 2, 1};
    w.direction = {1, turns <= 2 ? -1 : 1, turns >= 2 ? -1 : 1};
  }
  for (int i = 0; i < 3; ++i) {
    if ((augment.flip || (augment.flip_width && i == 2)) && random.below(2) == 1) w.direction[i] = -w.direction[i];
    const int a = w.axis[i];
    const int64_t extent = w.patch[i], slack = std::max<int64_t>(w.source[a] - extent, 0);
    int64_t first = random.below(slack + 1);
    w.pivot[a] = static_cast<double>(2 * first + std::min(extent, w.source[a]) - 1) / 2;
    if (anchor) {
      const int64_t at = *anchor / w.offset({a == 0, a == 1, a == 2}) % w.source[a];
      first = std::clamp<int64_t>(at - extent / 4 - random.below((extent + 1) / 2), 0, slack);
      w.pivot[a] = static_cast<double>(at);
    }
    w.start[a] = w.direction[i] > 0 ? first : first + extent - 1;
  }
  return w;
}

/// Copies whole rows, and pads where the window reaches past the far ends. With nothing to copy `from`, it writes 1.
template <class T>
void copy_window(const Window& w, const T* from, std::span<T> to, T padding) {
  const int64_t width = w.patch[2], channels = std::ssize(to) / (w.patch[0] * w.patch[1] * width);
  const int along = w.axis[2];
  const int64_t direction = w.direction[2], step = direction * channels * (along == 2 ? 1 : w.source[2]);
  const int64_t count = std::min(width, w.source[along]), skipped = direction > 0 ? 0 : width - count;
  for (int64_t row = 0; channels > 0 && row < w.patch[0] * w.patch[1]; ++row) {
    Index at = w.row_start(row / w.patch[1], row % w.patch[1]);
    at[along] += direction * skipped;
    const bool inside = at[0] < w.source[0] && at[1] < w.source[1] && at[2] < w.source[2];
    T* out = &to[row * width * channels];
    if (!inside || count < width) std::fill_n(out, width * channels, padding);
    if (!inside) continue;
    out += skipped * channels;
    if (from == nullptr) {
      std::fill_n(out, count, T{1});
      continue;
    }
    const T* in = from + w.offset(at) * channels;
    if (step == channels) {
      std::copy_n(in, count * channels, out);
    } else if (step == -1) {
      std::reverse_copy(in + 1 - count, in + 1, out);
    } else {
      for (int64_t c = 0; c < channels; ++c) {
        for (int64_t x = 0; x < count; ++x) out[x * channels + c] = in[x * step + c];
      }
    }
  }
}

/// The rows of a matrix that turns about each axis, and zooms, for pixels of these lengths.
std::array<Point, 3> random_matrix(const AugmentConfig& augment, int dims, const Point& lengths, RandomStream& random) {
  const double zoom = random_factor(augment.scale, random);
  std::array<Point, 3> m = {{{zoom, 0, 0}, {0, zoom, 0}, {0, 0, zoom}}};
  for (int axis = 0; axis < (dims == 3 ? 3 : 1); ++axis) {
    const double angle = random.uniform(-augment.rotate, augment.rotate) * math::kPi / 180;
    const double cos = math::cos(angle), sin = math::sin(angle);
    Point &u = m[(axis + 1) % 3], &v = m[(axis + 2) % 3];
    for (int j = 0; j < 3; ++j) v[j] = sin * std::exchange(u[j], cos * u[j] - sin * v[j]) + cos * v[j];
  }
  for (int i = 0; i < 9; ++i) m[i / 3][i % 3] *= lengths[i % 3] / lengths[i / 3];
  return m;
}

/// A smooth field of shifts over the patch, from random ones on a coarse grid.
class Bend {
 public:
  static constexpr int kNodes = 5;
  using Row = std::array<Point, kNodes>;

  /// `deviation` counts the shortest of the pixels' `lengths`. A 2-D patch stays within its slice.
  Bend(const Window& w, int dims, const Point& lengths, double deviation, RandomStream& random) {
    for (int i = 0; i < 3; ++i) {
      for (int64_t at = 0; at < w.patch[i]; ++at) {
        const double place = static_cast<double>(at * (kNodes - 1)) / static_cast<double>(w.patch[i]),
                     t = place - std::floor(place);
        knots_[i].push_back({static_cast<int>(place), t * t * (3 - 2 * t)});
      }
    }
    for (int node = 0; deviation > 0 && node < (w.patch[0] > 1 ? kNodes : 1) * kNodes * kNodes; ++node) {
      for (int a = 0; a < 3; ++a)
        grid_[node / kNodes][node % kNodes][a] =
            w.source[a] > 1 && a >= 3 - dims ? deviation / lengths[a] * random.normal() : 0;
    }
  }

  Row row(int64_t z, int64_t y) const {
    const Knot &kz = knots_[0][z], &ky = knots_[1][y];
    const Row* near = &grid_[kz.node * kNodes + ky.node];
    Row result;
    for (int x = 0; x < kNodes; ++x) {
      result[x] =
          mix(mix(near[0][x], near[1][x], ky.weight), mix(near[kNodes][x], near[kNodes + 1][x], ky.weight), kz.weight);
    }
    return result;
  }
  Point at(const Row& row, int64_t x) const {
    const Knot& knot = knots_[2][x];
    return mix(row[knot.node], row[knot.node + 1], knot.weight);
  }

 private:
  struct Knot {
    int node;
    double weight;  ///< Of the next node.
  };
  static Point mix(const Point& a, const Point& b, double t) {
    return {a[0] + t * (b[0] - a[0]), a[1] + t * (b[1] - a[1]), a[2] + t * (b[2] - a[2])};
  }

  std::array<std::vector<Knot>, 3> knots_;
  std::array<Row, kNodes * kNodes> grid_{};
};

/// The source pixels around a point.
struct Taps {
  Index low{}, step{}, nearest{};
  std::array<float, 3> weight{};

  /// False outside the source.
  bool find(const Point& point, const Window& w) {
    for (int a = 0; a < 3; ++a) {
      const auto last = static_cast<double>(w.source[a] - 1);
      if (point[a] < -0.5 || point[a] > last + 0.5) return false;
      const double at = std::clamp(point[a], 0.0, last);
      low[a] = static_cast<int64_t>(at);
      weight[a] = static_cast<float>(at - static_cast<double>(low[a]));
      step[a] = weight[a] > 0 ? w.offset({a == 0, a == 1, a == 2}) : 0;
      nearest[a] = low[a] + (weight[a] >= 0.5F ? 1 : 0);
    }
    return true;
  }

  void interpolate(const Window& w, const float* from, int64_t channels, float* to) const {
    const auto line = [&](const float* p) { return p[0] + weight[2] * (p[step[2] * channels] - p[0]); };
    const auto plane = [&](const float* p) { return line(p) + weight[1] * (line(p + step[1] * channels) - line(p)); };
    for (int64_t c = 0; c < channels; ++c) {
      const float* p = from + w.offset(low) * channels + c;
      const float front = plane(p);
      to[c] = step[0] == 0 ? front : front + weight[0] * (plane(p + step[0] * channels) - front);
    }
  }
};

bool draws_warp(const AugmentConfig& augment, RandomStream& random) {
  const bool warps = augment.rotate > 0 || augment.scale > 0 || augment.elastic > 0;
  return warps && (augment.warp_share == 1 || random.uniform(0, 1) < augment.warp_share);
}

void warp_window(const Window& w, const Example& example, const AugmentConfig& augment, RandomStream& random,
                 const Patch& patch) {
  const std::array<Point, 3> matrix = random_matrix(augment, patch.size.size(), example.applied.proportions, random);
  const Bend bend(w, patch.size.size(), example.applied.proportions, augment.elastic, random);
  std::ranges::fill(patch.image, 0);
  std::ranges::fill(patch.labels, kIgnoredLabel);
  std::ranges::fill(patch.targets, 0);
  std::ranges::fill(patch.inside, 0);
  const int64_t channels = example.image.channels, target_channels = std::ssize(patch.targets) / patch.size.product();
  for (int64_t row = 0; row < w.patch[0] * w.patch[1]; ++row) {
    const int64_t z = row / w.patch[1], y = row % w.patch[1];
    const Index first = w.row_start(z, y);
    const Bend::Row shifts = bend.row(z, y);
    Point start = w.pivot, step{};
    for (int a = 0; a < 3; ++a) {
      for (int b = 0; b < 3; ++b) start[a] += matrix[a][b] * (static_cast<double>(first[b]) - w.pivot[b]);
      step[a] = matrix[a][w.axis[2]] * static_cast<double>(w.direction[2]);
    }
    for (int64_t x = 0, out = row * w.patch[2]; x < w.patch[2]; ++x, ++out) {
      Point point = augment.elastic > 0 ? bend.at(shifts, x) : Point();
      for (int a = 0; a < 3; ++a) point[a] += start[a] + step[a] * static_cast<double>(x);
      Taps taps;
      if (!taps.find(point, w)) continue;
      patch.inside[out] = 1;
      taps.interpolate(w, example.image.values.data(), channels, &patch.image[out * channels]);
      if (target_channels > 0) {
        taps.interpolate(w, example.targets.data(), target_channels, &patch.targets[out * target_channels]);
      } else {
        patch.labels[out] = example.labels[w.offset(taps.nearest)];
      }
    }
  }
}

}  // namespace

void cut_patch(const Example& example, const AugmentConfig& augment, std::optional<int64_t> anchor,
               RandomStream& random, const Patch& patch) {
  const Window window = place_window(example, patch.size, augment, anchor, random);
  if (draws_warp(augment, random)) return warp_window(window, example, augment, random, patch);
  copy_window(window, example.image.values.data(), patch.image, 0.0F);
  copy_window(window, example.labels.data(), patch.labels, kIgnoredLabel);
  copy_window(window, example.targets.data(), patch.targets, 0.0F);
  copy_window<uint8_t>(window, nullptr, patch.inside, 0);
}

}  // namespace tapeline
