// Ops that weigh neighbours: products, convolutions, pooling and resizing.

#include <cmath>
#include <limits>

#include "ops/check/table_parts.h"

namespace tapeline::reference {
namespace {

Array product(Array a, Array b) {
  const bool row = a.shape.size() == 1, column = b.shape.size() == 1;
  if (row) a.shape.insert(0, 1);
  if (column) b.shape.push_back(1);
  Shape shape = broadcast(with(a.shape, a.shape.size() - 1, 1), with(b.shape, b.shape.size() - 2, 1));
  const int last = shape.size() - 1;
  Array result = generate(shape, [&](Index i) {
    double sum = 0;
    for (int64_t k = 0; k < a.shape.back(); ++k) sum += at(a, with(i, last, k)) * at(b, with(i, last - 1, k));
    return sum;
  });
  if (column) result.shape.erase(last);
  if (row) result.shape.erase(last - 1);
  return result;
}

Array linear_map(A x) {
  const Array matrix = generate({x[1].shape[1], x[1].shape[0]}, [&](Index i) { return at(x[1], {i[1], i[0]}); });
  const Array y = product(x[0], matrix);
  return generate(y.shape, [&](Index i) { return at(y, i) + at(x[2], i); });
}

/// A tap of the window at one of a convolution's results, and the input pixel under it. All are row-major positions.
struct Contact {
  int64_t result, tap, input;
};

std::vector<Contact> contacts(const Shape& results, const Shape& window, const Shape& input, const ConvOptions& o) {
  std::vector<Contact> found;
  for_each_index(results, [&](Index result) {
    for_each_index(window, [&](Index tap) {
      Shape source = tap;
      for (int d = 0; d < tap.size(); ++d) {
        source[d] = result[d] * entry(o.stride, d) + tap[d] * entry(o.dilation, d) - entry(o.padding, d);
        if (source[d] < 0 || source[d] >= input[d]) return;
      }
      found.push_back({position(results, result), position(window, tap), position(input, source)});
    });
  });
  return found;
}

Shape windowed_shape(Shape shape, const Shape& window, const ConvOptions& o, bool transposed = false) {
  for (int d = 0; d < window.size(); ++d) {
    const int64_t margin = (window[d] - 1) * entry(o.dilation, d) + 1 - 2 * entry(o.padding, d);
    shape[d + 2] = transposed ? (shape[d + 2] - 1) * entry(o.stride, d) + margin + entry(o.output_padding, d)
                              : (shape[d + 2] - margin) / entry(o.stride, d) + 1;
  }
  return shape;
}

Array convolution(A inputs, const ConvOptions& o, bool transposed) {
  const Array &x = inputs[0], &weight = inputs[1];
  const Shape window = weight.shape.from(2);
  const Shape shape = with(windowed_shape(x.shape, window, o, transposed), 1,
                           transposed ? weight.shape[1] * o.groups : weight.shape[0]);
  Array y = generate(shape, [&](Index i) { return inputs.size() > 2 ? inputs[2].values[i[1]] : 0; });
  const Shape from = x.shape.from(2), to = shape.from(2);
  std::vector<Contact> pairs = transposed ? contacts(from, window, to, o) : contacts(to, window, from, o);
  for (size_t i = 0; transposed && i < pairs.size(); ++i) std::swap(pairs[i].result, pairs[i].input);
  for_each_index({shape[0], weight.shape[0], weight.shape[1]}, [&](Index i) {
    const int64_t other = i[1] / (weight.shape[0] / o.groups) * weight.shape[1] + i[2];
    const double* source = &x.values[(i[0] * x.shape[1] + (transposed ? i[1] : other)) * from.product()];
    double* target = &y.values[(i[0] * shape[1] + (transposed ? other : i[1])) * to.product()];
    const double* taps = &weight.values[(i[1] * weight.shape[1] + i[2]) * window.product()];
    for (const Contact *c = pairs.data(), *end = c + pairs.size(); c < end; ++c)
      target[c->result] += taps[c->tap] * source[c->input];
  });
  return y;
}

OpCase conv_case(const std::string& name, const ConvOptions& o, std::vector<Sample> samples) {
  const bool transposed = name.starts_with("conv_transpose");
  return {
      .name = name,
      .call = [=](T x) { return (transposed ? conv_transpose : conv)(x[0], x[1], x.size() > 2 ? x[2] : Tensor(), o); },
      .samples = std::move(samples),
      .reference = [=](A x) { return convolution(x, o, transposed); },
      .library_kernels = true};
}

/// With a window of 3 in each dimension, and no bias.
Sample cubed(const Shape& input, int64_t outputs) {
  return inputs({input, with(with(Shape::filled(input.size(), 3), 0, outputs), 1, input[1])});
}

/// For large samples, whose 16-bit forms take no other path.
OpCase in_wide_dtypes(OpCase op) {
  op.dtypes = {DType::Float64, DType::Float32};
  return op;
}

std::vector<Sample> only_gradient_of(int input, std::vector<Sample> samples) {
  for (Sample& sample : samples) sample[1 - input].requires_grad = false;
  return samples;
}

OpCase pool_case(const std::string& name, const Shape& window, const ConvOptions& o, const std::vector<Shape>& shapes) {
  const bool is_max = name.starts_with("max");
  return {name,
          [=](T x) {
            return is_max ? max_pool(x[0], window, o.stride, o.padding) : avg_pool(x[0], window, o.stride, o.padding);
          },
          each_of(shapes),
          [=](A x) {
            const Shape shape = windowed_shape(x[0].shape, window, o), from = x[0].shape.from(2), to = shape.from(2);
            Array y{shape, std::vector(shape.product(), is_max ? -std::numeric_limits<double>::infinity() : 0.0)};
            for (const Contact& c : contacts(to, window, from, o)) {
              for (int64_t image = 0; image < shape[0] * shape[1]; ++image) {
                const double value = x[0].values[image * from.product() + c.input];
                double& result = y.values[image * to.product() + c.result];
                result = is_max ? std::max(result, value) : result + value / static_cast<double>(window.product());
              }
            }
            return y;
          }};
}

double filter(double distance, const UpsampleOptions& o) {
  const double x = std::abs(distance), a = o.antialias ? -0.5 : -0.75;
  if (o.mode == UpsampleMode::Linear) return x < 1 ? 1 - x : 0;
  return x <= 1 ? (a + 2) * x * x * x - (a + 3) * x * x + 1 : x < 2 ? a * (x - 1) * (x - 2) * (x - 2) : 0;
}

/// The weight of each input of an axis in one result.
std::vector<double> resizing_weights(int64_t inputs, double result, double ratio, const UpsampleOptions& o) {
  std::vector<double> weights(inputs);
  if (o.mode == UpsampleMode::Nearest || o.mode == UpsampleMode::NearestExact) {
    const float place =
        static_cast<float>(result + (o.mode == UpsampleMode::Nearest ? 0 : 0.5)) * static_cast<float>(ratio);
    weights[std::min(static_cast<int64_t>(place), inputs - 1)] = 1;
    return weights;
  }
  const double centre = o.align_corners && !o.antialias ? result * ratio : (result + 0.5) * ratio - 0.5;
  const int64_t margin = o.antialias ? 0 : 4;
  double total = 0;
  for (int64_t source = -margin; source < inputs + margin; ++source) {
    const double weight = filter((static_cast<double>(source) - centre) / (o.antialias ? std::max(ratio, 1.0) : 1), o);
    weights[std::clamp<int64_t>(source, 0, inputs - 1)] += weight;
    total += weight;
  }
  for (double& weight : weights) weight /= total;
  return weights;
}

Array resized(Array x, const UpsampleOptions& o) {
  for (int dim = 2; dim < x.shape.size(); ++dim) {
    const auto from = static_cast<double>(x.shape[dim]);
    const double factor = o.size.empty() ? o.scale_factor[(dim - 2) % o.scale_factor.size()] : 0;
    const double to = o.size.empty() ? std::floor(from * factor) : static_cast<double>(entry(o.size, dim - 2));
    const double ratio = o.align_corners  ? (to == 1 ? 0 : (from - 1) / (to - 1))
                         : o.size.empty() ? 1 / factor
                                          : from / to;
    std::vector<std::vector<double>> weights(static_cast<size_t>(to));
    for (size_t i = 0; i < weights.size(); ++i)
      weights[i] = resizing_weights(x.shape[dim], static_cast<double>(i), ratio, o);
    x = generate(with(x.shape, dim, static_cast<int64_t>(to)), [&](Index i) {
      double sum = 0;
      for (int64_t source = 0; source < x.shape[dim]; ++source) {
        if (const double weight = weights[i[dim]][source]; weight != 0) sum += weight * at(x, with(i, dim, source));
      }
      return sum;
    });
  }
  return x;
}

void add_upsample(Table& table, const std::string& name, const UpsampleOptions& mode) {
  const auto add = [&](const char* suffix, const Shape& size, double factor, const std::vector<Shape>& shapes) {
    UpsampleOptions o = mode;
    o.size = size;
    if (size.empty()) o.scale_factor = {factor};
    table.push_back({"upsample_" + name + suffix, [o](T x) { return upsample(x[0], o); }, each_of(shapes),
                     [o](A x) { return resized(x[0], o); }});
  };
  add("_to_size", {7}, 0, {{2, 3, 4}, {1, 2, 19, 1}, {2, 3, 3, 7, 10}, {0, 2, 3, 3}});
  add("_by_factor", {}, 1.7, {{2, 3, 5}, {2, 17, 9, 12}});
}

}  // namespace

void add_product_cases(Table& table) {
  table.push_back(
      {.name = "matmul",
       .call = [](T x) { return matmul(x[0], x[1]); },
       .samples = {inputs({{5, 7}, {7, 3}}), inputs({{53, 37}, {37, 70}}), inputs({{2, 1, 3, 4}, {3, 4, 5}}),
                   inputs({{2, 3, 4}, {4, 5}}), inputs({{4}, {2, 4, 3}}), inputs({{3, 4}, {4}}), inputs({{6}, {6}}),
                   inputs({{0, 3}, {3, 2}}), inputs({{2, 0}, {0, 3}})},
       .reference = [](A x) { return product(x[0], x[1]); },
       .library_kernels = true});
  table.push_back(
      {.name = "linear",
       .call = [](T x) { return linear(x[0], x[1], x[2]); },
       .samples = {inputs({{2, 3, 7}, {5, 7}, {5}}), inputs({{7}, {5, 7}, {5}}), inputs({{0, 7}, {5, 7}, {5}})},
       .reference = linear_map,
       .library_kernels = true});

  const std::vector<Sample> ranks{inputs({{2, 3, 11}, {5, 3, 3}, {5}}), inputs({{2, 3, 7, 9}, {19, 3, 3, 2}, {19}}),
                                  inputs({{2, 2, 5, 6, 7}, {3, 2, 2, 3, 3}}),
                                  inputs({{0, 2, 7, 7}, {3, 2, 3, 3}, {3}})};
  const std::vector<Sample> transposed_ranks{
      inputs({{2, 3, 6}, {3, 5, 3}, {5}}), inputs({{2, 17, 4, 5}, {17, 9, 2, 2}, {9}}),
      inputs({{2, 2, 3, 4, 5}, {2, 3, 2, 3, 3}}), inputs({{0, 2, 4, 4}, {2, 3, 3, 3}})};
  // Partial tiles, channels that fill no vector, and more channels than a vector.
  const std::vector<Sample> winograd{cubed({2, 8, 7, 9}, 9), cubed({1, 19, 8, 3}, 33), cubed({3, 16, 8, 12}, 16)};
  // 2-D and 3-D, with threads on strips of their own and together on one.
  const std::vector<Sample> regimes{cubed({3, 8, 30, 29}, 8), cubed({2, 8, 5, 6, 7}, 9), cubed({1, 90, 5, 6}, 100),
                                    cubed({2, 50, 3, 5, 4}, 70)};
  table.insert(
      table.end(),
      {
          conv_case("conv", {}, ranks),
          conv_case("conv_strided", {.stride = {2}, .padding = {1}}, ranks),
          conv_case("conv_dilated", {.stride = {3}, .padding = {4}, .dilation = {2}}, ranks),
          conv_case("conv_uneven", {.stride = {1, 2}, .padding = {2, 0}, .dilation = {2, 1}},
                    {inputs({{2, 9, 7, 11}, {10, 9, 3, 3}, {10}})}),
          conv_case("conv_grouped", {.padding = {1}, .groups = 3},
                    {inputs({{2, 6, 5, 7}, {9, 2, 3, 3}, {9}}), inputs({{2, 3, 9}, {3, 1, 4}}),
                     inputs({{1, 27, 3, 4, 5}, {51, 9, 1, 2, 3}})}),
          conv_case("conv_of_one_pixel", {},
                    {inputs({{2, 17, 9, 11}, {2, 17, 1, 1}, {2}}), inputs({{2, 70, 3, 4, 5}, {35, 70, 1, 1, 1}}),
                     inputs({{3, 4, 1}, {5, 4, 1}})}),
          conv_case("conv_of_few_channels", {.padding = {1}},
                    {cubed({2, 1, 41, 53}, 16), cubed({2, 16, 9, 11}, 3), cubed({1, 1, 6, 9, 11}, 8)}),
          conv_case("conv_transpose", {}, transposed_ranks),
          conv_case("conv_transpose_strided", {.stride = {2}}, transposed_ranks),
          conv_case("conv_transpose_dilated", {.stride = {3}, .padding = {1}, .dilation = {2}, .output_padding = {2}},
                    transposed_ranks),
          conv_case("conv_transpose_grouped", {.stride = {2, 1}, .groups = 2},
                    {inputs({{2, 4, 3, 5}, {4, 3, 3, 2}, {6}})}),
          conv_case("conv_transpose_winograd", {.padding = {1}}, {inputs({{2, 9, 6, 7}, {9, 17, 3, 3}, {17}})}),
          conv_case("conv_winograd_unpadded", {}, winograd),
          conv_case("conv_winograd", {.padding = {1}}, winograd),
          conv_case("conv_winograd_overpadded", {.padding = {2}}, winograd),
          conv_case("conv_winograd_uneven", {.padding = {1, 2, 0}}, {cubed({2, 8, 3, 5, 7}, 10)}),
          conv_case("conv_winograd_flat", {.padding = {0, 1, 1}}, {inputs({{2, 8, 3, 5, 7}, {10, 8, 1, 3, 3}, {10}})}),
          conv_case("conv_winograd_regimes", {.padding = {1}}, regimes),
          in_wide_dtypes(conv_case("conv_winograd_only_input", {.padding = {1}}, only_gradient_of(0, regimes))),
          in_wide_dtypes(conv_case("conv_winograd_only_weight", {.padding = {1}}, only_gradient_of(1, regimes))),
          // Wide, tall and many images; deep, thin and large volumes: several bands, strips and blocks.
          in_wide_dtypes(
              conv_case("conv_winograd_strips", {.padding = {1}},
                        {cubed({1, 8, 9, 413}, 8), cubed({1, 8, 301, 27}, 8), cubed({150, 8, 3, 5}, 8),
                         cubed({2, 8, 31, 9, 11}, 8), cubed({7, 8, 1, 5, 6}, 8), cubed({2, 8, 3, 30, 33}, 8)})),
          in_wide_dtypes(conv_case("conv_winograd_shared_blocks", {.padding = {1}},
                                   {cubed({1, 91, 1, 650}, 91), cubed({1, 91, 650, 1}, 91), cubed({170, 91, 1, 2}, 91),
                                    cubed({2, 53, 45, 1, 5}, 53)})),
      });
}

void add_resizing_cases(Table& table) {
  for (const std::string kind : {"max_pool", "avg_pool"}) {
    table.push_back(pool_case(kind + "_1d", {3}, {.stride = {2}, .padding = {1}}, {{2, 3, 11}, {1, 1, 1}, {0, 2, 4}}));
    table.push_back(pool_case(kind + "_2d", {2, 2}, {.stride = {2}}, {{2, 3, 7, 9}, {2, 19, 30, 41}}));
    table.push_back(pool_case(kind + "_overlapping", {3, 2}, {.stride = {1, 3}, .padding = {1, 0}}, {{2, 3, 5, 9}}));
    table.push_back(pool_case(kind + "_3d", {2, 3, 2}, {.stride = {2}, .padding = {1}}, {{2, 5, 5, 6, 7}}));
  }
  add_upsample(table, "nearest", {.mode = UpsampleMode::Nearest});
  add_upsample(table, "nearest_exact", {.mode = UpsampleMode::NearestExact});
  for (const UpsampleMode mode : {UpsampleMode::Linear, UpsampleMode::Cubic}) {
    const std::string name = mode == UpsampleMode::Linear ? "linear" : "cubic";
    add_upsample(table, name, {.mode = mode});
    add_upsample(table, name + "_aligned", {.mode = mode, .align_corners = true});
    add_upsample(table, name + "_antialiased", {.mode = mode, .antialias = true});
  }
}

}  // namespace tapeline::reference
