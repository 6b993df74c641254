#pragma once

#include <tapeline/autocast.h>
#include <tapeline/model.h>
#include <tapeline/predictor.h>

#include "train/imaging/predict/blender.h"
#include "train/imaging/tasks/task.h"

namespace tapeline {

class FixedStatistics;

/// Runs a model over images of any size: padded to its stride, in blended tiles where they are too large, and frame by
/// frame where they have an axis more than the model.
class Inference {
 public:
  /// The model must be on the options' device and in evaluation mode. `max_tile_pixels`, if set, takes the place of the
  /// options' memory limit.
  Inference(Model& model, const DataSpec& spec, const PredictOptions& options,
            std::optional<int64_t> max_tile_pixels = {});

  /// The answer on the grid of the input's file, and in the targets' units, but for the task's `complete`. `progress`
  /// hears, after each tile, the share that is done.
  ModelOutput run(const Example& input, const std::function<void(double)>& progress = {});

  struct Memory {
    /// Of the plan for a tile.
    int64_t arena = 0;
    int64_t answer = 0;
    /// Tiles on their way in and out, and the blend.
    int64_t work = 0;
  };
  /// What `run` needs for an image that takes this route. It runs nothing.
  Memory memory(const Route& route);
  /// What the image and `run` leave of the options' memory limit. It depends on the planner, so no result may on it.
  int64_t spare_bytes(const Route& route);

 private:
  /// How each frame of an image is run.
  struct Plan {
    int64_t frames = 1;
    /// With the model's number of axes: a frame as the model takes it, and as the result has it.
    Shape size, result;
    Shape strides;
    TileOverlap overlap = TileOverlap::Narrow;
    Shape tile;
    /// How many frames a pass takes. It is 1 unless a tile holds a whole frame.
    int64_t batch = 1;
    /// Empty unless norms need their statistics fixed for several tiles.
    Shape mosaic;
    int64_t blend_bytes = 0;

    /// For `count` frames, up to a batch. Those of a batch lie along the first axis, in one tile.
    TileGrid grid(int64_t count) const;
    Extents result_size(int64_t count) const;
  };
  /// What one pass over a tile takes.
  struct Cost {
    int64_t live_bytes = 0;
    int64_t arena_bytes = 0;
    bool measures_statistics = false;
  };

  Plan plan(const Route& route);
  const Cost& cost(const Shape& tile, int64_t batch = 1);
  int64_t image_bytes(const Route& route) const;
  int64_t answer_bytes(const Route& route) const;
  int64_t buffer_bytes(int64_t pixels) const;
  void run_frames(std::span<const float> values, int64_t count, const Plan& plan, const Blender::Take& take,
                  const std::function<void(double)>& progress) const;
  /// All channels-last. `statistics` is empty, or has an entry for each flip.
  Tensor forward(const Tensor& tile) const;
  Tensor forward_with_flips(const Tensor& tile, std::span<FixedStatistics> statistics) const;

  Model* model_;
  DataSpec spec_;
  PredictOptions options_;
  AutocastOptions autocast_;
  std::optional<int64_t> max_tile_pixels_;
  std::vector<int> flips_;
  std::map<std::vector<int64_t>, Cost> costs_;
};

}  // namespace tapeline
