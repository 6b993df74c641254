#pragma once

#include <tapeline/config.h>
#include <tapeline/device.h>
#include <tapeline/image.h>
#include <tapeline/monitor.h>

#include <memory>

#pragma GCC visibility push(default)

namespace tapeline {

struct PredictOptions {
  Device device;
  /// float32, bfloat16, float16 or mixed, as a config's `precision.dtype`.
  std::string precision = "float32";
  /// A tile's size, for each axis or one for all. Without it, the largest that `memory_mib` allows.
  Shape tile;
  /// For one image, its results and the work on it.
  int64_t memory_mib = 1536;
  /// Averages the model's outputs over every combination of mirrored axes.
  bool average_flips = false;
  /// Segmentation: also gives each class's probability.
  bool probabilities = false;
};

/// Both have the input's size and geometry, and are ready for `write_image`.
struct Prediction {
  /// A mask with the training masks' values or colours, or an image in the targets' units and type.
  Image result;
  /// If asked for: float32, with a channel for each class.
  Image probabilities;
};

/// Applies a trained model to images of any size.
class Predictor {
 public:
  /// `model` is a model file, or a run folder, whose best weights are preferred. It never causes code to load: call
  /// load_plugin first if the model needs one.
  explicit Predictor(const std::filesystem::path& model, const PredictOptions& options = {});
  ~Predictor();
  Predictor(Predictor&&) noexcept;
  Predictor& operator=(Predictor&&) noexcept;

  /// `image` is in its file's own units, as `read_image` gives it.
  Prediction predict(Image image);
  Prediction predict(const std::filesystem::path& file);

  /// Writes a result for each file, and each image in each folder, under its stem in `out`, and probability maps in
  /// `out`/probabilities. Gives the results' paths. Before it writes anything, it refuses inputs that share a stem or
  /// could be overwritten.
  std::vector<std::filesystem::path> predict_files(const std::vector<std::filesystem::path>& inputs,
                                                   const std::filesystem::path& out,
                                                   Monitor& monitor = Monitor::silent());

  /// Scores the predictions for a folder of images against their targets.
  Evaluation evaluate(const Folders& folders, Monitor& monitor = Monitor::silent());

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tapeline

#pragma GCC visibility pop
