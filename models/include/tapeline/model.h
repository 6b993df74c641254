#pragma once

#include <tapeline/module.h>
#include <tapeline/options.h>
#include <tapeline/registry.h>

#include <functional>

#pragma GCC visibility push(default)

namespace tapeline {

/// What the trainer trains. For the imaging tasks it maps [N, in_channels, ...] to [N, out_channels, ...] of one size.
class Model : public Module {
 public:
  /// For a model of several inputs, such as an image and a timestep. By default it refuses any conditions.
  virtual Tensor forward_with(const Tensor& x, const std::vector<Tensor>& conditions);

  /// Takes the tensors of `model.encoder_weights`, once, before a new run's first step. By default they are those of
  /// the child "encoder", under that name or at the top. Gives the number of input channels that they were made for,
  /// or 0 if it does not know.
  virtual int64_t load_encoder(const NamedTensors& state);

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

/// The options that the trainer gives every model. A model's own settings can start from them.
struct ModelShape {
  int dims = 2;
  int64_t in_channels = 1;
  int64_t out_channels = 2;

  /// Their rows, and `more`.
  option::Table table(const option::Table& more = {});
};

/// The options hold `dims`, and the channel counts that the task or the config sets.
using ModelFactory = std::function<std::unique_ptr<Model>(const Options&)>;

/// The models that a config can name. "unet" takes UNetOptions' members, with enums as the config spells them, and the
/// activation's options as "activation.NAME".
Registry<ModelFactory>& models();

}  // namespace tapeline

#pragma GCC visibility pop
