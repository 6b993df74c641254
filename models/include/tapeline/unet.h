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
  /// For each level below the first, one size for all axes or one for each: {{1, 2, 2}, {2}}. Empty for 2 throughout.
  std::vector<Shape> strides;
  /// Likewise for each level. The sizes are odd. Empty for 3 throughout.
  std::vector<Shape> kernels;
  bool add_input = false;

  option::Table table();
  /// From those of the registered "unet". Throws InputError.
  static UNetOptions from(const Options& given);
};

class UNet : public Model {
 public:
  /// A wrong option is an InputError.
  explicit UNet(UNetOptions options);

  Tensor forward(const Tensor& x) override;
  std::vector<WeightedOutput> training_outputs(const Tensor& x) override;
  int64_t total_stride() const override;
  Shape axis_strides(int dims) const override;

 private:
  std::vector<Tensor> decode(const Tensor& x);
  Tensor shrink(const Tensor& x, size_t level);
  Tensor enlarge(const Tensor& x, size_t level, const Shape& size);

  UNetOptions options_;
  std::vector<Module*> encoder_, down_, up_, gates_, decoder_, heads_;
};

struct ResNetUNetOptions {
  int64_t in_channels = 3;
  int64_t out_channels = 2;
  /// resnet18, resnet34 or resnet50.
  std::string encoder = "resnet18";
  /// Only 2.
  int dims = 2;

  option::Table table();
};

/// A 2-D UNet whose encoder is a ResNet, with the names and values of segmentation_models.pytorch's `Unet`.
class ResNetUNet : public Model {
 public:
  /// A wrong option is an InputError.
  explicit ResNetUNet(ResNetUNetOptions options);

  Tensor forward(const Tensor& x) override;
  int64_t total_stride() const override { return 32; }

  /// Takes a ResNet's state dict from timm or torchvision, without its classifier, or the encoder of a whole model's.
  /// The first convolution is adapted to `in_channels`.
  int64_t load_encoder(const NamedTensors& state) override;

 private:
  ResNetUNetOptions options_;
  Module *stem_ = nullptr, *head_ = nullptr;
  std::vector<Module*> stages_, decoder_;
};

}  // namespace tapeline

#pragma GCC visibility pop
