#pragma once

#include "train/export/onnx/graph.h"
#include "train/imaging/data/data_spec.h"

namespace tapeline::exporting {

struct Normalized {
  /// What the model sees, with 0 for no data.
  Name values;
  /// Float64, as in `Scaling`. They broadcast to the image.
  Name offset, scale;
  /// Float32 [N, 1, ...]: NaN for a pixel that has data in no channel, and else 0.
  Name missing;
};

/// Does to each sample of `image` what `mark_nodata` and `Normalizer::apply` do to a file of this type.
Normalized add_normalization(OnnxGraph& graph, const Name& image, int rank, const DataSpec& spec, SampleType type);

/// Whether a pixel has no data only if all its channels have the value of `data.nodata`.
bool marks_whole_colors(const DataSpec& spec, SampleType type);

/// Float64 [C, 1, ...], to broadcast to a tensor of this rank.
Name channel_numbers(OnnxGraph& graph, const std::vector<double>& values, int rank);

}  // namespace tapeline::exporting
