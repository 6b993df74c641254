#pragma once

#include <tapeline/module.h>
#include <tapeline/ops.h>

#pragma GCC visibility push(default)

/// Layers have PyTorch's parameter names, shapes and initial distributions.
namespace tapeline {

class Linear : public Module {
 public:
  Linear(int64_t inputs, int64_t outputs, bool with_bias = true);
  Tensor forward(const Tensor& x) override;

  Tensor weight;
  Tensor bias;
};

/// `kernel` has one size for each spatial dimension.
class Conv : public Module {
 public:
  Conv(int64_t inputs, int64_t outputs, const Shape& kernel, const ConvOptions& options = {}, bool with_bias = true);
  Tensor forward(const Tensor& x) override;

  Tensor weight;
  Tensor bias;

 private:
  ConvOptions options_;
};

class ConvTranspose : public Module {
 public:
  ConvTranspose(int64_t inputs, int64_t outputs, const Shape& kernel, const ConvOptions& options = {},
                bool with_bias = true);
  Tensor forward(const Tensor& x) override;

  Tensor weight;
  Tensor bias;

 private:
  ConvOptions options_;
};

/// The scale and shift that all norms share.
class Norm : public Module {
 public:
  Tensor weight;
  Tensor bias;

 protected:
  explicit Norm(const Shape& shape);
};

class BatchNorm : public Norm {
 public:
  explicit BatchNorm(int64_t channels, double momentum = 0.1);
  Tensor forward(const Tensor& x) override;

  Tensor running_mean;
  Tensor running_var;

 private:
  double momentum_;
};

class InstanceNorm : public Norm {
 public:
  explicit InstanceNorm(int64_t channels) : Norm({channels}) {}
  Tensor forward(const Tensor& x) override;
};

class GroupNorm : public Norm {
 public:
  GroupNorm(int64_t groups, int64_t channels) : Norm({channels}), groups_(groups) {}
  Tensor forward(const Tensor& x) override;

 private:
  int64_t groups_;
};

class LayerNorm : public Norm {
 public:
  explicit LayerNorm(const Shape& normalized_shape) : Norm(normalized_shape) {}
  Tensor forward(const Tensor& x) override;
};

/// running = lerp(running, observed, momentum)
struct StatisticUpdate {
  Tensor running;
  Tensor observed;
  double momentum = 0;

  /// With a `condition`, a bool of one element, only if that is true.
  void apply(const Tensor& condition = {}) const;
};

/// While it exists, this thread's BatchNorm layers leave their running statistics alone and list the updates here, so
/// that a step can be skipped, or micro-batches from several processes folded in by their order.
class DeferredStatistics {
 public:
  DeferredStatistics();
  ~DeferredStatistics();
  DeferredStatistics(const DeferredStatistics&) = delete;
  DeferredStatistics& operator=(const DeferredStatistics&) = delete;

  /// The innermost on this thread, or null. A norm of your own adds its updates to it.
  static DeferredStatistics* current();

  std::vector<StatisticUpdate> updates;

 private:
  DeferredStatistics* outer_;
};

/// The weight of a network's first convolution, for images of other `channels`. For one channel the filters are summed,
/// which gives what the grey image would give in every channel. For more they repeat in turn, scaled to keep their sum.
Tensor adapt_input_channels(const Tensor& weight, int64_t channels);

}  // namespace tapeline

#pragma GCC visibility pop
