#pragma once

#include "train/imaging/data/class_map.h"
#include "train/imaging/data/orient.h"

namespace tapeline {
class Dataset;
}

namespace tapeline::plan {

/// One number for each of a volume's axes. A picture is a volume of depth 1.
using PerAxis = std::array<double, 3>;

/// All that the rules know of a data set. Lengths count pixels at `spacing`.
struct Facts {
  /// Those in `data.train`, with any that are held out, and those in folders of `data.val`.
  int64_t cases = 0;
  int64_t val_cases = 0;
  /// The median.
  PerAxis size = {1, 1, 1};
  /// The median, if the files give one.
  std::optional<PerAxis> spacing;
  /// The most that the spacing of an axis differs between cases, as a ratio.
  double spacing_range = 1;
  /// Whether the files say how they lie in a patient.
  bool is_anatomy = false;
  /// False for sagittal slices, whose last axis does not run from side to side.
  bool width_is_across = true;

  int64_t channels = 1;
  /// From a dataset.json.
  std::vector<std::string> channel_names;
  /// 8-bit RGB pictures, most of which are not grey.
  bool is_photo = false;
  /// Volumes whose values run from air to bone in Hounsfield units.
  bool looks_like_ct = false;
  bool foreground_varies = true;
  /// Regression: whether the targets are in the images' units.
  bool targets_like_images = false;

  /// Empty unless the task is segmentation.
  ClassMap classes;
  /// Of the pixels, for each of those, unless they overlap.
  std::vector<double> class_shares;
  /// Of the pixels, in the rarest class that has any.
  double rarest_share = 1;
  /// The share of the cases that have no foreground.
  double empty_share = 0;
  /// The mean length of a line through the thinnest class. 0 if that is not known.
  PerAxis thickness{};
  /// The length of the line through a typical pixel of the widest class.
  PerAxis extent{};
  /// Whether a class keeps to one side of the image, or of another class, so that a mirror image would be wrong.
  std::array<bool, 3> is_sided{};
  /// Whether two such classes are alike in size and brightness, so that only their place tells them apart.
  std::array<bool, 3> has_twins{};
};

/// Counts come from all cases, and shapes from a few dozen.
Facts gather_facts(const Dataset& dataset, const Config& config);

}  // namespace tapeline::plan
