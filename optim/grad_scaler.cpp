#include <tapeline/grad_scaler.h>
#include <tapeline/ops.h>

#include <limits>

#include "framework/base/check.h"
#include "framework/tensor/op_scope.h"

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
  return options_.enabled ? loss.to(promote(loss.dtype(), DType::Float32)) * scale_ : loss;
}

bool GradScaler::step(Optimizer& optimizer, std::optional<double> max_norm) {
  const Tensor used = scale_.clone();
  const GradientCheck check = check_gradients(optimizer.parameters(), used, max_norm);
  optimizer.record_step(check);
  record_update(check.finite);
  const std::vector<float> outcome = stack({check.finite, used}).to_vector();
  if (outcome[0] == 0 && !can_back_off(outcome[1])) {
    fail<DivergenceError>("a gradient is not finite at the loss scale {}, and the scale cannot go lower", outcome[1]);
  }
  return outcome[0] != 0;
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
