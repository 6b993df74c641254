#include <tapeline/autograd.h>
#include <tapeline/capture.h>
#include <tapeline/execution.h>
#include <tapeline/ops.h>
#include <tapeline/optimizer.h>

#include "framework/engine/op_scope.h"
#include "framework/engine/record.h"

namespace tapeline {

GradientCheck check_gradients(const std::vector<Tensor>& parameters, const Tensor& scale,
                              std::optional<double> max_norm) {
  const OpScope scope("gradient_norm");
  const NoGradScope no_grad;
  const Device device = parameters.empty() ? Device() : parameters[0].device();
  const Tensor unscale = scale.defined() ? 1 / scale.to(DType::Float32) : ones({}, DType::Float32, device);
  std::vector<Tensor> squares{zeros({}, DType::Float32, device)};
  for (const Tensor& parameter : parameters) {
    Tensor gradient = parameter.grad();
    if (!gradient.defined()) continue;
    // A weight is summed for each output first, over [taps, inputs]. That runs along its memory on every device.
    Shape dims = natural_order(gradient.dim());
    if (gradient.dim() > 2) {
      gradient = gradient.movedim(1, -1);
      dims.erase(0);
    }
    squares.push_back(sum(square(gradient.to(accumulator_dtype(gradient.dtype())) * unscale), dims));
  }
  // In a loop of their own, these short sums can share launches.
  for (Tensor& part : squares) part = part.dim() > 0 ? sum(part) : part;
  const Tensor norm = sqrt(sum(stack(squares)));
  return {norm, isfinite(norm), max_norm ? unscale * minimum(*max_norm / (norm + 1e-6), 1) : unscale};
}

Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm) {
  const GradientCheck check = check_gradients(parameters, {}, max_norm);
  for (const Tensor& parameter : parameters) {
    if (parameter.grad().defined()) mul(parameter.grad(), check.factor, parameter.grad());
  }
  return check.norm;
}

Optimizer::Optimizer(std::vector<Tensor> parameters, double lr, std::vector<std::string> slots)
    : parameters_(std::move(parameters)), lr_(lr), slot_names_(std::move(slots)), group_of_(parameters_.size()) {
  if (parameters_.empty()) fail<InputError>("an optimizer needs at least one parameter");
  if (!(lr >= 0)) fail<InputError>("the learning rate {} is negative", lr);
  for (const Tensor& parameter : parameters_) {
    std::vector<Tensor>& own = slots_.emplace_back();
    while (own.size() < slot_names_.size()) own.push_back(zeros_like(parameter));
  }
  steps_ = zeros({}, DType::Float64, parameters_[0].device());
  missed_steps_ = zeros({std::ssize(parameters_)}, DType::Float64, steps_.device());
}

void Optimizer::add_group(const ParameterGroup& group) {
  if (!(group.lr_scale >= 0 && group.weight_decay.value_or(0) >= 0))
    fail<InputError>("a group's lr_scale and weight_decay must not be negative");
  std::vector<size_t> moved = group_of_;
  for (const Tensor& member : group.parameters) {
    const auto found = std::ranges::find(parameters_, member.identity(), &Tensor::identity);
    if (found == parameters_.end()) fail<InputError>("a group has a parameter that the optimizer was not given");
    moved[found - parameters_.begin()] = groups_.size();
  }
  group_of_ = std::move(moved);
  groups_.push_back({{}, group.lr_scale, group.weight_decay});
}

double Optimizer::group_weight_decay(double own) {
  asked_for_decay_ = true;
  return groups_[group_].weight_decay.value_or(own);
}

Tensor Optimizer::of_lr(const std::function<double(double)>& formula, const Tensor& like) const {
  return varying_number([this, formula, group = group_] { return formula(lr_ * groups_[group].lr_scale); },
                        accumulator_dtype(like.dtype()), like.device());
}

Tensor Optimizer::own_step_numbers(const Tensor& number) const { return number - missed_steps_; }

void Optimizer::step() {
  record_step({});
  evaluate();
}

void Optimizer::record_step(const GradientCheck& check) {
  const OpScope scope("optimizer");
  const NoGradScope no_grad;
  const auto assign = [&](const Tensor& target, const Tensor& value) {
    target.copy_(check.finite.defined() ? where(check.finite, value, target) : value);
  };
  const Tensor number = steps_ + 1;
  std::vector<double> missed(parameters_.size());
  const auto update_group = [&] {
    begin_step(number);
    for (size_t index = 0; index < parameters_.size(); ++index) {
      if (group_of_[index] != group_) continue;
      const Tensor& parameter = parameters_[index];
      const Tensor gradient = parameter.grad();
      missed[index] = gradient.defined() ? 0 : 1;
      if (!gradient.defined()) continue;
      updating_ = static_cast<int64_t>(index);
      std::vector<Tensor> slots = slots_[index];
      const Tensor value = update(parameter, check.factor.defined() ? gradient * check.factor : gradient, slots);
      if (groups_[group_].weight_decay && !asked_for_decay_)
        fail<InputError>("a group has a weight_decay, but this optimizer does not call group_weight_decay");
      assign(parameter, value);
      for (size_t slot = 0; slot < slot_names_.size(); ++slot) assign(slots_[index][slot], slots.at(slot));
    }
  };
  // Outside a step, `lr` is that of the first group, also after an error.
  const ScopedValue reset(group_, 0);
  for (group_ = 0; group_ < groups_.size(); ++group_) update_group();
  assign(steps_, number);
  if (std::ranges::count(missed, 1) == 0) return;
  assign(missed_steps_, missed_steps_ + Tensor::from(missed, missed_steps_.shape(), steps_.device()));
}

void Optimizer::zero_grad() {
  for (const Tensor& parameter : parameters_) parameter.set_grad({});
}

NamedTensors Optimizer::state_dict() const {
  NamedTensors state{{"steps", steps_}};
  for (size_t index = 0; index < slots_.size(); ++index) {
    for (size_t slot = 0; slot < slot_names_.size(); ++slot) {
      state.emplace_back(fmt::format("{}.{}", slot_names_[slot], index), slots_[index][slot]);
    }
  }
  state.emplace_back("missed_steps", missed_steps_);
  return state;
}

}  // namespace tapeline
