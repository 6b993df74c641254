#pragma once

#include <tapeline/autograd.h>
#include <tapeline/tensor.h>

#include <functional>

#include "framework/engine/record.h"

namespace tapeline {

/// What `grad_enabled` gives.
inline thread_local bool taping = true;

/// Gives one gradient for each input; those not `needed` may be undefined. The tape sums a gradient over broadcast
/// dimensions and converts it to its input's dtype. A rule must reach tensors through `saved`, not by capturing them.
///
/// For second derivatives a rule runs on the tape, so it is made of ops, `taped_map` and `taped_sum`. The saved inputs
/// and results are then in their places on the tape, and a gradient that reaches another saved tensor is an error.
using GradientRule = std::function<std::vector<Tensor>(const Tensor& gradient, const std::vector<Tensor>& saved,
                                                       const std::vector<bool>& needed)>;

/// The same for an op with several results. The gradient of one that the loss does not depend on is undefined.
using JointGradientRule = std::function<std::vector<Tensor>(
    std::vector<Tensor> gradients, const std::vector<Tensor>& saved, const std::vector<bool>& needed)>;

/// Whether a result of these inputs goes on the tape. Inputs may be undefined.
bool needs_tape(const std::vector<Tensor>& inputs);

/// Puts a new tensor on the tape, if it needs to be there, under the current op's name.
void record_gradient(const Tensor& result, const std::vector<Tensor>& inputs, const std::vector<Tensor>& saved,
                     GradientRule rule);
void record_joint_gradient(const std::vector<Tensor>& results, const std::vector<Tensor>& inputs,
                           const std::vector<Tensor>& saved, JointGradientRule rule);

/// `map` and a `reduce` that adds, with their gradients.
Tensor taped_map(const std::vector<Operand>& inputs, DType dtype, const ElementFormula& formula);
template <size_t N, class Named>
Tensor taped_map(const Operand (&inputs)[N], DType dtype, Named formula) {
  return taped_map(std::vector(inputs, inputs + N), dtype, positional<N>(formula));
}
Tensor taped_sum(const Tensor& x, const Shape& dims, DType dtype);
/// A saved `value` with the gradient of its `twin`, which is the same function of the inputs, made on the tape.
Tensor in_place_of(const Tensor& twin, const Tensor& value);

// A leaf's gradient remembers the loss scale that it carries, since that may change before its optimizer steps.

/// `scaled_loss` is a new tensor, and `scale` is never written again.
void note_loss_scale(const Tensor& scaled_loss, const Tensor& scale);
/// Brings the leaves' gradients to one loss scale, and gives it. It is `otherwise` if none carries one.
Tensor loss_scale_of(const std::vector<Tensor>& leaves, const Tensor& otherwise);

/// The rule of an op that only copies or converts.
std::vector<Tensor> pass_gradient(const Tensor& gradient, const std::vector<Tensor>& saved,
                                  const std::vector<bool>& needed);
/// That of a sum over some dimensions of this shape.
GradientRule spread_gradient(const Shape& shape);
/// That of an op that has none, which backward then says.
inline const auto no_gradients = [](const auto&...) { return std::vector<Tensor>(); };

}  // namespace tapeline
