#include "ops/pool/max_pool.h"

#include <tapeline/ops.h>

#include "framework/tensor/record.h"

namespace tapeline {
namespace {

const Options kOptions{{"window", Shape()}, {"stride", Shape()}, {"padding", Shape{0}}, {"input_shape", Shape()}};

std::vector<TensorSpec> pooled_shapes(const std::vector<TensorSpec>& inputs, const Options& options) {
  const Window window = pooling_window(inputs[0].shape, options);
  for (const WindowAxis& axis : window) {
    TAPELINE_CHECK(2 * axis.padding <= axis.size, "max_pool: the padding {} is more than half the window {}",
                   axis.padding, axis.size);
  }
  const Shape shape = window.output_shape(inputs[0].shape);
  return {{shape, inputs[0].dtype}, {shape, window.taps() <= INT16_MAX ? DType::Int16 : DType::Float32}};
}

const Op& kMaxPoolBackward = register_op({
    .name = "max_pool_backward",
    .arity = 2,
    .deterministic = true,
    .options = kOptions,
    .shape_rule =
        [](const std::vector<TensorSpec>& inputs, const Options& options) {
          return std::vector<TensorSpec>{{options.integers("input_shape"), inputs[0].dtype}};
        },
});

const Op& kMaxPool = register_op({
    .name = "max_pool",
    .deterministic = true,
    .options = kOptions,
    .shape_rule = pooled_shapes,
    .gradient =
        [](const GradientCall& call) {
          return std::vector{kMaxPoolBackward({call.gradient, call.outputs[1]}, call.options)};
        },
});

}  // namespace

Tensor max_pool(const Tensor& x, const Shape& window, const Shape& stride, const Shape& padding) {
  const Tensor input = channels_to_end("max_pool", x);
  return channels_to_front(kMaxPool({input}, {{"window", window},
                                              {"stride", stride.empty() ? window : stride},
                                              {"padding", padding},
                                              {"input_shape", input.shape()}}));
}

}  // namespace tapeline
