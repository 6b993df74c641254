#include <tapeline/layers.h>
#include <tapeline/op.h>
#include <tapeline/unet.h>

#include <numeric>

#include "framework/base/check.h"
#include "models/built_in_models.h"

namespace tapeline {
namespace {

option::Table table_of(UNetOptions& o) {
  using namespace option;
  return {{"dims", &o.dims, dims_type()},
          {"in_channels", &o.in_channels, channels_type()},
          {"out_channels", &o.out_channels, channels_type()},
          {"channels", &o.channels, list_of(channels_type(), 1, 16),
           "the width of each level; each further level halves the size"},
          {"norm", &o.norm, one_of({"batch", "instance", "group", "none"}),
           "follows each convolution. group: gcd(8, channels) groups"},
          {"upsample", &o.upsample, one_of({"linear", "nearest", "cubic", "transposed"}),
           "linear is bi- or trilinear; cubic is for 2-D"},
          {"align_corners", &o.align_corners, flag(), "as in PyTorch's `interpolate`"},
          {"block", &o.block, one_of({"plain", "residual"}), "residual adds a block's input to its result"},
          {"downsample", &o.downsample, one_of({"max_pool", "avg_pool", "strided"}), "how a level halves the size"},
          {"attention_gates", &o.attention_gates, flag(), "weighs each skip connection by the coarser level"},
          {"deep_supervision", &o.deep_supervision, flag(), "also scores the coarser decoder levels"},
          {"dropout", &o.dropout, number(kBelowOne), "the probability of dropping a value in training"},
          {"activation", &o.activation, registered({"relu", "leaky_relu", "silu", "gelu"}), "follows each norm"}};
}

void validate(UNetOptions& options) {
  option::check(table_of(options), "unet");
  if (options.upsample == "cubic" && options.dims == 3) fail<InputError>("unet: cubic upsampling is for dims: 2");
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

/// Two 3x3 convolutions. A residual block adds its input before the last activation.
class Block : public Module {
 public:
  Block(const UNetOptions& options, int64_t inputs, int64_t outputs)
      : options_(options),
        activation_(find_op(options.activation)),
        conv1_(add_conv("conv1", inputs, outputs)),
        norm1_(adopt("norm1", make_norm(options.norm, outputs))),
        conv2_(add_conv("conv2", outputs, outputs)),
        norm2_(adopt("norm2", make_norm(options.norm, outputs))) {
    if (options.block == "plain") return;
    shortcut_ = inputs == outputs ? static_cast<Module*>(&add_module<Identity>("shortcut"))
                                  : &add_module<Conv>("shortcut", inputs, outputs, Shape::filled(options.dims, 1),
                                                      ConvOptions(), false);
  }

  Tensor forward(const Tensor& x) override {
    const Tensor inner = dropout(activate(norm1_(conv1_(x))), options_.dropout, is_training());
    const Tensor outer = norm2_(conv2_(inner));
    return activate(shortcut_ != nullptr ? outer + shortcut_->forward(x) : outer);
  }

 private:
  Module& add_conv(const char* name, int64_t inputs, int64_t outputs) {
    return add_module<Conv>(name, inputs, outputs, Shape::filled(options_.dims, 3), ConvOptions{.padding = {1}},
                            options_.norm == "none");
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

std::unique_ptr<Model> make_unet(const Options& given) {
  UNetOptions unet;
  Options own;
  for (const auto& [name, value] : given.values()) {
    constexpr std::string_view kPrefix = "activation.";
    name.starts_with(kPrefix) ? unet.activation_options.set(name.substr(kPrefix.size()), value) : own.set(name, value);
  }
  option::assign(table_of(unet), own, "unet");
  return std::make_unique<UNet>(std::move(unet));
}

}  // namespace

UNet::UNet(UNetOptions options) : options_(std::move(options)) {
  validate(options_);
  const std::vector<int64_t>& channels = options_.channels;
  const size_t steps = channels.size() - 1;
  const bool transposed = options_.upsample == "transposed";
  const Shape one = Shape::filled(options_.dims, 1);
  const Shape two = Shape::filled(options_.dims, 2);
  const auto name = [](const char* list, size_t level) { return fmt::format("{}.{}", list, level); };
  const auto enlarged = [&](size_t level) { return channels[transposed ? level : level + 1]; };

  for (size_t level = 0; level <= steps; ++level) {
    const int64_t inputs = level == 0 ? options_.in_channels : channels[level - 1];
    encoder_.push_back(&add_module<Block>(name("encoder", level), options_, inputs, channels[level]));
  }
  for (size_t level = 0; options_.downsample == "strided" && level < steps; ++level) {
    down_.push_back(
        &add_module<Conv>(name("down", level), channels[level], channels[level], two, ConvOptions{.stride = {2}}));
  }
  for (size_t level = 0; transposed && level < steps; ++level) {
    up_.push_back(&add_module<ConvTranspose>(name("up", level), channels[level + 1], channels[level], two,
                                             ConvOptions{.stride = {2}}));
  }
  for (size_t level = 0; options_.attention_gates && level < steps; ++level) {
    gates_.push_back(&add_module<AttentionGate>(name("gates", level), options_.dims, channels[level], enlarged(level)));
  }
  for (size_t level = 0; level < steps; ++level) {
    decoder_.push_back(
        &add_module<Block>(name("decoder", level), options_, channels[level] + enlarged(level), channels[level]));
  }
  heads_.push_back(&add_module<Conv>("head", channels[0], options_.out_channels, one));
  for (size_t level = 1; options_.deep_supervision && level < steps; ++level) {
    heads_.push_back(&add_module<Conv>(name("side_heads", level), channels[level], options_.out_channels, one));
  }
}

int64_t UNet::total_stride() const { return int64_t{1} << decoder_.size(); }

Tensor UNet::shrink(const Tensor& x, size_t level) {
  if (options_.downsample == "strided") return down_[level]->forward(x);
  return options_.downsample == "avg_pool" ? avg_pool(x, {2}) : max_pool(x, {2});
}

Tensor UNet::enlarge(const Tensor& x, size_t level, const Shape& size) {
  if (options_.upsample == "transposed") {
    const Tensor doubled = up_[level]->forward(x);
    Shape amounts;
    for (int dim = size.size() - 1; dim >= 0; --dim) {
      amounts.push_back(0);
      amounts.push_back(size[dim] - doubled.size(dim + 2));
    }
    return doubled.shape().from(2) == size ? doubled : pad(doubled, amounts);
  }
  if (options_.upsample == "nearest") return upsample(x, {.size = size});
  const UpsampleMode mode = options_.upsample == "cubic" ? UpsampleMode::Cubic : UpsampleMode::Linear;
  return upsample(x, {.size = size, .mode = mode, .align_corners = options_.align_corners});
}

/// The decoder's features at each level, the finest first.
std::vector<Tensor> UNet::decode(const Tensor& x) {
  TAPELINE_CHECK(x.dim() == options_.dims + 2 && x.size(1) == options_.in_channels &&
                     std::ranges::min(x.shape().from(2)) >= total_stride(),
                 "unet: the input {} is not [N, {}] and {} sizes of at least {}", to_string(x.shape()),
                 options_.in_channels, options_.dims, total_stride());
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

Tensor UNet::forward(const Tensor& x) { return heads_[0]->forward(decode(x)[0]); }

// Each coarser output counts half as much, and the weights add up to 1.
std::vector<Model::WeightedOutput> UNet::training_outputs(const Tensor& x) {
  const std::vector<Tensor> levels = decode(x);
  double weight = 1 / (2 - 2.0 / static_cast<double>(1 << heads_.size()));
  std::vector<WeightedOutput> outputs;
  for (size_t level = 0; level < heads_.size(); ++level, weight /= 2) {
    const Tensor output = heads_[level]->forward(levels[level]);
    outputs.push_back(
        {level == 0 ? output : upsample(output, {.size = x.shape().from(2), .mode = UpsampleMode::Linear}), weight});
  }
  return outputs;
}

std::vector<option::BuiltIn> built_in_models() {
  static UNetOptions unet;
  return {{{"unet"}, table_of(unet)}};
}

Registry<ModelFactory>& models() {
  static auto* registry = new Registry<ModelFactory>("model", {{"unet", make_unet}});
  return *registry;
}

}  // namespace tapeline
