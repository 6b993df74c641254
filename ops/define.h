#pragma once

#include <tapeline/ops.h>

#include <cmath>

#include "framework/tensor/kernels.h"
#include "framework/tensor/op_scope.h"
#include "framework/tensor/record.h"
#include "framework/tensor/tape.h"

/// An entry of StreamKernels that only a build with CUDA has.
#ifdef TAPELINE_CUDA
#define TAPELINE_ON_CUDA(kernel) \
  { "cuda", kernel }
#else
#define TAPELINE_ON_CUDA(kernel)
#endif

// What the files that define built-in ops share. An op's C++ function only packs its arguments and calls the record.
namespace tapeline {

using Inputs = const std::vector<Tensor>&;

/// Registers a composition that has one result.
inline const Op& register_op(OpDefinition definition, Tensor (*composition)(Inputs, const Options&),
                             StreamKernels kernels = {}) {
  definition.composition = [composition](Inputs x, const Options& options) {
    return std::vector{composition(x, options)};
  };
  return StreamKernels::register_op(std::move(definition), std::move(kernels));
}

inline int64_t whole_number(const Options& options, const std::string& name) {
  const double value = options.number(name);
  if (value != std::floor(value)) fail<InputError>("the option '{}' must be a whole number, not {}", name, value);
  return static_cast<int64_t>(std::clamp(value, -0x1p62, 0x1p62));
}

/// The gradient of an op that has none, and says so in backward.
inline std::vector<Tensor> no_gradient(const GradientCall& /*call*/) { return {}; }

}  // namespace tapeline
