// What every model has, and the models that a config can name.
#include <tapeline/check.h>
#include <tapeline/op.h>
#include <tapeline/unet.h>

#include <algorithm>

namespace tapeline {
namespace {

/// The factory makes the promise, so that no subclass inherits it. A user's activation makes none.
template <class Network, class NetworkOptions>
std::unique_ptr<Model> make_replayable(const NetworkOptions& options) {
  auto model = std::make_unique<Network>(options);
  model->replayable = true;
  if constexpr (requires { options.activation; })
    model->replayable = find_op(options.activation).definition().is_built_in;
  return model;
}

}  // namespace

Tensor Model::forward_with(const Tensor& x, const std::vector<Tensor>& conditions) {
  TAPELINE_CHECK(conditions.empty(), "the model takes one input, and was given {}", conditions.size() + 1);
  return forward(x);
}

int64_t Model::load_encoder(const NamedTensors& state) {
  const bool is_whole_model =
      std::ranges::any_of(state, [](const auto& entry) { return entry.first.starts_with("encoder."); });
  load_subtree("encoder", state, is_whole_model ? "encoder" : "");
  return 0;
}

option::Table ModelShape::table(const option::Table& more) {
  option::Table rows = {{"dims", &dims, option::whole(2, 3), "2 for pictures, 3 for volumes"},
                        {"in_channels", &in_channels, option::whole(1, 1 << 20)},
                        {"out_channels", &out_channels, option::whole(1, 1 << 20)}};
  rows.insert(rows.end(), more.begin(), more.end());
  return rows;
}

Registry<ModelFactory>& models() {
  static auto* registry = [] {
    static UNetOptions defaults;
    auto* all = new Registry<ModelFactory>("model");
    all->add(
        "unet", [](const Options& given) { return make_replayable<UNet>(UNetOptions::from(given)); }, defaults.table());
    all->add<ResNetUNetOptions>("resnet_unet",
                                [](const auto& options) { return make_replayable<ResNetUNet>(options); });
    return all;
  }();
  return *registry;
}

}  // namespace tapeline
