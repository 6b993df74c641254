#include <tapeline/check.h>
#include <tapeline/layers.h>
#include <tapeline/op.h>
#include <tapeline/unet.h>

#include <numeric>

namespace tapeline {
namespace {

/// Gives each of `count` levels a size for each axis.
void expand(std::vector<Shape>& list, const char* name, size_t count, const char* levels, int64_t usual, int dims) {
  if (list.empty()) list.assign(count, Shape{usual});
  if (list.size() != count)
    fail<InputError>("unet: {} needs one entry for each {}, so {} and not {}", name, levels, count, list.size());
  for (Shape& sizes : list) {
    if (sizes.size() == 1) sizes = Shape::filled(dims, sizes[0]);
    if (sizes.size() != dims) fail<InputError>("unet: {} has {}, but dims is {}", name, to_string(sizes), dims);
  }
}

void validate(UNetOptions& options) {
  option::check(options.table(), "unet");
  if (options.upsample == "cubic" && options.dims == 3) fail<InputError>("unet: cubic upsampling is for dims: 2");
  expand(options.strides, "strides", options.channels.size() - 1, "level below the first", 2, options.dims);
  expand(options.kernels, "kernels", options.channels.size(), "level", 3, options.dims);
  for (const Shape& kernel : options.kernels) {
    if (kernel.product() % 2 == 0)
      fail<InputError>("unet: kernels must be odd, so that they keep the size, but one is {}", to_string(kernel));
  }
  if (options.add_input && options.in_channels != options.out_channels) {
    fail<InputError>("unet: add_input needs as many output channels as input channels, not {} and {}",
                     options.out_channels, options.in_channels);
  }
  const OpDefinition& activation = find_op(options.activation).definition();
  if (activation.arity != 1)
    fail<InputError>("unet: the op '{}' is no activation, because it does not take one input", activation.name);
  options.activation_options.over(activation.options, activation.name);
}

class Identity : public Module {
 public:
  Tensor forward(const Tensor& x) override { return x; }
};

std::unique_ptr<Module> make_norm(const std::string& kind, int64_t channels) {
  if (kind == "batch") return std::make_unique<BatchNorm>(channels);
  if (kind == "instance") return std::make_unique<InstanceNorm>(channels);
  if (kind == "group") return std::make_unique<GroupNorm>(std::gcd<int64_t>(8, channels), channels);
  return std::make_unique<Identity>();
}

/// Two convolutions, of which the first has the stride. A residual block adds its input before the last activation.
class Block : public Module {
 public:
  Block(const UNetOptions& options, int64_t inputs, int64_t outputs, const Shape& kernel, const Shape& stride = {1})
      : options_(options),
        activation_(find_op(options.activation)),
        conv1_(add_conv("conv1", inputs, outputs, kernel, stride)),
        norm1_(adopt("norm1", make_norm(options.norm, outputs))),
        conv2_(add_conv("conv2", outputs, outputs, kernel, {1})),
        norm2_(adopt("norm2", make_norm(options.norm, outputs))) {
    if (options.block == "plain") return;
    shortcut_ = inputs == outputs && stride.product() == 1
                    ? static_cast<Module*>(&add_module<Identity>("shortcut"))
                    : &add_module<Conv>("shortcut", inputs, outputs, Shape::filled(options.dims, 1),
                                        ConvOptions{.stride = stride}, false);
  }

  Tensor forward(const Tensor& x) override {
    const Tensor inner = dropout(activate(norm1_(conv1_(x))), options_.dropout, is_training());
    const Tensor outer = norm2_(conv2_(inner));
    return activate(shortcut_ != nullptr ? outer + shortcut_->forward(x) : outer);
  }

 private:
  Module& add_conv(const char* name, int64_t inputs, int64_t outputs, const Shape& kernel, const Shape& stride) {
    Shape padding = kernel;
    for (int64_t& side : padding) side /= 2;
    return add_module<Conv>(name, inputs, outputs, kernel, ConvOptions{stride, padding}, options_.norm == "none");
  }

  Tensor activate(const Tensor& x) const { return activation_({x}, options_.activation_options); }

