// The shapes of windows, which convolutions and pooling share.

#include "ops/define.h"

namespace tapeline {

Volume Volume::of(const Shape& shape) {
  TAPELINE_CHECK(shape.size() >= 3 && shape.size() <= 5, "the shape {} does not have 1 to 3 spatial dimensions",
                 to_string(shape));
  Shape full = shape;
  while (full.size() < 5) full.insert(1, 1);
  return {full[0], full[1], full[2], full[3], full[4]};
}

Window Window::over(std::string_view op, const Shape& input, const Shape& size, const Shape& stride,
                    const Shape& padding, const Shape& dilation, bool ceil_mode) {
  const Shape extents = spatial_sizes(input);
  const int dims = extents.size();
  const Shape sizes = for_each_dim(op, "window", size, dims);
  const Shape strides = for_each_dim(op, "stride", stride, dims);
  const Shape paddings = for_each_dim(op, "padding", padding, dims);
  const Shape dilations = for_each_dim(op, "dilation", dilation, dims);
  Window window;
  for (int dim = 0; dim < dims; ++dim) {
    WindowAxis& axis =
        window[3 - dims + dim] = {extents[dim], 0, sizes[dim], strides[dim], paddings[dim], dilations[dim]};
    TAPELINE_CHECK(axis.size > 0 && axis.stride > 0 && axis.dilation > 0 && axis.padding >= 0,
                   "{}: window {}, stride {} and dilation {} must be positive, and padding {} not negative", op,
                   to_string(size), to_string(stride), to_string(dilation), to_string(padding));
    const int64_t room = axis.input + 2 * axis.padding - axis.span() + (ceil_mode ? axis.stride - 1 : 0);
    TAPELINE_CHECK(room >= 0, "{}: the window {} is larger than the input's {} with padding {}", op, to_string(sizes),
                   to_string(extents), to_string(paddings));
    axis.output = room / axis.stride + 1;
    if (ceil_mode && axis.input_index(axis.output - 1, 0) >= axis.input) --axis.output;
  }
  return window;
}

Window Window::over(std::string_view op, const Shape& input, const Options& options) {
  const Shape size = options.integers("window"), stride = options.integers("stride");
  return over(op, input, size, stride.empty() ? size : stride, options.integers("padding"),
              options.has("dilation") ? options.integers("dilation") : Shape{1}, options.flag("ceil_mode"));
}

Shape Window::output_shape(Shape input) const {
  for (int dim = 1; dim < input.size() - 1; ++dim) input[dim] = (*this)[dim + 4 - input.size()].output;
  return input;
}

Shape for_each_dim(std::string_view op, std::string_view what, const Shape& values, int dims) {
  TAPELINE_CHECK(values.size() == 1 || values.size() == dims, "{}: the {} {} does not fit {} spatial dimensions", op,
                 what, to_string(values), dims);
  return values.size() == 1 ? Shape::filled(dims, values[0]) : values;
}

Shape spatial_sizes(const Shape& channels_last) {
  Volume::of(channels_last);
  return Shape(std::span(channels_last.begin() + 1, channels_last.end() - 1));
}

Tensor channels_to_end(std::string_view op, const Tensor& x) {
  TAPELINE_CHECK(x.dim() >= 3 && x.dim() <= 5, "{}: the input {} is not [N, C] and 1 to 3 spatial dimensions", op,
                 to_string(x.shape()));
  TAPELINE_CHECK(is_floating(x.dtype()), "{}: it needs a floating-point input, not {}", op, to_string(x.dtype()));
  return x.movedim(1, -1);
}

}  // namespace tapeline
