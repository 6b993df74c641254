#include "ops/define.h"

namespace tapeline {
namespace {

/// What shares statistics: the elements along `dims`, and if there are `groups`, the channels of each.
struct Population {
  Shape dims;
  double count = 1;
  int64_t groups = 0;

  Population(const Tensor& x, const Shape& along, int64_t channel_groups = 0) : dims(along), groups(channel_groups) {
    for (const int64_t dim : dims) count *= static_cast<double>(x.shape()[dim]);
  }

  Tensor sum(const Tensor& x) const { return taped_sum(x, dims, accumulator_dtype(x.dtype())); }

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

/// The mean of a corner that holds at least 1 / kShare of the population. Whatever the values, the square of its
/// distance from the whole mean is then at most kShare variances.
Tensor rough_mean(Tensor x, const Shape& dims) {
  constexpr int64_t kShare = 16;
  int64_t share = kShare;
  for (const int64_t dim : dims) {
    const int64_t size = x.shape()[dim], kept = divide_up(size, share);
    x = x.slice(static_cast<int>(dim), 0, kept);
    share = std::max<int64_t>(share * kept / size, 1);
  }
  const Population corner(x, dims);
  return corner.sum(map({x, 1 / corner.count}, accumulator_dtype(x.dtype()), std::multiplies()));
}

// One pass over x. Sums are taken about a rough mean, so that subtracting its square cancels only a few bits.
Moments moments_of(const Tensor& x, const Population& population) {
  const DType dtype = accumulator_dtype(x.dtype());
  const Tensor pivot = rough_mean(x, population.dims);
  const Tensor offsets = map({x, pivot}, dtype, std::minus());
  const Tensor sum = population.sum(offsets);
  const Tensor squares = population.sum(square(offsets));
  const Tensor mean =
      map({sum, pivot, population.count}, dtype, [](Arg sum, Arg pivot, Arg n) { return sum / n + pivot; });
  // Squares that overflow give NaN. An infinite variance would turn the result into zeros, with no sign of a fault.
  const Tensor variance = map({sum, squares, population.count}, dtype, [](Arg sum, Arg squares, Arg n) {
    return maximum(fma(-(sum / n), sum / n, squares / n), squares * 0);
  });
  if (population.groups == 0) return {mean, variance};
  const Tensor group_mean = population.pooled(mean);
  return {group_mean, population.pooled(variance + square(mean - group_mean))};
}

Operand or_number(const Tensor& tensor, double number) { return tensor.defined() ? Operand(tensor) : number; }

std::vector<Tensor> normalize_gradient(const Tensor& g, std::vector<Tensor> saved, const Population& population,
                                       double eps) {
  Tensor &x = saved[0], &mean = saved[1], &inverse_spread = saved[2], &gain = saved[3];
  const Operand weight = or_number(saved[4], 1);
  if (grad_enabled()) {  // A second derivative has to know how the statistics follow from x.
    const auto average = [&](const Tensor& of) { return population.pooled(population.sum(of)) / population.count; };
    mean = in_place_of(average(x), mean);
    inverse_spread = in_place_of(1 / sqrt(average(square(x - mean)) + eps), inverse_spread);
    gain = in_place_of(inverse_spread * weight, gain);
  }
  const Tensor plain = population.sum(g);
  const Tensor centred =
      population.sum(taped_map({x, mean, g}, mean.dtype(), [](Arg x, Arg mean, Arg g) { return (x - mean) * g; }));
  const Tensor constant = population.pooled(plain * weight) * inverse_spread / -population.count;
  const Tensor slope =
      taped_map({population.pooled(centred * weight), inverse_spread, population.count}, mean.dtype(),
                [](Arg centred, Arg inverse, Arg n) { return -(centred * inverse) * inverse * inverse / n; });
  const Tensor input_gradient = taped_map({x, mean, g, gain, slope, constant}, x.dtype(),
                                          [](Arg x, Arg mean, Arg g, Arg gain, Arg slope, Arg constant) {
                                            return fma(g, gain, fma(x - mean, slope, constant));
                                          });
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
      map({moments.variance, eps}, dtype, [](Arg variance, Arg eps) { return 1 / sqrt(variance + eps); });
  const Tensor gain = map({inverse_spread, or_number(weight, 1)}, dtype, std::multiplies());
  Tensor result = map({x, moments.mean, gain, or_number(bias, 0)}, x.dtype(),
                      [](Arg x, Arg mean, Arg gain, Arg bias) { return fma(x - mean, gain, bias); });
  record_gradient(result, {x, weight, bias}, {x, moments.mean, inverse_spread, gain, weight},
                  [population, eps](const Tensor& g, const auto& saved, const auto&) {
                    return normalize_gradient(g, saved, population, eps);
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

/// Over the spatial dimensions, and for `batch` over the samples too. With `batch`, it gives its moments there.
Tensor normalize_channels(const Tensor& x, const Tensor& weight, const Tensor& bias, const Options& options,
                          int64_t groups = 0, Moments* batch = nullptr) {
  const Tensor scale = per_channel(weight, x), shift = per_channel(bias, x);
  Shape dims = natural_order(x.dim()).from(2);
  if (batch != nullptr) dims.insert(0, 0);
  Population population(x, dims, groups);
  if (groups == 0 && population.count == 1) {
    fail<InputError>(
        "{}: the input {} has a single value for each channel, which has no spread; use a larger patch or "
        "batch, fewer levels, or group norm",
        OpScope::label().name, to_string(x.shape()));
  }
  return normalize(x, population, scale, shift, options.number("eps"), batch);
}

Tensor multiply_add(const Tensor& x, const Tensor& gain, const Tensor& shift) {
  Tensor result = map({x, gain, shift}, x.dtype(), [](Arg x, Arg gain, Arg shift) { return fma(x, gain, shift); });
  record_gradient(result, {x, gain, shift}, {x, gain}, [](const Tensor& g, const auto& saved, const auto&) {
    const Tensor wide = g.to(saved[1].dtype());
    return std::vector{wide * saved[1], wide * saved[0], wide};
  });
  return result;
}

/// When training, the further results are those of BatchStatistics.
std::vector<Tensor> by_batch(Inputs inputs, const Options& options) {
  const Tensor &x = inputs[0], &running_mean = inputs[1], &running_var = inputs[2], &weight = inputs[3],
               &bias = inputs[4];
  const Tensor mean = per_channel(running_mean, x), variance = per_channel(running_var, x);
  if (options.flag("training")) {
    Moments batch;
    const Tensor y = normalize_channels(x, weight, bias, options, 0, &batch);
    if (x.numel() == 0) return {y, Tensor(), Tensor()};
    const double count = static_cast<double>(x.numel()) / static_cast<double>(x.size(1));
    const Tensor batch_mean = batch.mean.flatten(), unbiased = (batch.variance * (count / (count - 1))).flatten();
    if (is_recomputing()) return {y, batch_mean, unbiased};
    if (mean.defined()) lerp(running_mean, batch_mean, options.number("momentum"), running_mean);
    if (variance.defined()) lerp(running_var, unbiased, options.number("momentum"), running_var);
    return {y, batch_mean, unbiased};
  }
  TAPELINE_CHECK(mean.defined() && variance.defined(), "batch_norm: outside training it needs running statistics");
  const Tensor spread = sqrt(variance.to(accumulator_dtype(x.dtype())) + options.number("eps"));
  const Tensor gain = or_number(per_channel(weight, x), 1) / spread;
  // Folded as PyTorch folds it, so that prediction makes one pass over each value.
  return {multiply_add(x, gain, or_number(per_channel(bias, x), 0) - mean * gain)};
}

Tensor by_instance(Inputs inputs, const Options& options) {
  return normalize_channels(inputs[0], inputs[1], inputs[2], options);
}

Tensor by_group(Inputs inputs, const Options& options) {
  const Tensor& x = inputs[0];
  const int64_t groups = whole_number(options, "groups");
  TAPELINE_CHECK(x.dim() >= 2 && groups > 0 && x.size(1) % groups == 0,
                 "group_norm: the channels of {} do not split into {} groups", to_string(x.shape()), groups);
  return normalize_channels(x, inputs[1], inputs[2], options, groups);
}

Tensor by_layer(Inputs inputs, const Options& options) {
  const Tensor &x = inputs[0], &weight = inputs[1], &bias = inputs[2];
  const Shape shape = options.integers("normalized_shape");
  const int first = x.dim() - shape.size();
  const auto fits = [&](const Tensor& parameter) { return !parameter.defined() || parameter.shape() == shape; };
  TAPELINE_CHECK(first >= 0 && x.shape().from(first) == shape && fits(weight) && fits(bias),
                 "layer_norm: the input {} must end in {}, which is also the shape of weight and bias",
                 to_string(x.shape()), to_string(shape));
  const Population population(x, natural_order(x.dim()).from(first));
  const Tensor normal = normalize(x.to(accumulator_dtype(x.dtype())), population, {}, {}, options.number("eps"));
  const Tensor scaled = weight.defined() ? normal * weight : normal;
  return (bias.defined() ? scaled + bias : scaled).to(x.dtype());
}

/// All but x are optional, and autocast leaves them alone.
OpDefinition norm(const char* name, Options options = {}) {
  options.set("eps", 1e-5);
  return {.name = name, .arity = 3, .options = options, .optional_inputs = 2, .autocast_inputs = 1};
}

const Op& kInstanceNorm = define_op(norm("instance_norm"), by_instance);
const Op& kGroupNorm = define_op(norm("group_norm", {{"groups", 1}}), by_group);
const Op& kLayerNorm = define_op(norm("layer_norm", {{"normalized_shape", Shape()}}), by_layer);
const Op& kBatchNorm = define_op({.name = "batch_norm",
                                  .arity = 5,
                                  .options = {{"training", false}, {"momentum", 0.1}, {"eps", 1e-5}},
                                  .composition = by_batch,
                                  .optional_inputs = 4,
                                  .autocast_inputs = 1});

}  // namespace

Tensor batch_norm_training(const Tensor& x, const Tensor& weight, const Tensor& bias, BatchStatistics* statistics,
                           double eps) {
  const auto results = kBatchNorm.call({x, Tensor(), Tensor(), weight, bias}, {{"training", true}, {"eps", eps}});
  if (statistics != nullptr && results[1].defined()) *statistics = {results[1], results[2]};
  return results[0];
}

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                  const Tensor& bias, bool training, double momentum, double eps) {
  return kBatchNorm({x, running_mean, running_var, weight, bias},
                    {{"training", training}, {"momentum", momentum}, {"eps", eps}});
}

Tensor instance_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  return kInstanceNorm({x, weight, bias}, {{"eps", eps}});
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, double eps) {
  return kGroupNorm({x, weight, bias}, {{"groups", groups}, {"eps", eps}});
}

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                  double eps) {
  return kLayerNorm({x, weight, bias}, {{"normalized_shape", normalized_shape}, {"eps", eps}});
}

}  // namespace tapeline
