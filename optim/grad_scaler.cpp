#include <tapeline/check.h>
#include <tapeline/grad_scaler.h>
#include <tapeline/ops.h>

#include <limits>

#include "framework/autograd/tape.h"
#include "framework/engine/op_scope.h"

namespace tapeline {

GradScaler::GradScaler(const GradScalerOptions& options, const Device& device)
    : options_(options),
      scale_(full({}, options.enabled ? options.init_scale : 1, DType::Float32, device)),
      clean_steps_(zeros({}, DType::Float64, device)) {
  if (!(options.init_scale > 0 && options.init_scale <= std::numeric_limits<float>::max() &&
        options.growth_factor >= 1 && options.backoff_factor > 0 && options.backoff_factor < 1 &&
        options.growth_interval > 0 && options.min_scale > 0)) {
    fail<InputError>(
        "grad_scaler: it needs positive float32 scales, a growth_factor of at least 1, a backoff_factor "
        "between 0 and 1, and a positive growth_interval");
  }
}

Tensor GradScaler::scale(const Tensor& loss) const {
  const OpScope scope("scale_loss");
  if (!options_.enabled) return loss;
  last_used_ = scale_.clone();
  Tensor scaled = loss.to(promote(loss.dtype(), DType::Float32)) * last_used_;
  note_loss_scale(scaled, last_used_);
  return scaled;
}

bool GradScaler::step(Optimizer& optimizer, std::optional<double> max_norm) {
  if (std::ranges::count(round_, &optimizer) > 0) round_.clear();
  const Tensor used = loss_scale_of(optimizer.parameters(), last_used_.defined() ? last_used_ : scale_.clone());
  const GradientCheck check = check_gradients(optimizer.parameters(), used, max_norm);
  optimizer.record_step(check);
  if (round_.empty()) record_update(check.finite);
  const std::vector<float> outcome = stack({check.finite, used}).to_vector();
  const bool finite = outcome[0] != 0;
  if (!finite && !can_back_off(outcome[1])) {
    fail<DivergenceError>("a gradient is not finite at the loss scale {}, and the scale cannot go lower", outcome[1]);
  }
  // An overflow in a later optimizer undoes the round's growth, and several overflows at one scale back off once.
  if (!finite && !round_.empty()) {
    minimum(scale_, used * options_.backoff_factor, scale_);
    clean_steps_.fill_(0);
  }
  round_.push_back(&optimizer);
  return finite;
}

void GradScaler::record_update(const Tensor& finite) {
  if (!options_.enabled) return;
  const OpScope scope("grad_scaler");
  const Tensor clean = where(finite, clean_steps_ + 1, 0);
  const Tensor is_due = ge(clean, options_.growth_interval);
  const Tensor grown = scale_ * options_.growth_factor;
  const Tensor kept = where(logical_and(is_due, isfinite(grown)), grown, scale_);
  where(finite, kept, scale_ * options_.backoff_factor, scale_);
  where(is_due, 0, clean, clean_steps_);
}

bool GradScaler::can_back_off(double scale) const {
  return options_.enabled && scale * options_.backoff_factor >= options_.min_scale;
}

NamedTensors GradScaler::state_dict() const { return {{"scale", scale_}, {"clean_steps", clean_steps_}}; }

}  // namespace tapeline
