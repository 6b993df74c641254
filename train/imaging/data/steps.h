#pragma once

#include "train/imaging/data/normalize.h"
#include "train/imaging/data/spacing.h"

namespace tapeline {

/// The steps as one image takes them, with all that it takes to go back.
struct AppliedSteps {
  /// Of the image as it was read.
  Shape size;
  ImageSource source;

  Turn turn;
  Extents turned{};
  Extents resampled{};
  /// The lengths of the model's pixels, as multiples of the shortest.
  std::array<double, 3> proportions = {1, 1, 1};
  Scaling scaling;

  /// Of an image that a model takes as it is.
  static AppliedSteps unchanged(const Shape& size);
  /// Bring channels-last values, or labels, from the image's grid to the model's.
  void to_model(std::vector<float>& values) const;
  void to_model(std::vector<int16_t>& labels) const;
  /// From the model's grid and units to the image's. What clipping or a coarser grid took stays lost.
  Image restored(Image image) const;
};

/// What happens to an image before a model sees it: orient, resample, normalise. The steps are fitted on the training
/// set and kept in the model file. Training, validation and prediction share them, and results take them backwards.
struct Steps {
  Frame frame;
  Spacing spacing;
  Normalizer normalizer;
  /// Whether a 2-D model learnt from whole volumes' slices. If not, each frame of a stack is normalised by itself.
  bool slices = false;
  /// Whether a 3-D model is known to have learnt from volumes alone, and not from series of pictures.
  bool volumes = false;

  /// The geometric half of `apply`. Throws InputError.
  AppliedSteps plan(const Pose& pose) const;
  /// Takes the image, in which NaN is no data, to the model's grid and units.
  AppliedSteps apply(Image& image) const;
  /// A line for each way in which an image, not yet changed, is unlike the training images and stays so.
  std::vector<std::string> differences(const Image& image) const;
  /// A line that says how a spacing is assumed or changed although the config may not ask for it, or nothing.
  std::string adaptation(const Pose& pose) const;

  bool operator==(const Steps&) const = default;
};

}  // namespace tapeline
