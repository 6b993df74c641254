// Draws a row of pictures from a trained diffusion model, by DDIM's steps (Song et al., 2021).

#include <tapeline/tapeline.h>

#include <cstdio>

using namespace tapeline;

int main(int count, char** arguments) try {
  if (count != 4) throw InputError("usage: sample PLUGIN RUN OUT.png");
  load_plugin(arguments[1]);
  // A run's model files hold the moving average of its weights.
  const auto [saved, model] = open_model(arguments[2]);
  const int64_t timesteps = std::stoll(saved.metadata.at("timesteps"));
  const auto channels = static_cast<int64_t>(saved.options.number("in_channels"));

  constexpr int64_t kPictures = 6, kSide = 64;
  const NoGradScope no_grad;
  Tensor x = randn({kPictures, channels, kSide, kSide});
  for (int64_t timestep = timesteps; timestep > 0; --timestep) {
    const double time = static_cast<double>(timestep) / static_cast<double>(timesteps);
    const double turn = math::kPi / 2 / static_cast<double>(timesteps);
    x = x * math::cos(turn) - model->forward_with(x, {full({kPictures}, time)}) * math::sin(turn);
    evaluate();
  }

  // The network knows only normalised values, so the row is stretched to fill 8 bits.
  const Tensor row = (255 * (x - amin(x)) / (amax(x) - amin(x))).permute({2, 0, 3, 1});
  write_image(arguments[3], {{kSide, kPictures * kSide}, channels, row.to_vector(), SampleType::UInt8});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
