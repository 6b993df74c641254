#pragma once

#include <tapeline/op.h>

#include "framework/base/check.h"
#include "framework/numeric/primitives.h"
#include "framework/tensor/tensor_state.h"

// What ops are built from. These functions add nodes to the pending graph, and know nothing of autocast or the tape.
namespace tapeline {

using ElementFormula = std::function<Expr(const Exprs&)>;

/// The shape that the tensors among `inputs` broadcast to, dense, in the memory order of the first that has it.
Layout broadcast_layout(const std::vector<Operand>& inputs, DType dtype);

/// A new tensor with the formula's value at each index.
Tensor map(const std::vector<Operand>& inputs, DType dtype, const ElementFormula& formula);

enum class Write {
  Fresh,    ///< nothing has touched the target's elements yet
  InPlace,  ///< checks for overlap with the inputs, and raises the version
};

void map_into(const Tensor& target, const std::vector<Operand>& inputs, const ElementFormula& formula, Write write);
void copy_into(const Tensor& target, const Operand& source, Write write);
/// A new tensor with `source`'s values, broadcast and converted to a dense layout.
Tensor copy_as(const Tensor& source, const Layout& layout);

/// Folds `dims` with Add, Minimum or Maximum, in float32 or wider. They stay in the result, with size 1.
Tensor reduce(const Tensor& x, const Shape& dims, Primitive fold, DType dtype);
/// Undoes broadcasting: sums `x` down to `shape`.
Tensor sum_to(const Tensor& x, const Shape& shape, DType dtype);

/// Runs an opaque op's kernel, and gives its contiguous outputs.
std::vector<Tensor> launch(const Op& op, const std::vector<Tensor>& inputs, const Options& options);

/// What values of `dtype` are computed and summed in.
constexpr DType accumulator_dtype(DType dtype) { return dtype == DType::Float64 ? dtype : DType::Float32; }

}  // namespace tapeline