  const UNetOptions& options_;
  const Op& activation_;
  Module &conv1_, &norm1_, &conv2_, &norm2_;
  Module* shortcut_ = nullptr;
};

/// Weighs each pixel of a skip connection by what it and the decoder's features say (Oktay et al., 2018).
class AttentionGate : public Module {
 public:
  AttentionGate(int dims, int64_t skip, int64_t enlarged)
      : from_skip_(add_module<Conv>("skip", skip, (skip + 1) / 2, Shape::filled(dims, 1), ConvOptions(), false)),
        from_decoder_(add_module<Conv>("gate", enlarged, (skip + 1) / 2, Shape::filled(dims, 1))),
        score_(add_module<Conv>("score", (skip + 1) / 2, 1, Shape::filled(dims, 1))) {}

  Tensor gate(const Tensor& skip, const Tensor& enlarged) {
    const Tensor own = from_skip_(skip);
    return skip * sigmoid(score_(relu(own + from_decoder_(enlarged))));
  }

 private:
  Module &from_skip_, &from_decoder_, &score_;
};

}  // namespace

option::Table UNetOptions::table() {
  using namespace option;
  const Type width = whole(1, 1 << 20);
  return {{"dims", &dims, whole(2, 3)},
          {"in_channels", &in_channels, width},
          {"out_channels", &out_channels, width},
          {"channels", &channels, list_of(width, 1, 16), "the width of each level"},
          {"strides", &strides, shapes(8), "how much each level below the first shrinks: `[[1, 2, 2], 2]`. auto: 2"},
          {"kernels", &kernels, shapes(31), "the odd size of each level's convolutions: `[[1, 3, 3], 3, 3]`. auto: 3"},
          {"norm", &norm, one_of({"batch", "instance", "group", "none"}),
           "follows each convolution. group: gcd(8, channels) groups"},
          {"upsample", &upsample, one_of({"linear", "nearest", "cubic", "transposed"}),
           "linear is bi- or trilinear; cubic is for 2-D"},
          {"align_corners", &align_corners, flag(), "as in PyTorch's `interpolate`"},
          {"block", &block, one_of({"plain", "residual"}), "residual adds a block's input to its result"},
          {"downsample", &downsample, one_of({"max_pool", "avg_pool", "strided", "conv"}),
           "how a level shrinks. strided: by a convolution of its own; conv: by the level's first, as in nnU-Net"},
          {"attention_gates", &attention_gates, flag(), "weighs each skip connection by the coarser level"},
          {"deep_supervision", &deep_supervision, flag(), "also scores the coarser decoder levels"},
          {"dropout", &dropout, number(kBelowOne), "the probability of dropping a value in training"},
          {"add_input", &add_input, flag(), "for regression, the network learns the difference from its input"},
          {"activation", &activation, registered({"relu", "leaky_relu", "silu", "gelu"}), "follows each norm"}};
}

UNetOptions UNetOptions::from(const Options& given) {
  UNetOptions unet;
  Options own;
  for (const auto& [name, value] : given.values()) {
    constexpr std::string_view kPrefix = "activation.";
    name.starts_with(kPrefix) ? unet.activation_options.set(name.substr(kPrefix.size()), value) : own.set(name, value);
  }
  option::assign(unet.table(), own, "unet");
  return unet;
}

UNet::UNet(UNetOptions options) : options_(std::move(options)) {
  validate(options_);
  const std::vector<int64_t>& channels = options_.channels;
  const size_t steps = channels.size() - 1;
  const bool transposed = options_.upsample == "transposed";
  const Shape one = Shape::filled(options_.dims, 1);
  const std::vector<Shape>&strides = options_.strides, &kernels = options_.kernels;
  const auto name = [](const char* list, size_t level) { return fmt::format("{}.{}", list, level); };
  const auto enlarged = [&](size_t level) { return channels[transposed ? level : level + 1]; };

  for (size_t level = 0; level <= steps; ++level) {
    const int64_t inputs = level == 0 ? options_.in_channels : channels[level - 1];
    const Shape& stride = level > 0 && options_.downsample == "conv" ? strides[level - 1] : one;
    encoder_.push_back(
        &add_module<Block>(name("encoder", level), options_, inputs, channels[level], kernels[level], stride));
  }
  for (size_t level = 0; options_.downsample == "strided" && level < steps; ++level) {
    down_.push_back(&add_module<Conv>(name("down", level), channels[level], channels[level], strides[level],
                                      ConvOptions{.stride = strides[level]}));
  }
  for (size_t level = 0; transposed && level < steps; ++level) {
    up_.push_back(&add_module<ConvTranspose>(name("up", level), channels[level + 1], channels[level], strides[level],
                                             ConvOptions{.stride = strides[level]}));
  }
  for (size_t level = 0; options_.attention_gates && level < steps; ++level) {
    gates_.push_back(&add_module<AttentionGate>(name("gates", level), options_.dims, channels[level], enlarged(level)));
  }
  for (size_t level = 0; level < steps; ++level) {
    decoder_.push_back(&add_module<Block>(name("decoder", level), options_, channels[level] + enlarged(level),
                                          channels[level], kernels[level]));
  }
  heads_.push_back(&add_module<Conv>("head", channels[0], options_.out_channels, one));
  for (size_t level = 1; options_.deep_supervision && level < steps; ++level) {
    heads_.push_back(&add_module<Conv>(name("side_heads", level), channels[level], options_.out_channels, one));
  }
}

Shape UNet::axis_strides(int /*dims*/) const {
  Shape total = Shape::filled(options_.dims, 1);
  for (const Shape& stride : options_.strides) std::ranges::transform(total, stride, total.begin(), std::multiplies());
  return total;
}

int64_t UNet::total_stride() const {
  int64_t common = 1;
  for (const int64_t stride : axis_strides(options_.dims)) common = std::lcm(common, stride);
  return common;
}

Tensor UNet::shrink(const Tensor& x, size_t level) {
  if (options_.downsample == "conv") return x;
  if (options_.downsample == "strided") return down_[level]->forward(x);
  const Shape& window = options_.strides[level];
  return options_.downsample == "avg_pool" ? avg_pool(x, window) : max_pool(x, window);
}

Tensor UNet::enlarge(const Tensor& x, size_t level, const Shape& size) {
  if (options_.upsample == "transposed") {
    // Pooling rounds an odd size down, and a convolution's stride rounds it up: so this pads, or crops.
    const Tensor grown = up_[level]->forward(x);
    Shape amounts;
    for (int dim = size.size() - 1; dim >= 0; --dim) {
      amounts.push_back(0);
      amounts.push_back(size[dim] - grown.size(dim + 2));
    }
    return grown.shape().from(2) == size ? grown : pad(grown, amounts);
  }
  if (options_.upsample == "nearest") return upsample(x, {.size = size});
  const UpsampleMode mode = options_.upsample == "cubic" ? UpsampleMode::Cubic : UpsampleMode::Linear;
  return upsample(x, {.size = size, .mode = mode, .align_corners = options_.align_corners});
}

/// The decoder's features at each level, the finest first.
std::vector<Tensor> UNet::decode(const Tensor& x) {
  const Shape least = axis_strides(options_.dims);
  TAPELINE_CHECK(x.dim() == options_.dims + 2 && x.size(1) == options_.in_channels &&
                     std::ranges::equal(x.shape().from(2), least, std::greater_equal()),
                 "unet: the input {} is not [N, {}] and sizes of at least {}", to_string(x.shape()),
                 options_.in_channels, to_string(least));
  std::vector<Tensor> levels;
  for (size_t level = 0; level < encoder_.size(); ++level) {
    levels.push_back(encoder_[level]->forward(level == 0 ? x : shrink(levels.back(), level - 1)));
  }
  for (size_t level = decoder_.size(); level-- > 0;) {
    Tensor& skip = levels[level];
    const Tensor enlarged = enlarge(levels[level + 1], level, skip.shape().from(2));
    if (!gates_.empty()) skip = static_cast<AttentionGate*>(gates_[level])->gate(skip, enlarged);
    skip = decoder_[level]->forward(cat({skip, enlarged}, 1));
  }
  return levels;
}

Tensor UNet::forward(const Tensor& x) {
  const Tensor output = heads_[0]->forward(decode(x)[0]);
  return options_.add_input ? output + x : output;
}

// Each coarser output counts half as much, and the weights add up to 1.
std::vector<Model::WeightedOutput> UNet::training_outputs(const Tensor& x) {
  const std::vector<Tensor> levels = decode(x);
  double weight = 1 / (2 - 2.0 / static_cast<double>(1 << heads_.size()));
  std::vector<WeightedOutput> outputs;
  for (size_t level = 0; level < heads_.size(); ++level, weight /= 2) {
    Tensor output = heads_[level]->forward(levels[level]);
    if (level > 0) output = upsample(output, {.size = x.shape().from(2), .mode = UpsampleMode::Linear});
    outputs.push_back({options_.add_input ? output + x : output, weight});
  }
  return outputs;
}

}  // namespace tapeline
