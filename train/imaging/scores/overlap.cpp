#include "train/imaging/scores/overlap.h"

#include "train/imaging/scores/mean.h"

namespace tapeline {
namespace {

ClassScore score_class(std::string name, int64_t label, const std::vector<ImageScore>& images) {
  Mean dice, iou;
  Overlap pooled;
  int64_t both_empty = 0;
  for (const ImageScore& image : images) {
    const Overlap& overlap = image.classes[label];
    dice.add(overlap.dice());
    iou.add(overlap.iou());
    both_empty += overlap.dice() ? 0 : 1;
    pooled = {pooled.predicted + overlap.predicted, pooled.truth + overlap.truth, pooled.both + overlap.both};
  }
  return {std::move(name), dice.value(), iou.value(), pooled.dice(), both_empty};
}

}  // namespace

std::optional<double> Overlap::dice() const { return ratio(2 * both, predicted + truth); }
std::optional<double> Overlap::iou() const { return ratio(both, predicted + truth - both); }

ImageScore score_overlap(std::span<const int16_t> predicted, std::span<const int16_t> truth, int64_t classes) {
  std::vector<Overlap> overlaps(classes);
  for (size_t pixel = 0; pixel < truth.size(); ++pixel) {
    if (truth[pixel] == kIgnoredLabel) continue;
    ++overlaps[truth[pixel]].truth;
    ++overlaps[predicted[pixel]].predicted;
    if (predicted[pixel] == truth[pixel]) ++overlaps[truth[pixel]].both;
  }
  Mean dice;
  for (size_t label = 1; label < overlaps.size(); ++label) dice.add(overlaps[label].dice());
  return {"", dice.value(), std::move(overlaps)};
}

ImageScores summarize_overlaps(const std::vector<ImageScore>& images, const ClassMap& classes) {
  std::vector<ClassScore> scores;
  Mean dice, iou;
  for (int64_t label = 0; label < classes.size(); ++label) {
    const ClassScore& entry = scores.emplace_back(score_class(classes.name(label), label, images));
    if (label == 0) continue;
    dice.add(entry.dice);
    iou.add(entry.iou);
  }
  return {"dice", dice.value().value_or(1), iou.value().value_or(1), std::move(scores)};
}

}  // namespace tapeline
