#pragma once

#include <tapeline/autograd.h>
#include <tapeline/tensor.h>

#include <functional>

namespace tapeline {

/// Gives one gradient for each input; those not `needed` may be undefined. The tape sums a gradient over broadcast
/// dimensions and converts it to its input's dtype. A rule must reach tensors through `saved`, not by capturing them.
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

// A leaf's gradient remembers the loss scale that it carries, since that may change before its optimizer steps.

/// `scaled_loss` is a new tensor, and `scale` is never written again.
void note_loss_scale(const Tensor& scaled_loss, const Tensor& scale);
/// Brings the leaves' gradients to one loss scale, and gives it. It is `otherwise` if none carries one.
Tensor loss_scale_of(const std::vector<Tensor>& leaves, const Tensor& otherwise);

/// The rule of an op that only copies or converts.
std::vector<Tensor> pass_gradient(const Tensor& gradient, const std::vector<Tensor>& saved,
                                  const std::vector<bool>& needed);

}  // namespace tapeline
