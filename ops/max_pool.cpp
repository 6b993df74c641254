#include <tapeline/kernels.h>

#include "ops/define.h"

namespace tapeline {
namespace {

extern const Op& kMaxPool;
extern const Op& kMaxPoolBackward;

/// The forward kernel's work on [N, ..., C].
struct Pooled {
  Pooled(const Tensor& input, const Options& options) : x(channels_to_end("max_pool", input)) {
    window = Window::over("max_pool", x.shape(), options);
    for (const WindowAxis& axis : window) {
      TAPELINE_CHECK(2 * axis.padding <= axis.size, "max_pool: the padding {} is more than half the window {}",
                     axis.padding, axis.size);
    }
    const Shape shape = window.output_shape(x.shape());
    const DType tap_dtype = window.taps() <= INT16_MAX ? DType::Int16 : DType::Float32;
    const auto results = launch(kMaxPool, {x}, {{shape, x.dtype()}, {shape, tap_dtype}}, Attributes(window));
    maxima = results[0];
    taps = results[1];
  }

  Tensor x, maxima, taps;
  Window window;
};

Tensor run_backward(const Tensor& gradient, const Tensor& taps, const Shape& input, const Window& window) {
  return launch(kMaxPoolBackward, {gradient, taps}, {{input, gradient.dtype()}}, Attributes(window))[0];
}

Tensor maxima_of(Inputs inputs, const Options& options) {
  const Pooled pooled(inputs[0], options);
  record_gradient(pooled.maxima, {pooled.x}, {pooled.taps},
                  [shape = pooled.x.shape(), window = pooled.window](const Tensor& g, const auto& saved, const auto&) {
                    return std::vector{run_backward(g, saved[0], shape, window)};
                  });
  return channels_to_front(pooled.maxima);
}

/// From the result's gradient and x, the gradient of x.
Tensor input_gradient(Inputs inputs, const Options& options) {
  const Pooled pooled(inputs[1], options);
  const Tensor gradient = channels_to_end("max_pool_backward", inputs[0]);
  TAPELINE_CHECK(gradient.shape() == pooled.maxima.shape(),
                 "max_pool_backward: the gradient {} is not that of the result", to_string(inputs[0].shape()));
  return channels_to_front(run_backward(gradient, pooled.taps, pooled.x.shape(), pooled.window));
}

const Op& kMaxPool = define_op({.name = "max_pool", .options = pooling_options()}, maxima_of);
const Op& kMaxPoolBackward = define_op(
    {.name = "max_pool_backward", .arity = 2, .options = pooling_options(), .gradient = no_gradient}, input_gradient);

}  // namespace

Tensor max_pool(const Tensor& x, const Shape& window, const Shape& stride, const Shape& padding) {
  return kMaxPool({x}, pooling_options(window, stride, padding));
}

}  // namespace tapeline
