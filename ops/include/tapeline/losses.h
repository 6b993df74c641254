#pragma once

#include <tapeline/options.h>
#include <tapeline/registry.h>
#include <tapeline/tensor.h>

#include <functional>

#pragma GCC visibility push(default)

/// Each loss is the mean over what is scored, and 0 where nothing is.
namespace tapeline {

inline constexpr int kIgnoreIndex = -100;

// Logits are [N, C, ...] and labels [N, ...]. A label that is neither a class nor ignored is an InputError on the CPU,
// when the loss is read. On other devices it makes the loss NaN.

/// It also takes soft labels: probabilities in the shape of the logits, of which none is ignored.
Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const Tensor& class_weights = {},
                     int64_t ignore_index = kIgnoreIndex, double label_smoothing = 0);
/// Cross-entropy with each term times (1 - p)^gamma, where p is the right class's probability.
Tensor focal_loss(const Tensor& logits, const Tensor& labels, double gamma = 2, int64_t ignore_index = kIgnoreIndex);
/// One minus the mean over the classes but 0 of (2 sum(p t) + 1) / (sum(p) + sum(t) + 1), summed over the whole batch.
Tensor dice_loss(const Tensor& logits, const Tensor& labels, int64_t ignore_index = kIgnoreIndex);

// The target has the prediction's shape. `scored`, if defined, broadcasts to it and is 0 where nothing counts.

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, const Tensor& scored = {});
Tensor mse_loss(const Tensor& prediction, const Tensor& target, const Tensor& scored = {});
Tensor l1_loss(const Tensor& prediction, const Tensor& target, const Tensor& scored = {});

/// What the trainer gives a loss.
struct LossInput {
  /// float32 [N, C, ...]. Autocast is off, unless the loss sets `under_autocast`.
  Tensor prediction;
  /// Segmentation: int16 labels [N, ...], with kIgnoreIndex. Regression: float32 [N, C, ...].
  Tensor target;
  /// Only for regression: [N, 1, ...], 0 on padding.
  Tensor scored;
};

struct Loss : std::function<Tensor(const LossInput&)> {
  using function::function;

  /// Set it to promise that the loss is replayable, in the words of <tapeline/capture.h>. The trainer may then stop
  /// calling it.
  bool replayable = false;
  /// Set it to run under the run's autocast, with the prediction as the model gave it. The built-in losses do, since
  /// each is an op whose cast policy, float32 by default, a config may change.
  bool under_autocast = false;
};
using LossFactory = std::function<Loss(const Options&)>;

/// The losses that a config can name: cross_entropy (class_weights, label_smoothing), dice, focal (gamma), bce, mse and
/// l1. Given labels, bce compares each channel with its class's mask, and mse and l1 do so after a softmax.
Registry<LossFactory>& losses();

}  // namespace tapeline

#pragma GCC visibility pop
