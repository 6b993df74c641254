// Random tensors and dropout.

#include <tapeline/capture.h>
#include <tapeline/math.h>
#include <tapeline/random.h>

#include "ops/define.h"

namespace tapeline {
namespace {

extern const Op& kUniform;

Tensor uniform_for_key(Inputs key, const Options& options) {
  TAPELINE_CHECK(key[0].dtype() == DType::Int64 && key[0].dim() == 0, "uniform: its key must be one int64");
  return launch(kUniform, key, {{options.integers("shape")}})[0];
}

const Op& kUniform = define_op({.name = "uniform", .options = {{"shape", Shape()}}}, uniform_for_key);

Exprs dropout_derivative(const Exprs& inputs, Arg g, const Options& /*options*/) {
  const Expr &x = inputs[0], &kept = inputs[1], &gain = inputs[2];
  return {where(kept, g * gain, 0), 0, where(kept, g * x, 0)};
}

const Op& kDropout = define_op({
    .name = "dropout",
    .arity = 3,
    .expression =
        [](const Exprs& inputs, const Options&) {
          return positional<3>([](Arg x, Arg kept, Arg gain) { return where(kept, x * gain, 0); })(inputs);
        },
    .derivative = dropout_derivative,
});

Tensor uniform(const Shape& shape, const Device& device) {
  const auto draw_key = [device] {
    return Tensor::from(std::vector{static_cast<int64_t>(current_random_stream().bits64())}, {}, device);
  };
  return kUniform({varying_upload(draw_key)}, {{"shape", shape}});
}

/// `mask` is the shape of the draws.
Tensor dropped(Tensor x, const Shape& mask, double probability, bool training) {
  TAPELINE_CHECK(probability >= 0 && probability <= 1, "dropout: the probability {} is not from 0 to 1", probability);
  if (!training || probability == 0) return x;
  const OpScope scope(kDropout, {&x});
  // Always in the order in which activations usually lie, so that the mask does not depend on how x does.
  const Shape order = channels_last_order(x.dim());
  const Tensor draws =
      uniform(Layout::dense(mask, x.dtype()).permuted(order).shape, x.device()).permute(inverse_order(order));
  return kDropout({x, ge(draws, probability), probability < 1 ? 1 / (1 - probability) : 0.0});
}

Tensor dropped_channels(Inputs inputs, const Options& options) {
  Shape mask = inputs[0].shape();
  TAPELINE_CHECK(mask.size() >= 2, "feature_dropout: the input {} is not [N, C, ...]", to_string(mask));
  std::fill(mask.begin() + 2, mask.end(), 1);
  return dropped(inputs[0], mask, options.number("p"), options.flag("training"));
}

const Op& kFeatureDropout =
    define_op({.name = "feature_dropout", .options = {{"p", 0.5}, {"training", true}}}, dropped_channels);

}  // namespace

Tensor rand(const Shape& shape, DType dtype, const Device& device) {
  const OpScope scope("rand");
  TAPELINE_CHECK(is_floating(dtype), "rand: it needs a floating-point dtype, not {}", to_string(dtype));
  // On a grid that the dtype holds, so that rounding cannot reach 1.
  const double steps = dtype == DType::BFloat16 ? 0x1p8 : dtype == DType::Float16 ? 0x1p11 : 0x1p24;
  return map({uniform(shape, device)}, dtype, [&](Arg u) { return floor(u * steps) * (1 / steps); });
}

Tensor randn(const Shape& shape, DType dtype, const Device& device) {
  const OpScope scope("randn");
  TAPELINE_CHECK(is_floating(dtype), "randn: it needs a floating-point dtype, not {}", to_string(dtype));
  return map({uniform(shape, device), uniform(shape, device)}, dtype,
             [](Arg u, Arg v) { return sqrt(-2 * log(1 - u)) * cos(2 * math::kPi * v); });
}

Tensor dropout(const Tensor& x, double probability, bool training) {
  return dropped(x, x.shape(), probability, training);
}

Tensor feature_dropout(const Tensor& x, double probability, bool training) {
  return kFeatureDropout({x}, {{"p", probability}, {"training", training}});
}

}  // namespace tapeline
