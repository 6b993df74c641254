#pragma once

#include <tapeline/tensor.h>

#include <functional>
#include <optional>

#pragma GCC visibility push(default)

// The tape, beyond `Tensor::backward`.
namespace tapeline {

/// Whether ops on this thread are recorded on the tape.
bool grad_enabled();

/// Keeps this thread's ops off the tape until the end of the scope.
class NoGradScope {
 public:
  NoGradScope();
  ~NoGradScope();
  NoGradScope(const NoGradScope&) = delete;
  NoGradScope& operator=(const NoGradScope&) = delete;

 private:
  bool outer_;
};

struct GradOptions {
  /// The upstream gradient of each output. That of an output with one element may be left out or undefined.
  std::vector<Tensor> grad_outputs;
  /// Keeps the tape for another walk. Without it, as `create_graph`.
  std::optional<bool> retain_graph;
  /// Puts the gradients on the tape, so that they can be differentiated in turn.
  bool create_graph = false;
  /// For `grad`: an input that no output depends on gets an undefined gradient, and is no error.
  bool allow_unused = false;
};

/// The gradient of the outputs for each input, which need not be a leaf. It adds to no leaf's `grad()`.
std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const GradOptions& options = {});
/// Adds to the gradient of every leaf behind the outputs.
void backward(const std::vector<Tensor>& outputs, const GradOptions& options = {});

/// Gets a tensor's whole gradient, and gives one to use in its place, or an undefined tensor to leave it.
using GradientHook = std::function<Tensor(const Tensor& gradient)>;

struct HookHandle {
  void remove() const;

  std::weak_ptr<GradientHook> hook;
};

/// A tensor's hooks run in the order of these calls.
HookHandle register_hook(const Tensor& tensor, GradientHook hook);
/// Makes the `grad()` of an op's result add up as a leaf's does.
void retain_grad(const Tensor& tensor);

using TensorsFunction = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

/// Gives `function(inputs)`, but keeps nothing that its ops save. The backward pass calls it again for that, with the
/// same random numbers and autocast, so no bit changes. Whatever it refers to must live until then.
std::vector<Tensor> checkpoint(const TensorsFunction& function, const std::vector<Tensor>& inputs);
/// Whether this is such a second call, in which a function must not update its own state again.
bool is_recomputing();

/// Puts `results` on the tape as a function of `inputs`. `rule` turns the results' gradients into the inputs', of which
/// an undefined one means zeros. It has no second derivative.
std::vector<Tensor> with_gradient(std::vector<Tensor> results, const std::vector<Tensor>& inputs, TensorsFunction rule);

}  // namespace tapeline

#pragma GCC visibility pop
