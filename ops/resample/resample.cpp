#include <tapeline/ops.h>

#include <cmath>

#include "framework/tensor/op_scope.h"
#include "framework/tensor/record.h"
#include "ops/window.h"

namespace tapeline {
namespace {

std::vector<TensorSpec> resampled_shape(const std::vector<TensorSpec>& inputs, const Options& options) {
  TensorSpec result = inputs[0];
  const Shape size = options.integers("size");
  TAPELINE_CHECK(size.size() == spatial_sizes(result.shape).size(), "resample: the size {} does not fit the input",
                 to_string(size));
  std::ranges::copy(size, result.shape.begin() + 1);
  return {result};
}

std::vector<Tensor> resample_gradient(const GradientCall& call);

/// Of [N, ..., C]. The ratio is the distance between results in input pixels; window and padding are the box filter's.
const Op& kResample = register_op({
    .name = "resample",
    .deterministic = true,
    .options = {{"filter", "nearest"},
                {"size", Shape()},
                {"ratio", Shape()},
                {"align_corners", false},
                {"antialias", false},
                {"window", Shape()},
                {"padding", Shape()},
                {"transposed", false}},
    .shape_rule = resampled_shape,
    .gradient = resample_gradient,
});

std::vector<Tensor> resample_gradient(const GradientCall& call) {
  Options options = call.options;
  options.set("size", spatial_sizes(call.inputs[0].shape()));
  options.set("transposed", !call.options.flag("transposed"));
  return {kResample({call.gradient}, options)};
}

const Op& kUpsample = register_composite("upsample", CastPolicy::Float32);
const Op& kAvgPool = register_composite("avg_pool", CastPolicy::Fallthrough);

}  // namespace

Tensor upsample(const Tensor& x, const UpsampleOptions& options) {
  Tensor input = x;
  const OpScope scope(kUpsample, {&input});
  input = channels_to_end("upsample", input);
  const Shape from = spatial_sizes(input.shape());
  const std::vector<double>& factors = options.scale_factor;
  TAPELINE_CHECK(options.size.empty() != factors.empty(), "upsample: give either a size or a scale factor");
  TAPELINE_CHECK(factors.size() <= 1 || factors.size() == from.size(),
                 "upsample: {} scale factors do not fit {} spatial dimensions", factors.size(), from.size());
  const bool interpolates = options.mode == UpsampleMode::Linear || options.mode == UpsampleMode::Cubic;
  TAPELINE_CHECK(interpolates || !(options.align_corners || options.antialias),
                 "upsample: align_corners and antialias are for the linear and cubic modes");

  Shape size = factors.empty() ? for_each_dim("upsample", "size", options.size, from.size()) : from;
  std::vector<double> ratios;
  for (int dim = 0; dim < from.size(); ++dim) {
    const auto inputs = static_cast<double>(from[dim]);
    const double factor = factors.empty() ? 0 : factors[dim % factors.size()];
    const double outputs = factors.empty() ? static_cast<double>(size[dim]) : std::floor(inputs * factor);
    TAPELINE_CHECK(inputs >= 1 && outputs >= 1 && outputs < 0x1p24, "upsample: cannot resize {} pixels to {}", inputs,
                   outputs);
    size[dim] = static_cast<int64_t>(outputs);
    const double aligned = outputs > 1 ? (inputs - 1) / (outputs - 1) : 0;
    ratios.push_back(options.align_corners ? aligned : factors.empty() ? inputs / outputs : 1 / factor);
  }
  constexpr std::array kFilters{"nearest", "nearest_exact", "linear", "cubic"};
  return channels_to_front(kResample({input}, {{"filter", kFilters[static_cast<int>(options.mode)]},
                                               {"size", size},
                                               {"ratio", ratios},
                                               {"align_corners", options.align_corners},
                                               {"antialias", options.antialias}}));
}

Tensor avg_pool(const Tensor& x, const Shape& window, const Shape& stride, const Shape& padding) {
  Tensor input = x;
  const OpScope scope(kAvgPool, {&input});
  input = channels_to_end("avg_pool", input);
  const Shape& step = stride.empty() ? window : stride;
  const Shape output = Window::over("avg_pool", input.shape(), window, step, padding).output_shape(input.shape());
  const auto expanded = [&](const Shape& values) { return for_each_dim("avg_pool", "window", values, x.dim() - 2); };
  return channels_to_front(kResample({input}, {{"filter", "box"},
                                               {"size", spatial_sizes(output)},
                                               {"ratio", expanded(step)},
                                               {"window", expanded(window)},
                                               {"padding", expanded(padding)}}));
}

}  // namespace tapeline
