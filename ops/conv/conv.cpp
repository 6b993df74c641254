#include <tapeline/ops.h>

#include "framework/tensor/op_scope.h"
#include "framework/tensor/record.h"
#include "framework/tensor/tape.h"
#include "ops/conv/geometry.h"

namespace tapeline {
namespace {

const Options kOptions{{"input_shape", Shape()}, {"weight_shape", Shape()}, {"stride", Shape{1}},
                       {"padding", Shape{0}},    {"dilation", Shape{1}},    {"groups", 1},
                       {"of_input", false},      {"of_weight", false}};

std::vector<TensorSpec> output_spec(const std::vector<TensorSpec>& inputs, const Options& options) {
  const ConvGeometry geometry = ConvGeometry::of(options);
  TAPELINE_CHECK(inputs[0].shape == geometry.input_shape && inputs[1].shape == geometry.weight_shape,
                 "conv: its options do not describe its inputs");
  return {{geometry.output_shape, inputs[0].dtype}};
}

std::vector<TensorSpec> gradient_specs(const std::vector<TensorSpec>& inputs, const Options& options) {
  const ConvGeometry geometry = ConvGeometry::of(options);
  std::vector<TensorSpec> specs;
  if (options.flag("of_input")) specs.push_back({geometry.input_shape, inputs[0].dtype});
  if (options.flag("of_weight")) specs.push_back({geometry.weight_shape, inputs[0].dtype});
  TAPELINE_CHECK(inputs.size() == specs.size() + 1 && inputs[0].shape == geometry.output_shape,
                 "conv_backward: its options do not describe its inputs");
  return specs;
}

const Op& kConvBackward = register_op(
    {.name = "conv_backward", .arity = -1, .deterministic = true, .options = kOptions, .shape_rule = gradient_specs});

/// The gradient of x if `weight` is defined, and that of the weight if `x` is.
std::vector<Tensor> conv_gradients(const Tensor& gradient, const Tensor& x, const Tensor& weight, Options options) {
  options.set("of_input", weight.defined());
  options.set("of_weight", x.defined());
  std::vector<Tensor> inputs{gradient};
  if (weight.defined()) inputs.push_back(weight);
  if (x.defined()) inputs.push_back(x);
  const std::vector<Tensor> outputs = launch(kConvBackward, inputs, options);
  return {weight.defined() ? outputs.front() : Tensor(), x.defined() ? outputs.back() : Tensor()};
}

const Op& kConv = register_op({
    .name = "conv",
    .arity = 2,
    .cast_policy = CastPolicy::Lower,
    .deterministic = true,
    .options = kOptions,
    .shape_rule = output_spec,
    .gradient =
        [](const GradientCall& call) {
          return conv_gradients(call.gradient, call.needed[1] ? call.inputs[0] : Tensor(),
                                call.needed[0] ? call.inputs[1] : Tensor(), call.options);
        },
});

const Op& kConvTranspose = register_composite("conv_transpose", CastPolicy::Lower);

/// One call of either convolution, with its tensors in the kernels' order of dimensions.
struct Call {
  Call(const Op& op, Tensor input, Tensor filters, Tensor shift)
      : x(std::move(input)), weight(std::move(filters)), bias(std::move(shift)), scope(op, {&x, &weight, &bias}) {
    TAPELINE_CHECK(weight.dim() == x.dim(), "{}: the input {} and the weight {} differ in rank", op.name(),
                   to_string(x.shape()), to_string(weight.shape()));
    const DType dtype = promote(x.dtype(), weight.dtype());
    x = channels_to_end(op.name(), x.to(dtype));
    weight = weight.to(dtype).movedim(1, -1).movedim(0, -1);
  }

  Options options(const Shape& input_shape, const ConvOptions& given) const {
    return {{"input_shape", input_shape}, {"weight_shape", weight.shape()}, {"stride", given.stride},
            {"padding", given.padding},   {"dilation", given.dilation},     {"groups", given.groups}};
  }

  Tensor finish(const Tensor& y) const {
    TAPELINE_CHECK(!bias.defined() || bias.shape() == Shape{y.size(-1)},
                   "{}: the bias {} does not fit {} output channels", OpScope::label().name, to_string(bias.shape()),
                   y.size(-1));
    return channels_to_front(bias.defined() ? y + bias.to(y.dtype()) : y);
  }

  Tensor x, weight, bias;
  OpScope scope;
};

}  // namespace

ConvGeometry ConvGeometry::of(const Options& options) {
  ConvGeometry geometry{options.integers("input_shape"), options.integers("weight_shape")};
  const Shape& weight = geometry.weight_shape;
  const int dims = spatial_sizes(geometry.input_shape).size();
  const int64_t groups = geometry.groups = static_cast<int64_t>(options.number("groups"));
  TAPELINE_CHECK(weight.size() == dims + 2 && groups > 0 && weight[dims] * groups == geometry.inputs() &&
                     weight.back() % groups == 0,
                 "conv: an input of {} channels in {} groups does not go with a weight for {} inputs and {} outputs",
                 geometry.inputs(), groups, weight[dims], weight[dims + 1]);
  geometry.window = Window::over("conv", geometry.input_shape, Shape(std::span(weight.begin(), dims)),
                                 options.integers("stride"), options.integers("padding"), options.integers("dilation"));
  geometry.output_shape = geometry.window.output_shape(geometry.input_shape);
  geometry.output_shape.back() = weight.back();
  return geometry;
}

Tensor conv(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  const Call call(kConv, x, weight, bias);
  return call.finish(kConv({call.x, call.weight}, call.options(call.x.shape(), options)));
}

// The gradient of the convolution that has this weight, and goes the other way.
Tensor conv_transpose(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  const Call call(kConvTranspose, x, weight, bias);
  TAPELINE_CHECK(x.size(1) == weight.size(0), "conv_transpose: the input {} does not go with the weight {}",
                 to_string(x.shape()), to_string(weight.shape()));
  const int dims = x.dim() - 2;
  Shape shape = call.x.shape();
  shape.back() = weight.size(1) * options.groups;
  for (int dim = 0; dim < dims; ++dim) {
    const auto value = [&](const char* what, const Shape& values) {
      return for_each_dim("conv_transpose", what, values, dims)[dim];
    };
    const int64_t stride = value("stride", options.stride);
    const int64_t extra = value("output padding", options.output_padding);
    TAPELINE_CHECK(extra >= 0 && extra < stride,
                   "conv_transpose: the output padding {} must be less than the stride {}", extra, stride);
    const int64_t span = (weight.size(dim + 2) - 1) * value("dilation", options.dilation) + 1;
    shape[dim + 1] = (x.size(dim + 2) - 1) * stride + span - 2 * value("padding", options.padding) + extra;
    TAPELINE_CHECK(shape[dim + 1] > 0, "conv_transpose: the padding {} leaves nothing of the input {}",
                   to_string(options.padding), to_string(x.shape()));
  }
  const Options mirrored = call.options(shape, options);
  const Tensor y = conv_gradients(call.x, {}, call.weight, mirrored)[0];
  record_gradient(y, {call.x, call.weight}, {call.x, call.weight},
                  [mirrored](const Tensor& g, const auto& saved, const auto& needed) {
                    return std::vector{needed[0] ? kConv({g, saved[1]}, mirrored) : Tensor(),
                                       needed[1] ? conv_gradients(saved[0], g, {}, mirrored)[1] : Tensor()};
                  });
  return call.finish(y);
}

}  // namespace tapeline
