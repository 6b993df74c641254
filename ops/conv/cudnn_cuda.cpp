#include "ops/conv/cudnn_cuda.h"

#include "framework/base/check.h"

namespace tapeline::cuda {
namespace {

cudnnDataType_t data_type(DType dtype) {
  if (is_low_precision(dtype)) return dtype == DType::Float16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  return dtype == DType::Float32 ? CUDNN_DATA_FLOAT : CUDNN_DATA_DOUBLE;
}

/// The default type allows TF32.
cudnnMathType_t math_type(DType dtype, bool exact) {
  if (is_low_precision(dtype)) return CUDNN_TENSOR_OP_MATH;
  return dtype == DType::Float32 && exact ? CUDNN_FMA_MATH : CUDNN_DEFAULT_MATH;
}

template <class Descriptor>
std::shared_ptr<Descriptor> make_descriptor(const Function<cudnnStatus_t(Descriptor**)>& create,
                                            const Function<cudnnStatus_t(Descriptor*)>& destroy) {
  Descriptor* descriptor = nullptr;
  create(&descriptor);
  return {descriptor, [destroy](Descriptor* used) { return destroy.unchecked(used); }};
}

/// One of the three tensors. `order` lists its dimensions as cuDNN does: samples or outputs, channels, then space.
struct Described {
  Described(const Shape& shape, const Shape& order, DType dtype, bool channels_last)
      : layout(Layout::dense(shape, dtype, channels_last ? with_second_last(order) : order)) {
    if (shape.product() > INT32_MAX) {
      fail<InputError>("conv: a tensor of {} is beyond cuDNN's limit of 2^31 - 1 elements; {}", to_string(shape),
                       kMemoryAdvice);
    }
    for (const int64_t dim : order) {
      sizes.push_back(static_cast<int>(shape[dim]));
      strides.push_back(static_cast<int>(layout.strides[dim]));
    }
    // cuDNN has no 1-D convolution, so that is one of height 1.
    if (order.size() == 3) {
      strides.insert(strides.begin() + 2, sizes[2] * strides[2]);
      sizes.insert(sizes.begin() + 2, 1);
    }
  }

  static Shape with_second_last(Shape order) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    return order;
  }

  std::shared_ptr<cudnnTensorStruct> tensor() const {
    auto descriptor = make_descriptor(CUDNN(cudnnCreateTensorDescriptor), CUDNN(cudnnDestroyTensorDescriptor));
    CUDNN(cudnnSetTensorNdDescriptor)
    (descriptor.get(), data_type(layout.dtype), std::ssize(sizes), sizes.data(), strides.data());
    return descriptor;
  }

  Layout layout;
  std::vector<int> sizes, strides;
};

}  // namespace

ConvDescriptors::ConvDescriptors(const ConvGeometry& geometry, DType dtype, bool channels_last, bool exact) {
  const int rank = geometry.input_shape.size();
  const Shape tensor_order = inverse_order(channels_last_order(rank));
  Shape weight_order = natural_order(rank - 2);
  weight_order.insert(0, rank - 2);
  weight_order.insert(0, rank - 1);
  const Described x(geometry.input_shape, tensor_order, dtype, channels_last);
  const Described w(geometry.weight_shape, weight_order, dtype, channels_last);
  const Described y(geometry.output_shape, tensor_order, dtype, channels_last);
  input_layout = x.layout;
  weight_layout = w.layout;
  output_layout = y.layout;
  input = x.tensor();
  output = y.tensor();
  weight = make_descriptor(CUDNN(cudnnCreateFilterDescriptor), CUDNN(cudnnDestroyFilterDescriptor));
  const cudnnTensorFormat_t format = channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW;
  CUDNN(cudnnSetFilterNdDescriptor)(weight.get(), data_type(dtype), format, std::ssize(w.sizes), w.sizes.data());

  std::vector<int> padding, stride, dilation;
  for (const WindowAxis& axis : std::span(geometry.window).last(x.sizes.size() - 2)) {
    padding.push_back(static_cast<int>(axis.padding));
    stride.push_back(static_cast<int>(axis.stride));
    dilation.push_back(static_cast<int>(axis.dilation));
  }
  conv = make_descriptor(CUDNN(cudnnCreateConvolutionDescriptor), CUDNN(cudnnDestroyConvolutionDescriptor));
  const cudnnDataType_t sums = dtype == DType::Float64 ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT;
  CUDNN(cudnnSetConvolutionNdDescriptor)
  (conv.get(), std::ssize(padding), padding.data(), stride.data(), dilation.data(), CUDNN_CROSS_CORRELATION, sums);
  CUDNN(cudnnSetConvolutionGroupCount)(conv.get(), static_cast<int>(geometry.groups));
  CUDNN(cudnnSetConvolutionMathType)(conv.get(), math_type(dtype, exact));
}

}  // namespace tapeline::cuda
