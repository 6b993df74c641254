#pragma once

#include <tapeline/options.h>
#include <tapeline/tensor.h>

#include <array>
#include <string_view>

// Kernels see [N, C, ...] tensors as [N, ..., C], and fewer than three spatial dimensions as a flat volume.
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
  /// `op`.
  static Window over(std::string_view op, const Shape& input, const Shape& size, const Shape& stride,
                     const Shape& padding, const Shape& dilation = {1});
  /// The same, from pooling_options.
  static Window over(std::string_view op, const Shape& input, const Options& options);

  int64_t taps() const { return (*this)[0].size * (*this)[1].size * (*this)[2].size; }
  /// `input` with the output's spatial sizes.
  Shape output_shape(Shape input) const;
};

inline Options pooling_options(const Shape& window = {2}, const Shape& stride = {}, const Shape& padding = {0}) {
  return {{"window", window}, {"stride", stride}, {"padding", padding}};
}

/// Repeats a single value for each of `dims` dimensions.
Shape for_each_dim(std::string_view op, std::string_view what, const Shape& values, int dims);
/// The sizes between N and C.
Shape spatial_sizes(const Shape& channels_last);

/// Checks that x is floating-point [N, C, ...] with 1 to 3 spatial dimensions, and views it as [N, ..., C].
Tensor channels_to_end(std::string_view op, const Tensor& x);
inline Tensor channels_to_front(const Tensor& x) { return x.movedim(-1, 1); }

}  // namespace tapeline
