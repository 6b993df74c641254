#pragma once

#include <tapeline/autocast.h>
#include <tapeline/model.h>
#include <tapeline/predictor.h>

#include "train/tasks/task.h"

namespace tapeline {

/// Runs a model over images of any size: padded to its stride, and in blended tiles where they are too large.
class Inference {
 public:
  /// The model must be on the options' device and in evaluation mode. `max_tile_pixels`, if set, takes the place of the
  /// options' memory limit.
  Inference(Model& model, const DataSpec& spec, const PredictOptions& options,
            std::optional<int64_t> max_tile_pixels = {});

  /// `image` is normalised. `progress` hears the share of tiles that is done.
  ModelOutput run(const Image& image, const std::function<void(double)>& progress = {});

 private:
  Shape choose_tile(const Image& image);
  bool fits_memory(const Shape& tile, const Image& image);
  /// Both channels-last.
  Tensor forward(const Tensor& tile) const;
  Tensor forward_with_flips(const Tensor& tile) const;

  Model* model_;
  DataSpec spec_;
  int64_t out_channels_;
  PredictOptions options_;
  AutocastOptions autocast_;
  std::optional<int64_t> max_tile_pixels_;
  /// The last tile that was planned and found to fit, so that smaller ones need no plan.
  int64_t planned_pixels_ = 0;
  int64_t planned_bytes_ = 0;
};

}  // namespace tapeline
