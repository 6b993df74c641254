// Whole UNets against PyTorch's results, which make_unet_fixture.py wrote.

#include <tapeline/losses.h>
#include <tapeline/unet.h>

#include "tests/framework/support.h"

namespace tapeline {
namespace {

TEST(UNet, HasPyTorchsLogitsAndGradients) {
  const std::vector<UNetOptions> cases{
      {.out_channels = 3, .channels = {8, 8, 4}},
      {.dims = 3,
       .out_channels = 3,
       .channels = {2, 3},
       .norm = "instance",
       .upsample = "transposed",
       .downsample = "strided"},
      {.out_channels = 3, .channels = {3, 5}, .block = "residual", .attention_gates = true}};
  const TensorFile fixture = load_safetensors(TAPELINE_MODELS_FIXTURES "/unet.safetensors");
  for (size_t index = 0; index < cases.size(); ++index) {
    const auto stored = [&](const std::string& name) { return fixture.find(std::to_string(index) + "/" + name); };
    const auto expect_near = [&](const Tensor& found, const std::string& name) {
      const double allowed = 1e-4 * amax(abs(stored(name))).item() + 1e-7;
      EXPECT_LE(distance(values(found), values(stored(name))), allowed) << "case " << index << ", " << name;
    };
    UNet model(cases[index]);
    for (const auto& [name, parameter] : model.named_parameters()) parameter.detach().copy_(stored("weight/" + name));
    const Tensor logits = model(stored("data/images"));
    cross_entropy(logits, stored("data/labels")).backward();
    expect_near(logits, "data/logits");
    for (const auto& [name, parameter] : model.named_parameters()) expect_near(parameter.grad(), "gradient/" + name);
  }
}

}  // namespace
}  // namespace tapeline
