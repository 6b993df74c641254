#pragma once

#include <tapeline/safetensors.h>

#pragma GCC visibility push(default)

namespace tapeline {

/// An exponential moving average of tensors, which starts at their values.
class Ema {
 public:
  Ema(NamedTensors followed, double decay);

  /// average = lerp(average, value, 1 - decay). With a `condition`, a bool of one element, only if that is true.
  void update(const Tensor& condition = {});
  /// For a decay that changes over a run.
  void set_decay(double decay);

  /// The averages, under the followed tensors' names. They share this object's storage: copy_ into them to load.
  const NamedTensors& state_dict() const { return averages_; }

 private:
  NamedTensors followed_;
  NamedTensors averages_;
  double decay_ = 0;
};

}  // namespace tapeline

#pragma GCC visibility pop
