// Max pooling, with the places of its maxima, and unpooling. All of it works on [N, ..., C].

#include <numeric>

#include "ops/define.h"

namespace tapeline {
namespace {

extern const Op& kMaxPool;
extern const Op& kMaxPoolBackward;

Window max_window(const Tensor& x, const Options& options) {
  const std::string_view op = OpScope::label().name;
  const Window window = Window::over(op, x.shape(), options);
  for (const WindowAxis& axis : window) {
    TAPELINE_CHECK(2 * axis.padding <= axis.span(), "{}: the padding {} is more than half the window {}", op,
                   axis.padding, axis.span());
  }
  return window;
}

/// Which pixel of its image each tap is, in row-major order.
Tensor places_of(const Tensor& taps, const Window& window) {
  const DType exact =
      exact_dtype(DType::Float32, 2 * std::max(window[0].input * window[1].input * window[2].input, window.taps()));
  Tensor rest = taps.to(exact), places = zeros({}, exact, taps.device());
  Shape along{-1, 1};
  for (int64_t axis = 2, step = 1; along.size() < taps.dim(); step *= window[axis--].input, along.push_back(1)) {
    const WindowAxis& own = window[axis];
    const Tensor outer = floor(rest / own.size), outputs = arange(own.output, exact, taps.device()).reshape(along);
    places = places + (rest - outer * own.size + (outputs * own.stride - own.padding)) * step;
    rest = outer;
  }
  return places.to(DType::Int64);
}

Tensor values_at(const Tensor& x, const Tensor& places) {
  return gather(x.flatten(1, -2), 1, places.flatten(1, -2)).reshape(places.shape());
}

Tensor spread_to_maxima(const Tensor& gradient, const Tensor& taps, const Shape& input, const Window& window) {
  Tensor result = launch(kMaxPoolBackward, {gradient, taps}, {{input, gradient.dtype()}}, Attributes(window))[0];
  record_gradient(result, {gradient}, {taps}, [window](const Tensor& g, const auto& saved, const auto&) {
    return std::vector{values_at(g, places_of(saved[0], window))};
  });
  return result;
}

/// The maxima and their taps, by the kernel.
std::vector<Tensor> run_max_pool(const Tensor& x, const Window& window) {
  const Shape shape = window.output_shape(x.shape());
  const DType tap_dtype = window.taps() <= INT16_MAX ? DType::Int16 : DType::Float32;
  std::vector<Tensor> results = launch(kMaxPool, {x}, {{shape, x.dtype()}, {shape, tap_dtype}}, Attributes(window));
  record_gradient(results[0], {x}, {results[1]},
                  [from = x.shape(), window](const Tensor& g, const auto& saved, const auto&) {
                    return std::vector{spread_to_maxima(g, saved[0], from, window)};
                  });
  return results;
}

/// For windows that the kernel cannot slide, one axis at a time. `sources` gives the pixels of one output's window.
std::vector<Tensor> maxima_among(const Tensor& x, const Shape& outputs,
                                 const std::function<std::vector<int64_t>(int dim, int64_t output)>& sources) {
  Shape image = x.shape().from(1);
  image.back() = 1;
  Tensor values = x.detach(),
         places = arange(image.product(), DType::Int64, x.device()).reshape(image).expand(x.shape());
  for (int dim = x.dim() - 2; dim > 0; --dim) {
    std::vector<std::vector<int64_t>> lists;
    for (int64_t output = 0; output < outputs[dim - 1]; ++output) lists.push_back(sources(dim, output));
    const auto widest = std::ssize(std::ranges::max(lists, {}, [](const auto& list) { return list.size(); }));
    std::vector<int64_t> table;
    for (const std::vector<int64_t>& list : lists) {
      TAPELINE_CHECK(!list.empty(), "{}: a window lies wholly in the padding", OpScope::label().name);
      for (int64_t i = 0; i < widest; ++i) table.push_back(list[std::min(i, std::ssize(list) - 1)]);
    }
    Shape shape = values.shape();
    shape[dim] = widest;
    shape.insert(dim, outputs[dim - 1]);
    const Tensor chosen = Tensor::from(table, {std::ssize(table)}, x.device());
    const auto windows = [&](const Tensor& of) { return index_select(of, dim, chosen).reshape(shape); };
    const Tensor candidates = windows(values), best = argmax(candidates, dim + 1, true);
    values = gather(candidates, dim + 1, best).squeeze(dim + 1);
    places = gather(windows(places), dim + 1, best).squeeze(dim + 1);
  }
  return {channels_to_front(values_at(x, places)), channels_to_front(places)};
}

bool is_dilated(const Window& window) {
  return std::ranges::any_of(window, [](const WindowAxis& axis) { return axis.dilation > 1; });
}

std::vector<Tensor> maxima_and_places(Inputs inputs, const Options& options) {
  const Tensor x = channels_to_end(OpScope::label().name, inputs[0]);
  const Window window = max_window(x, options);
  if (!is_dilated(window)) {
    const std::vector<Tensor> results = run_max_pool(x, window);
    return {channels_to_front(results[0]), channels_to_front(places_of(results[1], window))};
  }
  return maxima_among(x, spatial_sizes(window.output_shape(x.shape())), [&](int dim, int64_t output) {
    const WindowAxis& axis = window[dim + 4 - x.dim()];
    std::vector<int64_t> pixels;
    for (int64_t tap = 0; tap < axis.size; ++tap) {
      if (const int64_t pixel = axis.input_index(output, tap); pixel >= 0 && pixel < axis.input)
        pixels.push_back(pixel);
    }
    return pixels;
  });
}

Tensor maxima_of(Inputs inputs, const Options& options) {
  const Tensor x = channels_to_end("max_pool", inputs[0]);
  const Window window = max_window(x, options);
  return is_dilated(window) ? maxima_and_places(inputs, options)[0] : channels_to_front(run_max_pool(x, window)[0]);
}

std::vector<Tensor> adaptive_maxima(Inputs inputs, const Options& options) {
  const Tensor x = channels_to_end("adaptive_max_pool", inputs[0]);
  const Shape from = spatial_sizes(x.shape());
  const Shape size = for_each_dim("adaptive_max_pool", "size", options.integers("size"), from.size());
  TAPELINE_CHECK(std::ranges::min(size) > 0 && from.product() > 0, "adaptive_max_pool: cannot bring {} to the size {}",
                 to_string(inputs[0].shape()), to_string(size));
  Shape window;
  for (int dim = 0; dim < from.size(); ++dim) window.push_back(from[dim] / size[dim]);
  if (window.product() * size.product() == from.product()) return maxima_and_places(inputs, pooling_options(window));
  return maxima_among(x, size, [&](int dim, int64_t output) {
    const int64_t first = output * from[dim - 1] / size[dim - 1];
    std::vector<int64_t> pixels(divide_up((output + 1) * from[dim - 1], size[dim - 1]) - first);
    std::iota(pixels.begin(), pixels.end(), first);
    return pixels;
  });
}

/// From the result's gradient and x, the gradient of x.
Tensor input_gradient(Inputs inputs, const Options& options) {
  const Tensor x = channels_to_end("max_pool_backward", inputs[1]).detach();
  const Window window = max_window(x, options);
  const Tensor gradient = channels_to_end("max_pool_backward", inputs[0]), taps = run_max_pool(x, window)[1];
  TAPELINE_CHECK(gradient.shape() == taps.shape(), "max_pool_backward: the gradient {} is not that of the result",
                 to_string(inputs[0].shape()));
  return channels_to_front(spread_to_maxima(gradient, taps, x.shape(), window));
}

Tensor unpooled(Inputs inputs, const Options& options) {
  const Tensor x = channels_to_end("max_unpool", inputs[0]);
  TAPELINE_CHECK(inputs[1].shape() == inputs[0].shape(), "max_unpool: the indices {} do not go with the input {}",
                 to_string(inputs[1].shape()), to_string(inputs[0].shape()));
  Shape shape = x.shape();
  for (int dim = 0; dim < x.dim() - 2; ++dim) {
    const auto value = [&](const char* name, int64_t otherwise = 0) {
      const Shape given = options.integers(name);
      return given.empty() ? otherwise : for_each_dim("max_unpool", name, given, x.dim() - 2)[dim];
    };
    const int64_t window = value("window");
    shape[dim + 1] =
        value("output_size", (shape[dim + 1] - 1) * value("stride", window) - 2 * value("padding") + window);
  }
  const Tensor places = inputs[1].movedim(1, -1).flatten(1, -2);
  const Tensor empty = zeros(shape, x.dtype(), x.device()).flatten(1, -2);
  return channels_to_front(scatter(empty, 1, places, x.flatten(1, -2)).reshape(shape));
}

Options max_options(const Shape& window = {2}, const Shape& stride = {}, const Shape& padding = {0},
                    const Shape& dilation = {1}, bool ceil_mode = false) {
  return pooling_options(window, stride, padding, {{"dilation", dilation}, {"ceil_mode", ceil_mode}});
}

const Op& kMaxPool = define_op({.name = "max_pool", .options = max_options()}, maxima_of);
const Op& kMaxPoolWithIndices =
    define_op({.name = "max_pool_with_indices", .options = max_options(), .composition = maxima_and_places});
const Op& kAdaptiveMaxPool =
    define_op({.name = "adaptive_max_pool", .options = {{"size", Shape{1}}}, .composition = adaptive_maxima});
const Op& kMaxPoolBackward =
    define_op({.name = "max_pool_backward", .arity = 2, .options = pooling_options()}, input_gradient);
const Op& kMaxUnpool = define_op(
    {.name = "max_unpool", .arity = 2, .options = pooling_options({2}, {}, {0}, {{"output_size", Shape()}})}, unpooled);

}  // namespace

Tensor max_pool(const Tensor& x, const Shape& window, const Shape& stride, const Shape& padding, const Shape& dilation,
                bool ceil_mode) {
  return kMaxPool({x}, max_options(window, stride, padding, dilation, ceil_mode));
}

Chosen max_pool_with_indices(const Tensor& x, const Shape& window, const Shape& stride, const Shape& padding,
                             const Shape& dilation, bool ceil_mode) {
  return as_chosen(kMaxPoolWithIndices.call({x}, max_options(window, stride, padding, dilation, ceil_mode)));
}

Chosen adaptive_max_pool(const Tensor& x, const Shape& size) {
  return as_chosen(kAdaptiveMaxPool.call({x}, {{"size", size}}));
}

Tensor max_unpool(const Tensor& x, const Tensor& indices, const Shape& window, const Shape& stride,
                  const Shape& padding, const Shape& output_size) {
  return kMaxUnpool({x, indices}, pooling_options(window, stride, padding, {{"output_size", output_size}}));
}

}  // namespace tapeline
