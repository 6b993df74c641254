#pragma once

#include "train/imaging/data/orient.h"

namespace tapeline {

/// The pixel sizes that a model was trained on, and those that it resamples to.
struct Spacing {
  /// A length for each of a model's axes. Empty where nothing is known.
  using Lengths = std::vector<double>;

  /// That of most training files. It may be empty.
  std::string unit;
  /// Over the training files that give a spacing.
  Lengths smallest, median, largest;
  /// Empty unless images are resampled.
  Lengths target;

  /// `wanted` is `data.spacing`.
  static Spacing fit(std::span<const Pose* const> training, const Frame& frame, const std::optional<Lengths>& wanted);

  /// An image's own, once it is turned to the frame. Empty too if its unit cannot be converted, as degrees to metres.
  Lengths of(const Pose& pose, const Frame& frame) const;
  /// The size to resample it to. Throws InputError if that is more than any image may have.
  Extents size_for(const Pose& pose, const Frame& frame) const;
  /// Whether these lengths are far outside the training's range, on any axis. Resampling allows for more.
  bool is_unlike(const Lengths& lengths) const;
  /// Whether the training's range is wide enough to need resampling.
  bool is_mixed() const;
  /// As "5 x 0.7 x 0.7 mm".
  std::string describe(const Lengths& lengths) const;

  bool operator==(const Spacing&) const = default;
};

}  // namespace tapeline
