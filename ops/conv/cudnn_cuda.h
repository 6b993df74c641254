#pragma once

#include <cudnn.h>

#include <memory>

#include "framework/base/layout.h"
#include "framework/cuda/library.h"
#include "ops/conv/geometry.h"

namespace tapeline::cuda {

/// A convolution as cuDNN is told of it, and the layouts that this promises. It needs no GPU.
struct ConvDescriptors {
  /// Throws an InputError for tensors beyond cuDNN's limit. TF32 is only for float32 that need not be `exact`.
  ConvDescriptors(const ConvGeometry& geometry, DType dtype, bool channels_last, bool exact);

  /// In the kernels' order of dimensions.
  Layout input_layout, weight_layout, output_layout;
  std::shared_ptr<cudnnTensorStruct> input, output;
  std::shared_ptr<cudnnFilterStruct> weight;
  std::shared_ptr<cudnnConvolutionStruct> conv;
};

}  // namespace tapeline::cuda
