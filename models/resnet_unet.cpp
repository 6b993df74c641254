#include <tapeline/check.h>
#include <tapeline/layers.h>
#include <tapeline/unet.h>

namespace tapeline {
namespace {

/// A chain of layers, each a convolution and a batch norm, with a ReLU between neighbours.
class ConvNormChain : public Module {
 public:
  Tensor forward(const Tensor& x) override { return relu(before_last_relu(x)); }

 protected:
  struct Layer {
    Module *conv = nullptr, *norm = nullptr;
    Tensor operator()(const Tensor& x) const { return norm->forward(conv->forward(x)); }
  };

  Layer make_layer(const std::string& conv, const std::string& norm, int64_t inputs, int64_t outputs, int64_t kernel,
                   int64_t stride = 1) {
    return {&add_module<Conv>(conv, inputs, outputs, Shape{kernel, kernel}, ConvOptions{{stride}, {kernel / 2}}, false),
            &add_module<BatchNorm>(norm, outputs)};
  }

  Tensor before_last_relu(const Tensor& x) const {
    Tensor y = layers_[0](x);
    for (size_t index = 1; index < layers_.size(); ++index) y = layers_[index](relu(y));
    return y;
  }

  std::vector<Layer> layers_;
};

class Stem : public ConvNormChain {
 public:
  explicit Stem(int64_t inputs) { layers_ = {make_layer("conv1", "bn1", inputs, 64, 7, 2)}; }
};

/// ResNet's basic block, or its bottleneck, which has the stride in its 3x3 convolution (He et al., 2016; "v1.5").
class ResidualBlock : public ConvNormChain {
 public:
  ResidualBlock(int64_t inputs, int64_t outputs, int64_t stride, bool is_bottleneck) {
    if (is_bottleneck) {
      const int64_t narrow = outputs / 4;
      layers_ = {make_layer("conv1", "bn1", inputs, narrow, 1), make_layer("conv2", "bn2", narrow, narrow, 3, stride),
                 make_layer("conv3", "bn3", narrow, outputs, 1)};
    } else {
      layers_ = {make_layer("conv1", "bn1", inputs, outputs, 3, stride),
                 make_layer("conv2", "bn2", outputs, outputs, 3)};
    }
    if (inputs != outputs) shortcut_ = make_layer("downsample.0", "downsample.1", inputs, outputs, 1, stride);
  }

  Tensor forward(const Tensor& x) override {
    const Tensor residual = before_last_relu(x);
    return relu(residual + (shortcut_.conv != nullptr ? shortcut_(x) : x));
  }

 private:
  Layer shortcut_;
};

class Stage : public Module {
 public:
  Stage(int blocks, int64_t inputs, int64_t outputs, int64_t stride, bool is_bottleneck) {
    for (int index = 0; index < blocks; ++index, inputs = outputs, stride = 1)
      blocks_.push_back(&add_module<ResidualBlock>(std::to_string(index), inputs, outputs, stride, is_bottleneck));
  }

  Tensor forward(const Tensor& x) override {
    Tensor y = x;
    for (Module* block : blocks_) y = block->forward(y);
    return y;
  }

 private:
  std::vector<Module*> blocks_;
};

class DecoderBlock : public ConvNormChain {
 public:
  DecoderBlock(int64_t inputs, int64_t outputs) {
    layers_ = {make_layer("conv1.0", "conv1.1", inputs, outputs, 3),
               make_layer("conv2.0", "conv2.1", outputs, outputs, 3)};
  }
};

}  // namespace

option::Table ResNetUNetOptions::table() {
  return {
      {"dims", &dims, option::whole(2, 3)},
      {"in_channels", &in_channels, option::whole(1, 1 << 20)},
      {"out_channels", &out_channels, option::whole(1, 1 << 20)},
      {"encoder", &encoder, option::one_of({"resnet18", "resnet34", "resnet50"}), "the ResNet that it is built on"}};
}

ResNetUNet::ResNetUNet(ResNetUNetOptions options) : options_(std::move(options)) {
  option::check(options_.table(), "resnet_unet");
  if (options_.dims != 2)
    fail<InputError>("resnet_unet is for dims: 2. It can train on a volume's slices, with data.slices: true");
  const bool is_bottleneck = options_.encoder == "resnet50";
  const std::array blocks = options_.encoder == "resnet18" ? std::array{2, 2, 2, 2} : std::array{3, 4, 6, 3};

  stem_ = &add_module<Stem>("encoder", options_.in_channels);
  // Of the features at each size, the finest first. At the input's own size there are none.
  std::vector<int64_t> widths = {0, 64};
  for (size_t stage = 0; stage < blocks.size(); ++stage) {
    const int64_t outputs = int64_t{is_bottleneck ? 256 : 64} << stage;
    stages_.push_back(&add_module<Stage>(fmt::format("encoder.layer{}", stage + 1), blocks[stage], widths.back(),
                                         outputs, stage == 0 ? 1 : 2, is_bottleneck));
    widths.push_back(outputs);
  }
  int64_t coarser = widths.back();
  for (const int64_t outputs : {256, 128, 64, 32, 16}) {
    widths.pop_back();
    decoder_.push_back(
        &add_module<DecoderBlock>(fmt::format("decoder.blocks.{}", decoder_.size()), coarser + widths.back(), outputs));
    coarser = outputs;
  }
  head_ = &add_module<Conv>("segmentation_head.0", coarser, options_.out_channels, Shape{3, 3},
                            ConvOptions{.padding = {1}});
}

Tensor ResNetUNet::forward(const Tensor& x) {
  TAPELINE_CHECK(x.dim() == 4 && x.size(1) == options_.in_channels, "resnet_unet: the input {} is not [N, {}, H, W]",
                 to_string(x.shape()), options_.in_channels);
  std::vector<Tensor> levels = {x, stem_->forward(x)};
  for (Module* stage : stages_)
    levels.push_back(stage->forward(stage == stages_[0] ? max_pool(levels.back(), {3}, {2}, {1}) : levels.back()));
  Tensor y = levels.back();
  for (Module* block : decoder_) {
    levels.pop_back();
    y = upsample(y, {.size = levels.back().shape().from(2)});
    y = block->forward(levels.size() > 1 ? cat({y, levels.back()}, 1) : y);
  }
  return head_->forward(y);
}

int64_t ResNetUNet::load_encoder(const NamedTensors& state) {
  const bool is_whole_model =
      std::ranges::any_of(state, [](const auto& entry) { return entry.first.starts_with("encoder."); });
  const std::string prefix = is_whole_model ? "encoder." : "";
  int64_t channels = options_.in_channels;
  NamedTensors adapted;
  for (const auto& [name, tensor] : state) {
    if (name == prefix + "fc.weight" || name == prefix + "fc.bias") continue;
    const bool is_first = name == prefix + "conv1.weight" && tensor.dim() == 4 && tensor.size(1) > 0 &&
                          tensor.shape() == Shape{64, tensor.size(1), 7, 7};
    if (is_first) channels = tensor.size(1);
    adapted.emplace_back(name, is_first ? adapt_input_channels(tensor, options_.in_channels) : tensor);
  }
  Model::load_encoder(adapted);
  return channels;
}

}  // namespace tapeline
