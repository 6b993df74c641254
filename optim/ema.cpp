#include <tapeline/capture.h>
#include <tapeline/ema.h>
#include <tapeline/ops.h>

#include "framework/engine/op_scope.h"
#include "framework/engine/record.h"

namespace tapeline {

Ema::Ema(NamedTensors followed, double decay) : followed_(std::move(followed)) {
  set_decay(decay);
  for (const auto& [name, tensor] : followed_) averages_.emplace_back(name, tensor.detach().clone());
}

void Ema::set_decay(double decay) {
  if (!(decay >= 0 && decay <= 1)) fail<InputError>("the EMA's decay must be from 0 to 1, not {}", decay);
  decay_ = decay;
}

void Ema::update(const Tensor& condition) {
  const OpScope scope("ema");
  for (size_t i = 0; i < averages_.size(); ++i) {
    const Tensor& average = averages_[i].second;
    const Tensor weight =
        varying_number([this] { return 1 - decay_; }, accumulator_dtype(average.dtype()), average.device());
    const Tensor moved = lerp(average, followed_[i].second.detach(), weight);
    average.copy_(condition.defined() ? where(condition, moved, average) : moved);
  }
}

}  // namespace tapeline
