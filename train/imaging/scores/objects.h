#pragma once

#include <tapeline/scores.h>

/// Scores of label images, in which 0 is background and each positive id is an object. Pixels whose `truth` is negative
/// are left out of both.
namespace tapeline {

/// Its `score` is the F1, which it lacks if neither image has an object.
ImageScore score_objects(std::span<const int32_t> predicted, std::span<const int32_t> truth);
/// The F1 of all objects together, which is 1 if there are none.
ImageScores summarize_objects(const std::vector<ImageScore>& images);

ObjectCounts pooled_objects(const std::vector<ImageScore>& images);
/// F1, its mean over the thresholds, precision, recall and the counts.
NamedScores object_scores(const ObjectCounts& counts);

/// The ids of the objects that have a match at an IoU above 0.5, in rising order.
struct MatchedObjects {
  std::vector<int32_t> predicted;
  std::vector<int32_t> truth;
};
MatchedObjects matched_objects(std::span<const int32_t> predicted, std::span<const int32_t> truth);

}  // namespace tapeline
