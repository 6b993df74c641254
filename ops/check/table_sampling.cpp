// Cases for pooling with uneven windows, and for sampling at the points of a grid.

#include <cmath>

#include "ops/check/table_parts.h"

namespace tapeline::reference {
namespace {

/// Along a dimension of `from` pixels.
struct Windows {
  std::function<int64_t(int64_t from)> count;
  std::function<bool(int64_t from, int64_t window, int64_t pixel)> holds;
};

Windows adaptive_windows(int64_t to) {
  return {[to](int64_t) { return to; },
          [to](int64_t from, int64_t window, int64_t pixel) {
            return (pixel + 1) * to > window * from && pixel * to < (window + 1) * from;
          }};
}

/// Three taps, with a stride of 2, a padding of 1 and `ceil_mode`.
Windows ceil_windows(int64_t dilation) {
  return {[=](int64_t from) { return (from + 2 - 2 * dilation) / 2 + 1; },
          [=](int64_t, int64_t window, int64_t pixel) {
            const int64_t offset = pixel - (2 * window - 1);
            return offset == 0 || offset == dilation || offset == 2 * dilation;
          }};
}

enum class Pooling { Mean, Largest, PlaceOfLargest };

OpCase windows_case(const char* name, TensorFunction call, const Windows& windows, Pooling how,
                    const std::vector<Shape>& shapes = {{2, 3, 6, 7}}) {
  const auto reference = [=](A x) {
    const Shape& from = x[0].shape;
    Shape shape = from;
    for (int dim = 2; dim < shape.size(); ++dim) shape[dim] = windows.count(from[dim]);
    const Shape image = with(with(from, 0, 1), 1, 1);
    return generate(shape, [&](Index i) {
      double total = 0, count = 0, largest = -HUGE_VAL, place = 0;
      for_each_index(image, [&](Index j) {
        for (int dim = 2; dim < shape.size(); ++dim) {
          if (!windows.holds(from[dim], i[dim], j[dim])) return;
        }
        const double value = at(x[0], with(with(j, 0, i[0]), 1, i[1]));
        total += value;
        ++count;
        if (value > largest) place = static_cast<double>(position(image, j));
        largest = std::max(largest, value);
      });
      return how == Pooling::Mean ? total / count : how == Pooling::Largest ? largest : place;
    });
  };
  return {name, std::move(call), each_of(shapes), reference};
}

double padded_position(double position, double size, const GridSampleOptions& o) {
  const double low = o.align_corners ? 0 : -0.5, high = size - 1 - low;
  while (o.padding_mode == GridPadding::Reflection && (position < low || position > high))
    position = 2 * (position < low ? low : high) - position;
  return o.padding_mode == GridPadding::Zeros ? position : std::clamp(position, 0.0, size - 1);
}

/// How much one pixel counts for a point, along one dimension.
double pixel_share(double pixel, double coordinate, double size, const GridSampleOptions& o) {
  const double position = o.align_corners ? (coordinate + 1) / 2 * (size - 1) : ((coordinate + 1) * size - 1) / 2;
  if (o.mode == GridMode::Nearest) return std::nearbyint(padded_position(position, size, o)) == pixel ? 1 : 0;
  if (o.mode == GridMode::Bilinear) return std::max(0.0, 1 - std::abs(padded_position(position, size, o) - pixel));
  double share = 0;
  for (int offset = -1; offset <= 2; ++offset) {
    const double tap = std::floor(position) + offset, d = std::abs(position - tap);
    if (padded_position(tap, size, o) == pixel)
      share += d <= 1 ? 1.25 * d * d * d - 2.25 * d * d + 1 : -0.75 * (d - 1) * (d - 2) * (d - 2);
  }
  return share;
}

OpCase grid_case(const char* name, const GridSampleOptions& o,
                 const Sample& sample = inputs({{2, 3, 4, 5}, {2, 3, 7, 2}})) {
  return {name,
          [o](T x) { return grid_sample(x[0], x[1], o); },
          {sample},
          [o](A x) {
            const int dims = x[0].shape.size() - 2;
            Shape shape = x[0].shape;
            std::copy_n(x[1].shape.begin() + 1, dims, shape.begin() + 2);
            return generate(shape, [&](Index i) {
              Shape point = i;
              point.erase(1);
              point.push_back(0);
              double total = 0;
              for_each_index(with(with(x[0].shape, 0, 1), 1, 1), [&](Index j) {
                double term = at(x[0], with(with(j, 0, i[0]), 1, i[1]));
                for (int dim = 0; dim < dims; ++dim) {
                  term *= pixel_share(static_cast<double>(j[2 + dim]), at(x[1], with(point, dims + 1, dims - 1 - dim)),
                                      static_cast<double>(x[0].shape[2 + dim]), o);
                }
                total += term;
              });
              return total;
            });
          }};
}

}  // namespace

void add_sampling_cases(Table& table) {
  const auto mean_to = [](int64_t size) { return [size](T x) { return adaptive_avg_pool(x[0], {size}); }; };
  // clang-format off
  table.insert(table.end(), {
      windows_case("adaptive_avg_pool", mean_to(3), adaptive_windows(3), Pooling::Mean,
                   {{2, 3, 7, 11}, {1, 19, 2, 3}, {0, 2, 4, 4}}),
      windows_case("adaptive_avg_pool_global", mean_to(1), adaptive_windows(1), Pooling::Mean,
                   {{2, 3, 4, 5, 6}, {2, 3, 17}}),
      windows_case("adaptive_max_pool", [](T x) { return adaptive_max_pool(x[0], {3}).values; }, adaptive_windows(3),
                   Pooling::Largest, {{2, 3, 5, 7}, {2, 3, 6}}),
      windows_case("avg_pool_ceil", [](T x) { return avg_pool(x[0], {3}, {2}, {1}, true, false); }, ceil_windows(1),
                   Pooling::Mean),
      windows_case("max_pool_ceil", [](T x) { return max_pool(x[0], {3}, {2}, {1}, {1}, true); }, ceil_windows(1),
                   Pooling::Largest),
      windows_case("max_pool_dilated", [](T x) { return max_pool(x[0], {3}, {2}, {1}, {2}, true); }, ceil_windows(2),
                   Pooling::Largest),
      without_gradient(windows_case("max_pool_with_indices",
                                    [](T x) { return max_pool_with_indices(x[0], {3}, {2}, {1}, {1}, true).indices; },
                                    ceil_windows(1), Pooling::PlaceOfLargest)),
      {"max_unpool", [](T x) { return max_unpool(x[0], x[1], {2}); }, {{{{2, 3, 2, 3}}, {{2, 3, 2, 3}, 0, 23, DType::Int64}}},
       [](A x) {
         Array y{{2, 3, 4, 6}, std::vector<double>(144)};
         for (size_t i = 0; i < 36; ++i) y.values[i / 6 * 24 + static_cast<size_t>(x[1].values[i])] = x[0].values[i];
         return y;
       }},
      grid_case("grid_sample", {}),
      grid_case("grid_sample_3d", {.padding_mode = GridPadding::Border}, inputs({{1, 2, 3, 4, 5}, {1, 2, 3, 2, 3}})),
      grid_case("grid_sample_nearest", {GridMode::Nearest, GridPadding::Reflection}),
      grid_case("grid_sample_bicubic", {GridMode::Bicubic, GridPadding::Reflection, true}),
      {"affine_grid", [](T x) { return affine_grid(x[0], {2, 1, 3, 5}); }, each_of({{2, 2, 3}}), [](A x) {
         return generate({2, 3, 5, 2}, [&](Index i) {
           const auto entry = [&](int64_t column) { return at(x[0], {i[0], i[3], column}); };
           return entry(0) * static_cast<double>(2 * i[2] - 4) / 5 + entry(1) * static_cast<double>(2 * i[1] - 2) / 3 + entry(2);
         });
       }},
  });
  // clang-format on
}

}  // namespace tapeline::reference
