#include <tapeline/ops.h>

#include "framework/tensor/op_scope.h"
#include "framework/tensor/record.h"
#include "framework/tensor/tape.h"

namespace tapeline {
namespace {

const Op& kBatchNorm = register_composite("batch_norm", CastPolicy::Fallthrough);
const Op& kInstanceNorm = register_composite("instance_norm", CastPolicy::Fallthrough);
const Op& kGroupNorm = register_composite("group_norm", CastPolicy::Fallthrough);
const Op& kLayerNorm = register_composite("layer_norm", CastPolicy::Fallthrough);

/// What shares statistics: the elements along `dims`, and if there are `groups`, the channels of each.
struct Population {
  Shape dims;
  double count = 1;
  int64_t groups = 0;

  Population(const Tensor& x, const Shape& along, int64_t channel_groups = 0) : dims(along), groups(channel_groups) {
    for (const int64_t dim : dims) count *= static_cast<double>(x.shape()[dim]);
  }

  Tensor sum(const Tensor& x) const { return reduce(x, dims, Primitive::Add, accumulator_dtype(x.dtype())); }

  /// Gives each channel its group's mean.
  Tensor pooled(const Tensor& per_channel) const {
    if (groups == 0) return per_channel;
    const Tensor grouped = per_channel.reshape({per_channel.size(0), groups, per_channel.size(1) / groups});
    return mean(grouped, {2}, true).expand(grouped.shape()).contiguous().reshape(per_channel.shape());
  }
};

struct Moments {
  Tensor mean;
  Tensor variance;
};

// One pass over x. Sums are taken about a value from the middle, so that a large mean cancels nothing.
Moments moments_of(const Tensor& x, const Population& population) {
  const DType dtype = accumulator_dtype(x.dtype());
  Tensor pivot = x;
  for (const int64_t dim : population.dims)
    pivot = pivot.slice(static_cast<int>(dim), x.shape()[dim] / 2, x.shape()[dim] / 2 + 1);
  const Tensor offsets = map({x, pivot}, dtype, [](const Exprs& v) { return v[0] - v[1]; });
  const Tensor first = population.sum(offsets);
  const Tensor second = population.sum(square(offsets));
  const double n = population.count;
  const Tensor mean = map({first, pivot, n}, dtype, [](const Exprs& v) { return v[0] / v[2] + v[1]; });
  const Tensor variance = map({first, second, n}, dtype,
                              [](const Exprs& v) { return maximum(fma(-(v[0] / v[2]), v[0] / v[2], v[1] / v[2]), 0); });
  if (population.groups == 0) return {mean, variance};
  const Tensor group_mean = population.pooled(mean);
  return {group_mean, population.pooled(variance + square(mean - group_mean))};
}

Operand or_number(const Tensor& tensor, double number) { return tensor.defined() ? Operand(tensor) : number; }

std::vector<Tensor> normalize_gradient(const Tensor& g, const std::vector<Tensor>& saved,
                                       const Population& population) {
  const Tensor &x = saved[0], &mean = saved[1], &inverse_spread = saved[2], &gain = saved[3];
  const Operand weight = or_number(saved[4], 1);
  const Tensor plain = population.sum(g);
  const Tensor centred =
      population.sum(map({x, mean, g}, mean.dtype(), [](const Exprs& v) { return (v[0] - v[1]) * v[2]; }));
  const Tensor constant = population.pooled(plain * weight) * inverse_spread / -population.count;
  const Tensor slope = map({population.pooled(centred * weight), inverse_spread, population.count}, mean.dtype(),
                           [](const Exprs& v) { return -(v[0] * v[1]) * v[1] * v[1] / v[2]; });
  const Tensor input_gradient = map({x, mean, g, gain, slope, constant}, x.dtype(),
                                    [](const Exprs& v) { return fma(v[2], v[3], fma(v[0] - v[1], v[4], v[5])); });
  return {input_gradient, centred * inverse_spread, plain};
}

/// Weight and bias broadcast to x, and are constant along the population's dimensions.
Tensor normalize(const Tensor& x, const Population& population, const Tensor& weight, const Tensor& bias, double eps,
                 Moments* used = nullptr) {
  TAPELINE_CHECK(is_floating(x.dtype()), "{}: it needs a floating-point input, not {}", OpScope::label().name,
                 to_string(x.dtype()));
  if (x.numel() == 0) return x.clone();
  const Moments moments = moments_of(x.detach(), population);
  const DType dtype = moments.mean.dtype();
  const Tensor inverse_spread =
      map({moments.variance, eps}, dtype, [](const Exprs& v) { return 1 / sqrt(v[0] + v[1]); });
  const Tensor gain = map({inverse_spread, or_number(weight, 1)}, dtype, [](const Exprs& v) { return v[0] * v[1]; });
  Tensor result = map({x, moments.mean, gain, or_number(bias, 0)}, x.dtype(),
                      [](const Exprs& v) { return fma(v[0] - v[1], v[2], v[3]); });
  record_gradient(result, {x, weight, bias}, {x, moments.mean, inverse_spread, gain, weight},
                  [population](const Tensor& g, const auto& saved, const auto&) {
                    return normalize_gradient(g, saved, population);
                  });
  if (used != nullptr) *used = moments;
  return result;
}

/// A vector with one value for each channel of x, shaped to broadcast to it.
Tensor per_channel(const Tensor& values, const Tensor& x) {
  const std::string_view op = OpScope::label().name;
  TAPELINE_CHECK(x.dim() >= 2, "{}: the input {} is not [N, C, ...]", op, to_string(x.shape()));
  if (!values.defined()) return values;
  TAPELINE_CHECK(values.shape() == Shape{x.size(1)},
                 "{}: the input {} has {} channels, but a parameter has the shape {}", op, to_string(x.shape()),
                 x.size(1), to_string(values.shape()));
  Shape shape = Shape::filled(x.dim(), 1);
  shape[1] = x.size(1);
  return values.reshape(shape);
}

Tensor normalize_channels(const Op& op, Tensor x, Tensor weight, Tensor bias, double eps, int64_t groups,
                          Moments* used = nullptr) {
  const OpScope scope(op, {&x});
  weight = per_channel(weight, x);
  bias = per_channel(bias, x);
  Shape dims = natural_order(x.dim()).from(2);
  if (&op == &kBatchNorm) dims.insert(0, 0);
  const Population population(x, dims, groups);
  if (groups == 0 && population.count == 1) {
    fail<InputError>(
        "{}: the input {} has a single value for each channel, which has no spread; use a larger patch or "
        "batch, fewer levels, or group norm",
        op.name(), to_string(x.shape()));
  }
  return normalize(x, population, weight, bias, eps, used);
}

Tensor multiply_add(const Tensor& x, const Tensor& gain, const Tensor& shift) {
  Tensor result = map({x, gain, shift}, x.dtype(), [](const Exprs& v) { return fma(v[0], v[1], v[2]); });
  record_gradient(result, {x, gain, shift}, {x, gain}, [](const Tensor& g, const auto& saved, const auto&) {
    const Tensor wide = g.to(saved[1].dtype());
    return std::vector{wide * saved[1], wide * saved[0], wide};
  });
  return result;
}

}  // namespace

Tensor batch_norm_training(const Tensor& x, const Tensor& weight, const Tensor& bias, BatchStatistics* statistics,
                           double eps) {
  Moments moments;
  Tensor result = normalize_channels(kBatchNorm, x, weight, bias, eps, 0, &moments);
  if (statistics != nullptr && moments.mean.defined()) {
    const OpScope scope(kBatchNorm, {});
    const double count = static_cast<double>(x.numel()) / static_cast<double>(x.size(1));
    *statistics = {moments.mean.flatten(), (moments.variance * (count / (count - 1))).flatten()};
  }
  return result;
}

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                  const Tensor& bias, bool training, double momentum, double eps) {
  Tensor input = x;
  const OpScope scope(kBatchNorm, {&input});
  const Tensor mean = per_channel(running_mean, x);
  const Tensor variance = per_channel(running_var, x);
  if (training) {
    BatchStatistics batch;
    Tensor result = batch_norm_training(input, weight, bias, &batch, eps);
    if (batch.mean.defined() && mean.defined()) lerp(running_mean, batch.mean, momentum, running_mean);
    if (batch.mean.defined() && variance.defined()) lerp(running_var, batch.unbiased_variance, momentum, running_var);
    return result;
  }
  TAPELINE_CHECK(mean.defined() && variance.defined(), "batch_norm: outside training it needs running statistics");
  const DType dtype = accumulator_dtype(input.dtype());
  const Tensor gain = or_number(per_channel(weight, x), 1) / sqrt(variance.to(dtype) + eps);
  // Folded as PyTorch folds it, so that prediction makes one pass over each value.
  return multiply_add(input, gain, or_number(per_channel(bias, x), 0) - mean * gain);
}

