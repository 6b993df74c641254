#pragma once

#include <tapeline/optimizer.h>

#pragma GCC visibility push(default)

namespace tapeline {

struct GradScalerOptions {
  /// Disabled, the scale stays 1.
  bool enabled = true;
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
  double min_scale = 0x1p-14;
};

/// Training cannot go on: its values are no longer finite.
class DivergenceError : public Error {
 public:
  using Error::Error;
};

/// Keeps float16 gradients in range by scaling the loss.
class GradScaler {
 public:
  explicit GradScaler(const GradScalerOptions& options = {}, const Device& device = {});

  Tensor scale(const Tensor& loss) const;

  /// Unscales, clips, steps unless a gradient is not finite, updates the scale, and says whether it stepped.
  /// Throws DivergenceError where skipping cannot help: see can_back_off. Several optimizers may share a scaler: the
  /// scale then changes once in each round, which ends when one of them steps again.
  bool step(Optimizer& optimizer, std::optional<double> max_norm = {});

  /// The float32 scale, in the scaler's own storage.
  const Tensor& loss_scale() const { return scale_; }
  /// Records the change of scale after a step. `finite` is GradientCheck::finite.
  void record_update(const Tensor& finite);
  /// Whether the scaler is enabled, and an overflow at `scale` leaves it at or above the floor.
  bool can_back_off(double scale) const;

  /// "scale" and "clean_steps". They share the scaler's storage: copy_ into them to load.
  NamedTensors state_dict() const;

 private:
  GradScalerOptions options_;
  Tensor scale_;
  Tensor clean_steps_;
  mutable Tensor last_used_;
  /// The optimizers that have stepped in this round.
  std::vector<const Optimizer*> round_;
};

}  // namespace tapeline

#pragma GCC visibility pop
