#pragma once

#include <tapeline/module.h>
#include <tapeline/options.h>
#include <tapeline/registry.h>

#include <functional>

#pragma GCC visibility push(default)

namespace tapeline {

/// What the trainer trains: it maps [N, in_channels, ...] to [N, out_channels, ...] of the same size.
class Model : public Module {
 public:
  /// A multiple of the stride of every axis.
  virtual int64_t total_stride() const { return 1; }

  struct WeightedOutput {
    Tensor prediction;
    double weight = 1;
  };
  /// Training minimises the weighted sum of these outputs' losses. Each has the input's size.
  virtual std::vector<WeightedOutput> training_outputs(const Tensor& x) { return {{forward(x)}}; }

  /// How much the model shrinks each of its `dims` axes. Validation and prediction pad images to multiples of these.
  virtual Shape axis_strides(int dims) const { return Shape::filled(dims, total_stride()); }

  /// Set it to promise that `training_outputs` is replayable, in the words of <tapeline/capture.h>. The trainer may
  /// then stop calling it.
  bool replayable = false;
};

/// The options always hold `dims`, `in_channels` and `out_channels`.
using ModelFactory = std::function<std::unique_ptr<Model>(const Options&)>;

/// The models that a config can name. "unet" takes UNetOptions' members, with enums as the config spells them, and the
/// activation's options as "activation.NAME".
Registry<ModelFactory>& models();

}  // namespace tapeline

#pragma GCC visibility pop
