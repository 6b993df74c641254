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

  // The images had a mean of 0 and a deviation of 1.
  const Tensor row = (x * 40 + 110).permute({2, 0, 3, 1});
  write_image(arguments[3], {{kSide, kPictures * kSide}, channels, clamp(row, 0, 255).to_vector(), SampleType::UInt8});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
