#include <tapeline/ops.h>
#include <tapeline/optimizer.h>

#include "framework/engine/record.h"

namespace tapeline {
namespace {

using Names = std::vector<std::string>;

/// lerp for a weight that is known as the formula is made, which saves choosing its form for each element.
Tensor moved_towards(const Tensor& start, const Tensor& end, double weight) {
  if (weight >= 0.5) return lerp(start, end, weight);
  return map({start, end, weight}, start.dtype(),
             [](Arg start, Arg end, Arg weight) { return fma(weight, end - start, start); });
}

}  // namespace

Sgd::Sgd(std::vector<Tensor> parameters, const SgdOptions& options)
    : Optimizer(std::move(parameters), options.lr, options.momentum != 0 ? Names{"momentum_buffer"} : Names()),
      options_(options) {
  if (!(options.momentum >= 0 && options.weight_decay >= 0))
    fail<InputError>("sgd: momentum and weight_decay must not be negative");
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0))
    fail<InputError>("sgd: nesterov needs a momentum, and no dampening");
}

// The first gradient enters the momentum whole.
void Sgd::begin_step(const Tensor& number) {
  undamped_ = map({own_step_numbers(number), options_.dampening}, accumulator_dtype(parameters()[0].dtype()),
                  [](Arg step, Arg dampening) { return where(eq(step, 1), 1, 1 - dampening); });
}

Tensor Sgd::update(const Tensor& parameter, const Tensor& gradient, std::vector<Tensor>& slots) {
  const double decay = group_weight_decay(options_.weight_decay);
  Tensor direction = decay != 0 ? gradient + parameter * decay : gradient;
  if (options_.momentum != 0) {
    slots[0] = slots[0] * options_.momentum + direction * own_entry(undamped_);
    direction = options_.nesterov ? direction + slots[0] * options_.momentum : slots[0];
  }
  return parameter - direction * of_lr(std::identity(), parameter);
}

Adam::Adam(std::vector<Tensor> parameters, const AdamOptions& options, bool decoupled_decay)
    : Optimizer(std::move(parameters), options.lr,
                options.amsgrad ? Names{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"} : Names{"exp_avg", "exp_avg_sq"}),
      options_(options),
      decoupled_decay_(decoupled_decay) {
  options_.weight_decay = options.weight_decay.value_or(decoupled_decay ? 0.01 : 0);
  const auto is_share = [](double beta) { return beta >= 0 && beta < 1; };
  if (!is_share(options.betas.first) || !is_share(options.betas.second) || !(options.eps >= 0) ||
      !(options_.weight_decay >= 0)) {
    fail<InputError>("adam: betas must be in [0, 1), and eps and weight_decay not negative");
  }
}

void Adam::begin_step(const Tensor& number) {
  const DType dtype = accumulator_dtype(parameters()[0].dtype());
  const Tensor steps = own_step_numbers(number);
  step_size_ = (of_lr(std::identity(), steps) / (1 - pow(options_.betas.first, steps))).to(dtype);
  root_correction_ = (1 / sqrt(1 - pow(options_.betas.second, steps))).to(dtype);
}

Tensor Adam::update(const Tensor& parameter, const Tensor& gradient, std::vector<Tensor>& slots) {
  const double decay = group_weight_decay(*options_.weight_decay);
  const Tensor direction = decay != 0 && !decoupled_decay_ ? gradient + parameter * decay : gradient;
  slots[0] = moved_towards(slots[0], direction, 1 - options_.betas.first);
  slots[1] = moved_towards(slots[1], square(direction), 1 - options_.betas.second);
  if (options_.amsgrad) slots[2] = maximum(slots[2], slots[1]);
  const Tensor kept = of_lr([shrink = decoupled_decay_ ? decay : 0](double lr) { return 1 - lr * shrink; }, parameter);
  return map(
      {parameter, kept, own_entry(step_size_), slots[0], slots.back(), own_entry(root_correction_), options_.eps},
      parameter.dtype(), [](Arg weight, Arg kept, Arg step_size, Arg m, Arg v, Arg correction, Arg eps) {
        return weight * kept - step_size * (m / fma(sqrt(v), correction, eps));
      });
}

}  // namespace tapeline
