// Upsampling and average pooling, which share one kernel.

#include <tapeline/kernels.h>

#include <cmath>

#include "ops/define.h"

namespace tapeline {
namespace {

extern const Op& kResample;

constexpr std::array<std::string_view, 4> kModes{"nearest", "nearest-exact", "linear", "cubic"};

Tensor resampled(const Tensor& x, const Shape& shape, Resampling how) {
  Tensor result = launch(kResample, {x}, {{shape, x.dtype()}}, Attributes(how))[0];
  how.transposed = !how.transposed;
  record_gradient(result, {x}, {}, [how, from = x.shape()](const Tensor& g, const auto&, const auto&) {
    return std::vector{resampled(g, from, how)};
  });
  return result;
}

Tensor resized(Inputs inputs, const Options& options) {
  const Tensor x = channels_to_end("upsample", inputs[0]);
  const int dims = x.dim() - 2;
  Resampling how{
      UpsampleMode(choice(options, "mode", kModes)), {}, options.flag("align_corners"), options.flag("antialias")};
  const std::vector<double> factors = options.numbers("scale_factor");
  const Shape size = options.integers("size");
  TAPELINE_CHECK(size.empty() != factors.empty(), "upsample: give either a size or a scale factor");
  TAPELINE_CHECK(factors.size() <= 1 || factors.size() == dims,
                 "upsample: {} scale factors do not fit {} spatial dimensions", factors.size(), dims);
  TAPELINE_CHECK(how.mode >= UpsampleMode::Linear || !(how.align_corners || how.antialias),
                 "upsample: align_corners and antialias are for the linear and cubic modes");

  Shape shape = x.shape();
  for (int dim = 0; dim < dims; ++dim) {
    const auto from = static_cast<double>(shape[dim + 1]);
    const double factor = factors.empty() ? 0 : factors[dim % factors.size()];
    const double to = factors.empty() ? static_cast<double>(for_each_dim("upsample", "size", size, dims)[dim])
                                      : std::floor(from * factor);
    TAPELINE_CHECK(from >= 1 && to >= 1 && to < 0x1p24, "upsample: cannot resize {} pixels to {}", from, to);
    shape[dim + 1] = static_cast<int64_t>(to);
    const double aligned = to > 1 ? (from - 1) / (to - 1) : 0;
    // As in PyTorch, these modes leave an axis alone if a factor is too small to change its size.
    const bool unchanged = from == to && (how.mode == UpsampleMode::Linear || how.antialias);
    how.ratios.push_back(how.align_corners ? aligned : factors.empty() || unchanged ? from / to : 1 / factor);
  }
  return channels_to_front(resampled(x, shape, how));
}

Tensor averaged(Inputs inputs, const Options& options) {
  const Tensor x = channels_to_end("avg_pool", inputs[0]);
  const Window window = Window::over("avg_pool", x.shape(), options);
  using Divisor = Resampling::Divisor;
  const double own = options.number("divisor_override");
  const Divisor divisor = own != 0                            ? Divisor::One
                          : options.flag("count_include_pad") ? Divisor::Padded
                                                              : Divisor::Inside;
  const Tensor y = resampled(own != 0 ? x.to(accumulator_dtype(x.dtype())) : x, window.output_shape(x.shape()),
                             {.box = window, .divisor = divisor});
  return channels_to_front(own != 0 ? (y / own).to(x.dtype()) : y);
}

Tensor adaptively_averaged(Inputs inputs, const Options& options) {
  const Tensor x = channels_to_end("adaptive_avg_pool", inputs[0]);
  const Shape size = for_each_dim("adaptive_avg_pool", "size", options.integers("size"), x.dim() - 2);
  TAPELINE_CHECK(std::ranges::min(size) > 0 && spatial_sizes(x.shape()).product() > 0,
                 "adaptive_avg_pool: cannot bring {} to the size {}", to_string(inputs[0].shape()), to_string(size));
  Shape shape = x.shape();
  std::ranges::copy(size, shape.begin() + 1);
  return channels_to_front(resampled(x, shape, {.adaptive = true}));
}

Options upsample_options(const UpsampleOptions& given) {
  return {{"size", given.size},
          {"scale_factor", given.scale_factor},
          {"mode", std::string(kModes[static_cast<int>(given.mode)])},
          {"align_corners", given.align_corners},
          {"antialias", given.antialias}};
}

/// Upsampling without its float32 policy. Its kernels serve all four ops.
const Op& kResample = define_op({.name = "resample", .options = upsample_options({})}, resized);
const Op& kUpsample =
    define_op({.name = "upsample", .cast_policy = CastPolicy::Float32, .options = upsample_options({})}, resized);
const Op& kAvgPool =
    define_op({.name = "avg_pool",
               .options = pooling_options(
                   {2}, {}, {0}, {{"ceil_mode", false}, {"count_include_pad", true}, {"divisor_override", 0}})},
              averaged);
const Op& kAdaptiveAvgPool =
    define_op({.name = "adaptive_avg_pool", .options = {{"size", Shape{1}}}}, adaptively_averaged);

}  // namespace

Tensor upsample(const Tensor& x, const UpsampleOptions& options) { return kUpsample({x}, upsample_options(options)); }

Tensor adaptive_avg_pool(const Tensor& x, const Shape& size) { return kAdaptiveAvgPool({x}, {{"size", size}}); }

Tensor avg_pool(const Tensor& x, const Shape& window, const Shape& stride, const Shape& padding, bool ceil_mode,
                bool count_include_pad, int64_t divisor_override) {
  const Options more{
      {"ceil_mode", ceil_mode}, {"count_include_pad", count_include_pad}, {"divisor_override", divisor_override}};
  return kAvgPool({x}, pooling_options(window, stride, padding, more));
}

}  // namespace tapeline
