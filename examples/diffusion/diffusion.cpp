// A plugin with a diffusion task (Ho et al., 2020), and a UNet that is told the timestep. The network learns the
// velocity of Salimans and Ho (2022). The task borrows the imaging loader, and needs no targets.

#include <tapeline/tapeline.h>

using namespace tapeline;

namespace {

struct TimestepUNetOptions : ModelShape {
  std::vector<int64_t> channels = {16, 32, 64};

  option::Table table() {
    return ModelShape::table({{"channels", &channels, option::list_of(option::whole(1), 1, 8), "each level's width"}});
  }
};

class TimestepUNet : public Model {
 public:
  explicit TimestepUNet(const TimestepUNetOptions& options)
      : stem_(add_module<Conv>("stem", options.in_channels, options.channels[0], Shape::filled(options.dims, 1))),
        embedding_(add_module<Linear>("embedding", 2 * kFrequencies, 2 * options.channels[0])),
        unet_(add_module<UNet>("unet", UNetOptions{.dims = options.dims,
                                                   .in_channels = options.channels[0],
                                                   .out_channels = options.out_channels,
                                                   .channels = options.channels,
                                                   .norm = "group",
                                                   .activation = "silu",
                                                   .block = "residual"})) {}

  // The one condition is each sample's time, from 0 for a clean image to 1 for pure noise. It scales and shifts the
  // first features.
  Tensor forward_with(const Tensor& x, const std::vector<Tensor>& conditions) override {
    const Tensor phases = conditions.at(0).reshape({-1, 1}) * (arange(kFrequencies, x.dtype(), x.device()) + 1);
    Shape shape = Shape::filled(x.dim() + 1, 1);
    shape[0] = x.size(0);
    shape[1] = 2;
    shape[2] = -1;
    const Tensor embedded = embedding_(cat({sin(phases), cos(phases)}, 1)).reshape(shape);
    const Tensor features = stem_(x);
    return unet_(features * (1 + embedded.select(1, 0)) + embedded.select(1, 1));
  }

  int64_t total_stride() const override { return unet_.total_stride(); }

 private:
  static constexpr int64_t kFrequencies = 8;

  Module &stem_, &embedding_;
  UNet& unet_;
};

class Diffusion : public ImageTask {
 public:
  Diffusion() : ImageTask(WithoutTargets()) {}

  option::Table options() override {
    return {{"timesteps", &timesteps_, option::whole(2, 10'000), "The number of noise levels"}};
  }
  std::vector<LossTerm> default_loss() const override { return {{{"mse"}}}; }

  // The draws come from the run's stream, so the run resumes and verifies like any other.
  Losses loss(const AutocastModel& network, const SampleBatch& batch, int64_t /*step*/) const override {
    const auto [predicted, velocity] = denoise(network, batch["image"]);
    return config_losses({predicted, velocity, batch["scored"]});
  }

  // Each validation makes the same draws, so its scores can be compared.
  Validation validate(Model& model, Monitor& /*monitor*/, bool /*is_last*/) const override {
    double total = 0;
    for (int64_t index = 0; index < validation_count(); ++index) {
      const auto [predicted, velocity] = denoise({model, device(), {.enabled = false}}, validation_image(index));
      total += mse_loss(predicted, velocity).item();
    }
    return {.scores = {"mse", total / static_cast<double>(validation_count()), /*lower_is_better=*/true}};
  }

  // The sampler needs the timesteps. The loader's own entry lets a fine-tuning take over the normalisation.
  std::map<std::string, std::string> metadata() const override {
    std::map<std::string, std::string> entries = ImageTask::metadata();
    entries["timesteps"] = std::to_string(timesteps_);
    return entries;
  }

 private:
  // Noises each image to a random timestep. Gives the network's velocity, and the true one.
  std::pair<Tensor, Tensor> denoise(const AutocastModel& network, const Tensor& images) const {
    Shape one_each = Shape::filled(images.dim(), 1);
    one_each[0] = images.size(0);
    const Tensor time = (floor(rand(one_each, DType::Float32, device()) * timesteps_) + 1) / timesteps_;
    const Tensor noise = randn(images.shape(), DType::Float32, device());
    const Tensor signal_share = cos(time * (math::kPi / 2)), noise_share = sin(time * (math::kPi / 2));
    return {network(signal_share * images + noise_share * noise, {time}), signal_share * noise - noise_share * images};
  }

  int64_t timesteps_ = 1000;
};

}  // namespace

TAPELINE_PLUGIN() {
  models().add<TimestepUNetOptions>("timestep_unet",
                                    [](const auto& options) { return std::make_unique<TimestepUNet>(options); });
  tasks().add("diffusion", [] { return std::make_unique<Diffusion>(); });
}
