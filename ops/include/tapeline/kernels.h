#pragma once

#include <tapeline/ops.h>
#include <tapeline/options.h>

#include <array>
#include <optional>
#include <vector>

#pragma GCC visibility push(default)

// What the kernels of the built-in ops compute, and the attributes of their nodes: all that a device has to offer
// beside maps and reductions. Those that slide over images see [N, C, ...] tensors as [N, ..., C], and fewer than three
// spatial dimensions as a flat volume.
namespace tapeline {

struct Volume {
  int64_t batch, depth, height, width, channels;

  /// From [N, ..., C].
  static Volume of(const Shape& shape);

  int64_t row_size() const { return width * channels; }
  int64_t row_count() const { return batch * depth * height; }
  /// Of the row with this number: its sample, plane within that, and row within that.
  std::array<int64_t, 3> locate(int64_t row) const {
    return {row / height / depth, row / height % depth, row % height};
  }
};

/// How a window slides along one axis.
struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t size = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  int64_t span() const { return (size - 1) * dilation + 1; }
  /// Outside [0, input) in the padding.
  int64_t input_index(int64_t output_index, int64_t tap) const {
    return output_index * stride - padding + tap * dilation;
  }
  /// The output whose tap this input is, or -1.
  int64_t output_index(int64_t input_index, int64_t tap) const {
    const int64_t start = input_index + padding - tap * dilation;
    return start >= 0 && start % stride == 0 && start / stride < output ? start / stride : -1;
  }
  bool operator==(const WindowAxis&) const = default;
};

/// Depth, height and width.
struct Window : std::array<WindowAxis, 3> {
  /// For an input [N, ..., C]. Each list has one value for each spatial dimension, or one for all. Errors start with
  /// `op`. With `ceil_mode`, a last window may reach beyond the padding.
  static Window over(std::string_view op, const Shape& input, const Shape& size, const Shape& stride,
                     const Shape& padding, const Shape& dilation = {1}, bool ceil_mode = false);
  /// The same, from pooling_options.
  static Window over(std::string_view op, const Shape& input, const Options& options);

  int64_t taps() const { return (*this)[0].size * (*this)[1].size * (*this)[2].size; }
  /// `input` with the output's spatial sizes.
  Shape output_shape(Shape input) const;
};

// "max_pool" maps [N, ..., C] to the maxima and the row-major number of the tap that each came from: the first of equal
// ones, or the last NaN. "max_pool_backward" maps their gradient and those taps to the input's gradient, adding to zero
// in the order of the taps. The attribute of both is the Window.

// "conv" maps x [N, ..., C] and a weight [..., C / groups, O] to y [N, ..., O]. "conv_backward" gives one gradient or
// both, which then share their reading of y's gradient. Its inputs are that gradient, the weight if `of_input`, and x
// if `of_weight`; its outputs are the gradients of x and of the weight, as asked.

/// The attributes of both kernels.
struct ConvGeometry {
  Shape input_shape;
  Shape weight_shape;
  Shape output_shape;
  Window window;
  int64_t groups = 1;
  bool of_input = false;
  bool of_weight = false;

  int64_t inputs() const { return input_shape.back(); }
  int64_t outputs() const { return output_shape.back(); }
  bool operator==(const ConvGeometry&) const = default;
};

/// The places of conv_backward's operands, or -1.
struct ConvBackwardOperands {
  explicit ConvBackwardOperands(const ConvGeometry& geometry)
      : weight(geometry.of_input ? 1 : -1),
        input_gradient(geometry.of_input ? 0 : -1),
        input(geometry.of_weight ? input_gradient + 2 : -1),
        weight_gradient(geometry.of_weight ? input_gradient + 1 : -1) {}

  int weight, input_gradient, input, weight_gradient;
};

// "matmul" maps [B, M, K] and [B, K, N] to [B, M, N].

/// Which inputs come as their transposes, because they lie in memory that way. On any device but the CPU, neither does.
struct Transposes {
  bool left = false;
  bool right = false;

  bool operator==(const Transposes&) const = default;
};

// Every upsample mode, average pooling and their gradients are one separable sum, and differ only in its taps.

/// The attributes of the kernel "resample", which maps [N, ..., C] to another size.
struct Resampling {
  UpsampleMode mode = UpsampleMode::Nearest;
  /// For each spatial dimension, the distance between results in input pixels.
  std::vector<double> ratios;
  bool align_corners = false;
  bool antialias = false;
  /// For average pooling, in place of all the above.
  std::optional<Window> box;
  /// The gradient: from the result's size back to the input's.
  bool transposed = false;
  /// Adaptive average pooling, which needs only the sizes.
  bool adaptive = false;
  /// What a `box` divides by: its pixels in the padded image, those in the image, or nothing.
  enum class Divisor { Padded, Inside, One } divisor = Divisor::Padded;

  bool operator==(const Resampling&) const = default;
};

/// Along one axis, result i is the sum of weights[t] * input[sources[t]] for t from starts[i] to starts[i + 1].
/// Its sources ascend.
struct AxisTaps {
  std::vector<int32_t> starts = {0};
  std::vector<int32_t> sources;
  std::vector<double> weights;

  /// The most inputs between a result's first and last source.
  int64_t span() const;
};

/// The taps along depth, height and width, for shapes [N, ..., C].
/// The sum is over width of (the sum over depth, then height, of (depth weight * height weight) * input), each a chain
/// of fused multiply-adds from zero.
std::array<AxisTaps, 3> resample_taps(const Resampling& resampling, const Shape& input, const Shape& output);

// Three kernels work on each line of a tensor by itself. Their operands differ in size only along that dimension, and
// indices reach them as floating-point numbers. "gather" takes x and the index. "scatter_add" takes the index and the
// source; each of its sums starts at zero, and takes its terms in order. "cumsum" takes x.

/// The attributes of "gather", "scatter_add" and "cumsum".
struct Axis {
  int dim = 0;
  /// For "scatter_add": it takes the maximum in place of the sum.
  bool keeps_largest = false;

  /// How far apart the neighbours on a line are, in row-major order.
  int64_t step(const Shape& shape) const { return shape.from(dim + 1).product(); }
  int64_t lines(const Shape& shape) const { return shape.product() / shape[dim]; }
  bool operator==(const Axis&) const = default;
};

/// The attributes of "argsort", which a device may lack. For each row of a matrix, it gives the places of the first few
/// values in order. Equal ones keep theirs, and NaN is the largest.
struct SortOrder {
  bool descending = false;

  bool operator==(const SortOrder&) const = default;
};

// "uniform" takes an int64 key, and element i of its result is word i % 4 of Philox's block i / 4.
// "digest" reads its input in memory order. Its attribute is the Layout that gives each position's row-major index.

/// The attributes of "label check", which a device may lack. It fails if its input has a label that is neither a class
/// nor ignored, and otherwise gives the number of classes.
struct LabelRange {
  int64_t classes = 0;
  int64_t ignored = 0;

  bool operator==(const LabelRange&) const = default;
};

}  // namespace tapeline

#pragma GCC visibility pop
