#pragma once

#include <tapeline/data.h>

#include "train/imaging/data/dataset.h"

namespace tapeline {

/// Consecutive samples of the stream, channels-last.
struct Batch {
  int64_t first = 0;            ///< The first sample's position in the stream.
  std::vector<float> images;    ///< N, patch..., in_channels; 0 in padding and for no data
  std::vector<int16_t> labels;  ///< Segmentation: N, patch...; kIgnoredLabel where not scored
  std::vector<float> targets;   ///< Regression: N, patch..., out_channels; 0 where not scored
  std::vector<uint8_t> scored;  ///< Regression: N, patch...; 1 where scored, else 0
};

/// The endless stream of training patches. Each is a pure function of the data, the config, the seed and its position.
class Sampler {
 public:
  /// The dataset must be made from the same config, and outlive it.
  /// `patch` is `config.patch`, or `dataset.auto_patch(stride)` if that is empty.
  Sampler(const Dataset& dataset, const DataConfig& config, const Shape& patch, uint64_t seed);

  /// Which training file the sample at a position comes from.
  int64_t file_at(int64_t position) const;
  /// Fills `batch`, reusing its memory, with the samples at [first, first + count).
  void fill(Batch& batch, int64_t first, int64_t count) const;

 private:
  bool wants_foreground(int64_t position) const;
  void draw(Batch& batch, int64_t slot) const;

  const Dataset* dataset_;
  DataConfig config_;
  Shape patch_;
  uint64_t seed_;
  std::vector<Augmentation> custom_augmentations_;
  std::vector<int64_t> files_with_foreground_;
  std::vector<int64_t> files_with_scored_;
};

}  // namespace tapeline
