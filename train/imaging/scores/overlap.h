#pragma once

#include <tapeline/scores.h>

#include "train/imaging/data/class_map.h"

/// Dice and IoU.
namespace tapeline {

/// Pixels whose `truth` is kIgnoredLabel are left out.
ImageScore score_overlap(std::span<const int16_t> predicted, std::span<const int16_t> truth, int64_t classes);
ImageScores summarize_overlaps(const std::vector<ImageScore>& images, const ClassMap& classes);

}  // namespace tapeline
