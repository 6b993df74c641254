#pragma once

#include <tapeline/options.h>
#include <tapeline/registry.h>
#include <tapeline/safetensors.h>
#include <tapeline/tensor.h>

#include <functional>
#include <memory>
#include <optional>

#pragma GCC visibility push(default)

namespace tapeline {

/// What one pass over the gradients found. Each is a tensor of one element, so that nothing waits for its value.
struct GradientCheck {
  /// Of the unscaled gradients, before clipping.
  Tensor norm;
  /// Bool: whether the norm is finite.
  Tensor finite;
  /// Unscales and clips a gradient.
  Tensor factor;
};

/// `scale`, if defined, is what the gradients are too large by: the loss scale, times the number of summed
/// micro-batches.
GradientCheck check_gradients(const std::vector<Tensor>& parameters, const Tensor& scale = {},
                              std::optional<double> max_norm = {});

/// Scales the gradients in place to a total norm of at most `max_norm`, and gives the norm that they had.
Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm);

/// Some of an optimizer's parameters, with settings of their own.
struct ParameterGroup {
  std::vector<Tensor> parameters;
  /// Multiplies the optimizer's learning rate.
  double lr_scale = 1;
  /// If empty, the optimizer's own.
  std::optional<double> weight_decay;
};

/// A subclass declares its state and says how one parameter moves. Unscaling, clipping and skipping happen here.
class Optimizer {
 public:
  virtual ~Optimizer() = default;
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  /// Updates the parameters that have a gradient, and runs the pending graph.
  void step();
  /// Updates with gradients times `check.factor`, or changes nothing unless `check.finite`. It only records the ops, so
  /// that a whole training step can be one plan.
  void record_step(const GradientCheck& check);
  void zero_grad();

  /// Moves parameters of this optimizer into a new group, out of any earlier one.
  void add_group(const ParameterGroup& group);

  /// Inside `begin_step` and `update`, that of the group being updated.
  double lr() const { return lr_ * groups_[group_].lr_scale; }
  void set_lr(double lr) { lr_ = lr; }
  const std::vector<Tensor>& parameters() const { return parameters_; }

  /// "steps", "SLOT.INDEX" for each slot and parameter, and "missed_steps", which counts for each parameter the steps
  /// at which it had no gradient. They share the optimizer's storage: copy_ into them to load.
  NamedTensors state_dict() const;

  /// Set it to promise that `begin_step` and `update` are replayable, in the words of <tapeline/capture.h>. They must
  /// then take the learning rate from `of_lr`, and the trainer may stop calling them.
  bool replayable = false;

 protected:
  /// Each parameter gets one tensor of zeros for each name in `slots`.
  Optimizer(std::vector<Tensor> parameters, double lr, std::vector<std::string> slots = {});

  /// Called before the updates of each group. `number` counts the steps not skipped, from 1, as a float64 tensor.
  virtual void begin_step(const Tensor& /*number*/) {}
  /// For `begin_step`: a vector of each parameter's own `number`, which leaves out the steps that it missed.
  Tensor own_step_numbers(const Tensor& number) const;
  /// For `update`: its parameter's entry in such a vector.
  Tensor own_entry(const Tensor& per_parameter) const { return per_parameter.select(0, updating_); }
  /// The decay of the group being updated, or else `own`. An optimizer that never asks refuses a group with a decay.
  double group_weight_decay(double own);
  /// `formula(lr())` in the arithmetic of `like`, in a form that follows `set_lr` when a step is replayed.
  Tensor of_lr(const std::function<double(double)>& formula, const Tensor& like) const;
  /// Gives the parameter's new value, and replaces the entries of `slots` with theirs. It writes nothing in place.
  virtual Tensor update(const Tensor& parameter, const Tensor& gradient, std::vector<Tensor>& slots) = 0;

 private:
  std::vector<Tensor> parameters_;
  double lr_;
  std::vector<std::string> slot_names_;
  std::vector<std::vector<Tensor>> slots_;
  Tensor steps_;
  Tensor missed_steps_;
  int64_t updating_ = 0;
  /// The first group is that of all parameters which are in no other.
  std::vector<ParameterGroup> groups_ = std::vector<ParameterGroup>(1);
  std::vector<size_t> group_of_;
  size_t group_ = 0;
  bool asked_for_decay_ = false;
};

// PyTorch's options, defaults and formulas.

struct SgdOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class Sgd : public Optimizer {
 public:
  explicit Sgd(std::vector<Tensor> parameters, const SgdOptions& options = {});

 private:
  void begin_step(const Tensor& number) override;
  Tensor update(const Tensor& parameter, const Tensor& gradient, std::vector<Tensor>& slots) override;

  SgdOptions options_;
  Tensor undamped_;
};

struct AdamOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  /// Without it, 0 for Adam and 0.01 for AdamW.
  std::optional<double> weight_decay;
  bool amsgrad = false;
};

class Adam : public Optimizer {
 public:
  explicit Adam(std::vector<Tensor> parameters, const AdamOptions& options = {})
      : Adam(std::move(parameters), options, false) {}

 protected:
  Adam(std::vector<Tensor> parameters, const AdamOptions& options, bool decoupled_decay);

 private:
  void begin_step(const Tensor& number) override;
  Tensor update(const Tensor& parameter, const Tensor& gradient, std::vector<Tensor>& slots) override;

  AdamOptions options_;
  bool decoupled_decay_;
  Tensor step_size_;
  Tensor root_correction_;
};

class AdamW : public Adam {
 public:
  explicit AdamW(std::vector<Tensor> parameters, const AdamOptions& options = {})
      : Adam(std::move(parameters), options, true) {}
};

using OptimizerFactory = std::function<std::unique_ptr<Optimizer>(std::vector<Tensor> parameters, const Options&)>;

/// The optimizers that a config can name: sgd, adam and adamw.
Registry<OptimizerFactory>& optimizers();

}  // namespace tapeline

#pragma GCC visibility pop
