#pragma once

#include <tapeline/model.h>

#pragma GCC visibility push(default)

namespace tapeline {

/// The keys of a config's `model` section, with their meanings.
struct UNetOptions {
  int dims = 2;
  int64_t in_channels = 1;
  int64_t out_channels = 2;
  std::vector<int64_t> channels = {16, 32, 64, 128};
  std::string norm = "batch";
  /// Any registered op of one input.
  std::string activation = "relu";
  Options activation_options;
  std::string upsample = "linear";
  bool align_corners = false;
  std::string block = "plain";
  std::string downsample = "max_pool";
  bool attention_gates = false;
  bool deep_supervision = false;
  double dropout = 0;
};

class UNet : public Model {
 public:
  /// A wrong option is an InputError.
  explicit UNet(UNetOptions options);

  Tensor forward(const Tensor& x) override;
  std::vector<WeightedOutput> training_outputs(const Tensor& x) override;
  int64_t total_stride() const override;

 private:
  std::vector<Tensor> decode(const Tensor& x);
  Tensor shrink(const Tensor& x, size_t level);
  Tensor enlarge(const Tensor& x, size_t level, const Shape& size);

  UNetOptions options_;
  std::vector<Module*> encoder_, down_, up_, gates_, decoder_, heads_;
};

}  // namespace tapeline

#pragma GCC visibility pop
