#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

/// Counts of one class's scored pixels.
struct Overlap {
  int64_t predicted = 0;
  int64_t truth = 0;
  int64_t both = 0;

  /// None where the class is neither there nor predicted. A false positive on an empty mask scores 0.
  std::optional<double> dice() const;
  std::optional<double> iou() const;
};

struct ImageScore {
  std::string name;
  /// The mean Dice of the foreground classes that have one, or PSNR in dB.
  std::optional<double> score;
  /// Segmentation: one for each class, background first.
  std::vector<Overlap> classes;
};

struct ClassScore {
  std::string name;
  /// Means over the images in which the class is there or predicted.
  std::optional<double> dice;
  std::optional<double> iou;
  /// Of all images' pixels together.
  std::optional<double> pooled_dice;
  /// The images that the means leave out.
  int64_t both_empty = 0;
};

struct Scores {
  /// "dice" or "psnr".
  std::string metric;
  /// The mean of the foreground classes' `dice`, which is 1 if none has one; or the mean of the images' PSNR.
  double score = 0;
  /// Segmentation: the same for `iou`.
  std::optional<double> iou;
  /// Segmentation: background first.
  std::vector<ClassScore> classes;
};

struct Evaluation : Scores {
  std::vector<ImageScore> images;
};

}  // namespace tapeline

#pragma GCC visibility pop
