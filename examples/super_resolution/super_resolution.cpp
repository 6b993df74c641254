// A plugin that learns to enlarge pictures from sharp ones alone: each patch is shrunk, and the network restores it.
// The task borrows the imaging loader, its validation, and `tapeline predict`.

#include <tapeline/tapeline.h>

using namespace tapeline;

namespace {

struct EnlargingNetOptions : ModelShape {
  int64_t factor = 2;
  int64_t width = 32;
  int64_t blocks = 2;

  option::Table table() {
    return ModelShape::table({{"factor", &factor, option::whole(2, 8), "by how much each side grows"},
                              {"width", &width, option::whole(1, 1024), "the number of features"},
                              {"blocks", &blocks, option::whole(0, 64), "the number of residual blocks"}});
  }
};

// Residual blocks at the small size, and then a transposed convolution to the large one, as in EDSR (Lim et al., 2017).
class EnlargingNet : public Model {
 public:
  explicit EnlargingNet(const EnlargingNetOptions& options) {
    const Shape three = Shape::filled(options.dims, 3), factor = Shape::filled(options.dims, options.factor);
    const ConvOptions same{.padding = {1}};
    stem_ = &add_module<Conv>("stem", options.in_channels, options.width, three, same);
    for (int64_t index = 0; index < 2 * options.blocks; ++index)
      body_.push_back(&add_module<Conv>("body." + std::to_string(index), options.width, options.width, three, same));
    head_ =
        &add_module<ConvTranspose>("head", options.width, options.out_channels, factor, ConvOptions{.stride = factor});
  }

  Tensor forward(const Tensor& small) override {
    Tensor features = stem_->forward(small);
    for (size_t index = 0; index < body_.size(); index += 2)
      features = features + body_[index + 1]->forward(relu(body_[index]->forward(features)));
    return head_->forward(features);
  }

 private:
  Module *stem_, *head_;
  std::vector<Module*> body_;
};

// The differences between neighbours along an axis.
Tensor edges(const Tensor& x, int dim) { return x.slice(dim, 1, x.size(dim)) - x.slice(dim, 0, x.size(dim) - 1); }

class SuperResolution : public ImageTask {
 public:
  SuperResolution() : ImageTask(WithoutTargets()) {}

  option::Table options() override {
    return {{"edge_weight", &edge_weight_, option::number(), "Of a term that asks for sharp edges"}};
  }

  // The config's loss, which is l1 by default, and a term of the task's own. The report has a curve for each.
  Losses loss(const AutocastModel& network, const SampleBatch& batch, int64_t /*step*/) const override {
    const Tensor& sharp = batch["image"];
    const Tensor restored = network(avg_pool(sharp, {enlargement()}));
    Losses losses = config_losses({restored, sharp, batch["scored"]});
    const Tensor error = (restored - sharp) * batch["scored"];
    for (int dim = 2; dim < error.dim(); ++dim) losses.add("edges", mean(abs(edges(error, dim))), edge_weight_);
    return losses;
  }

 protected:
  // With this, validation shrinks each image as `loss` does, and `predict` writes results that are so much larger.
  int64_t enlargement() const override { return static_cast<int64_t>(config().model.options.number("factor")); }

 private:
  double edge_weight_ = 0.1;
};

}  // namespace

TAPELINE_PLUGIN() {
  models().add<EnlargingNetOptions>("enlarging_net",
                                    [](const auto& options) { return std::make_unique<EnlargingNet>(options); });
  tasks().add("super_resolution", [] { return std::make_unique<SuperResolution>(); });
}
