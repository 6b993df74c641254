#pragma once

#include <tapeline/check.h>
#include <tapeline/graph.h>
#include <tapeline/op.h>

#include "framework/engine/tensor_state.h"

// What ops are built from. These functions add nodes to the pending graph, and know nothing of autocast or the tape.
namespace tapeline {

using ElementFormula = std::function<Expr(const Exprs&)>;
/// An argument of a formula.
using Arg = const Expr&;

/// Makes a function of a list from one of N named arguments.
template <size_t N, class Named>
auto positional(Named formula) {
  return [formula](const Exprs& list) {
    return [&]<size_t... I>(std::index_sequence<I...>) { return formula(list[I]...); }
    (std::make_index_sequence<N>());
  };
}

/// The shape that the tensors among `inputs` broadcast to, dense, in the memory order of the first that has it.
Layout broadcast_layout(const std::vector<Operand>& inputs, DType dtype);

/// A new tensor with the formula's value at each index.
Tensor map(const std::vector<Operand>& inputs, DType dtype, const ElementFormula& formula);
/// The same, with a named argument for each input.
template <size_t N, class Named>
Tensor map(const Operand (&inputs)[N], DType dtype, Named formula) {
  return map(std::vector(inputs, inputs + N), dtype, positional<N>(formula));
}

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

/// Runs the op's kernel for its inputs' device, and gives its contiguous results. The caller has checked the shapes.
std::vector<Tensor> launch(const Op& op, const std::vector<Tensor>& inputs, const std::vector<TensorSpec>& results,
                           Attributes attributes = {});

/// What values of `dtype` are computed and summed in.
constexpr DType accumulator_dtype(DType dtype) { return dtype == DType::Float64 ? dtype : DType::Float32; }

/// Records an op that has an expression, with its gradient. Autocast has been applied.
Tensor call_pointwise(const Op& op, std::vector<Operand> inputs, const Options& options, const Tensor& out);

}  // namespace tapeline