Tensor instance_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  return normalize_channels(kInstanceNorm, x, weight, bias, eps, 0);
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, double eps) {
  TAPELINE_CHECK(x.dim() >= 2 && groups > 0 && x.size(1) % groups == 0,
                 "group_norm: the channels of {} do not split into {} groups", to_string(x.shape()), groups);
  return normalize_channels(kGroupNorm, x, weight, bias, eps, groups);
}

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                  double eps) {
  Tensor input = x;
  const OpScope scope(kLayerNorm, {&input});
  const int first = x.dim() - normalized_shape.size();
  const auto fits = [&](const Tensor& parameter) {
    return !parameter.defined() || parameter.shape() == normalized_shape;
  };
  TAPELINE_CHECK(first >= 0 && x.shape().from(first) == normalized_shape && fits(weight) && fits(bias),
                 "layer_norm: the input {} must end in {}, which is also the shape of weight and bias",
                 to_string(x.shape()), to_string(normalized_shape));
  const Tensor wide = input.to(accumulator_dtype(input.dtype()));
  const Tensor normal = normalize(wide, Population(x, natural_order(x.dim()).from(first)), {}, {}, eps);
  const Tensor scaled = weight.defined() ? normal * weight : normal;
  return (bias.defined() ? scaled + bias : scaled).to(input.dtype());
}

}  // namespace tapeline
