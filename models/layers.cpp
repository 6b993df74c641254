#include <tapeline/autograd.h>
#include <tapeline/check.h>
#include <tapeline/layers.h>

#include <cmath>
#include <utility>

namespace tapeline {
namespace {

thread_local DeferredStatistics* deferred = nullptr;

Tensor uniform_for(const Shape& shape, int64_t fan_in) {
  const double bound = 1 / std::sqrt(static_cast<double>(std::max<int64_t>(fan_in, 1)));
  return (rand(shape) - 0.5) * (2 * bound);
}

/// [first, second, kernel...], lying in memory as the CPU's kernels read it: [kernel..., second, first].
Tensor filter_weight(int64_t first, int64_t second, const Shape& kernel) {
  Shape stored = kernel;
  stored.push_back(second);
  stored.push_back(first);
  return uniform_for(stored, second * kernel.product()).movedim(-2, 0).movedim(-1, 0);
}

int64_t per_group(int64_t inputs, int64_t outputs, int64_t channels, int64_t groups) {
  TAPELINE_CHECK(groups > 0 && inputs % groups == 0 && outputs % groups == 0,
                 "{} inputs and {} outputs do not split into {} groups", inputs, outputs, groups);
  return channels / groups;
}

}  // namespace

Linear::Linear(int64_t inputs, int64_t outputs, bool with_bias) {
  weight = register_parameter("weight", filter_weight(outputs, inputs, {}));
  if (with_bias) bias = register_parameter("bias", uniform_for({outputs}, inputs));
}

Tensor Linear::forward(const Tensor& x) { return linear(x, weight, bias); }

Conv::Conv(int64_t inputs, int64_t outputs, const Shape& kernel, const ConvOptions& options, bool with_bias)
    : options_(options) {
  weight =
      register_parameter("weight", filter_weight(outputs, per_group(inputs, outputs, inputs, options.groups), kernel));
  if (with_bias) bias = register_parameter("bias", uniform_for({outputs}, weight.shape().from(1).product()));
}

Tensor Conv::forward(const Tensor& x) { return conv(x, weight, bias, options_); }

ConvTranspose::ConvTranspose(int64_t inputs, int64_t outputs, const Shape& kernel, const ConvOptions& options,
                             bool with_bias)
    : options_(options) {
  weight =
      register_parameter("weight", filter_weight(inputs, per_group(inputs, outputs, outputs, options.groups), kernel));
  if (with_bias) bias = register_parameter("bias", uniform_for({outputs}, weight.shape().from(1).product()));
}

Tensor ConvTranspose::forward(const Tensor& x) { return conv_transpose(x, weight, bias, options_); }

Norm::Norm(const Shape& shape) {
  weight = register_parameter("weight", ones(shape));
  bias = register_parameter("bias", zeros(shape));
}

BatchNorm::BatchNorm(int64_t channels, double momentum) : Norm({channels}), momentum_(momentum) {
  running_mean = register_buffer("running_mean", zeros({channels}));
  running_var = register_buffer("running_var", ones({channels}));
}

Tensor BatchNorm::forward(const Tensor& x) {
  if (!is_training() || deferred == nullptr)
    return batch_norm(x, running_mean, running_var, weight, bias, is_training(), momentum_);
  BatchStatistics batch;
  Tensor result = batch_norm_training(x, weight, bias, &batch);
  if (batch.mean.defined() && !is_recomputing()) {
    deferred->updates.push_back({running_mean, batch.mean, momentum_});
    deferred->updates.push_back({running_var, batch.unbiased_variance, momentum_});
  }
  return result;
}

Tensor InstanceNorm::forward(const Tensor& x) { return instance_norm(x, weight, bias); }
Tensor GroupNorm::forward(const Tensor& x) { return group_norm(x, groups_, weight, bias); }
Tensor LayerNorm::forward(const Tensor& x) { return layer_norm(x, weight.shape(), weight, bias); }

void StatisticUpdate::apply(const Tensor& condition) const {
  const Tensor moved = lerp(running, observed, momentum);
  running.copy_(condition.defined() ? where(condition, moved, running) : moved);
}

DeferredStatistics::DeferredStatistics() : outer_(std::exchange(deferred, this)) {}

DeferredStatistics::~DeferredStatistics() { deferred = outer_; }

DeferredStatistics* DeferredStatistics::current() { return deferred; }

Tensor adapt_input_channels(const Tensor& weight, int64_t channels) {
  const int64_t given = weight.size(1);
  if (given == channels) return weight;
  if (channels == 1) return sum(weight.to(DType::Float32), {1}, true);
  std::vector<Tensor> filters;
  filters.reserve(channels);
  for (int64_t channel = 0; channel < channels; ++channel) filters.push_back(weight.select(1, channel % given));
  return stack(filters, 1).to(DType::Float32) * (static_cast<double>(given) / static_cast<double>(channels));
}

}  // namespace tapeline
