// A class for each pixel.
#include <tapeline/math.h>

#include "train/imaging/scores/mean.h"
#include "train/imaging/scores/overlap.h"
#include "train/imaging/scores/summary.h"
#include "train/imaging/scores/surface.h"
#include "train/imaging/tasks/scorer.h"

namespace tapeline {
namespace {

/// 1 for the class, 0 for the others, and NaN where nothing is scored.
std::vector<float> indicator(const std::vector<int16_t>& labels, int64_t wanted) {
  std::vector<float> values(labels.size());
  std::ranges::transform(labels, values.begin(), [&](int16_t label) {
    return label == kIgnoredLabel ? NAN : label == wanted ? 1.0F : 0.0F;
  });
  return values;
}

class Segmentation : public TaskDefinition {
 public:
  Segmentation() : TaskDefinition({"segmentation", {{{"cross_entropy"}}, {{"dice"}}}, true}, {"dice", "Dice"}) {}

  void survey(const RawCase& raw, const DataSpec& spec, Surveyed& found) const override {
    found.mask = spec.classes.census(raw.target);
  }

  void fit(const std::vector<Surveyed>& cases, const Config& config, DataSpec& spec,
           Findings& findings) const override {
    spec.classes = choose_classes(cases, config, findings);
  }

  void encode(Image target, const DataSpec& spec, Example& example) const override {
    example.labels = spec.classes.decode(target);
  }

  void decode(std::span<const float> logits, int64_t first, const DataSpec& spec, ModelOutput& output) const override {
    const int64_t classes = spec.classes.size();
    for (int64_t pixel = 0; pixel * classes < std::ssize(logits); ++pixel) {
      const std::span<const float> own = logits.subspan(pixel * classes, classes);
      const auto largest = std::ranges::max_element(own);
      output.labels[first + pixel] = static_cast<int16_t>(largest - own.begin());
      if (output.values.empty()) continue;
      const std::span<float> probabilities(&output.values[(first + pixel) * classes], classes);
      float total = 0;
      for (int64_t c = 0; c < classes; ++c) total += probabilities[c] = math::exp(own[c] - *largest);
      for (float& probability : probabilities) probability /= total;
    }
  }

  Image result(ModelOutput output, const DataSpec& spec, const Example& input) const override {
    return spec.classes.encode(output.labels, input.route.size, input.route.source);
  }

  ImageScore score(const ModelOutput& output, const DataSpec& spec, const Example& example) const override {
    return score_overlap(output.labels, example.labels, spec.classes.size());
  }

  ImageScores summarize(const std::vector<ImageScore>& images, const DataSpec& spec) const override {
    return summarize_overlaps(images, spec.classes);
  }

  void add_all_scores(const ModelOutput& output, const DataSpec& spec, const Example& example,
                      const ScoreContext& context, ImageScore& score) const override {
    const int64_t classes = spec.classes.size();
    std::vector<SurfaceScores> surfaces;
    if (context.with_slow_scores)
      surfaces = score_surfaces(output.labels, example.labels, classes, context.grid, context.tolerance);
    for (int64_t label = 0; label < classes; ++label) {
      const Overlap& pixels = score.classes[label];
      NamedScores& own =
          score.all_by_class.emplace_back(NamedScores{{"dice", pixels.dice()},
                                                      {"iou", pixels.iou()},
                                                      {"precision", ratio(pixels.both, pixels.predicted)},
                                                      {"recall", ratio(pixels.both, pixels.truth)}});
      if (!context.with_slow_scores) continue;
      own.push_back({"hd95", surfaces[label].hd95});
      own.push_back({"surface_dice", surfaces[label].dice});
      own.push_back({"true_volume", static_cast<double>(pixels.truth) * context.grid.pixel_volume()});
      own.push_back({"predicted_volume", static_cast<double>(pixels.predicted) * context.grid.pixel_volume()});
      if (!context.custom->empty())
        context.custom->measure(indicator(output.labels, label), indicator(example.labels, label), context.grid, own);
    }
    std::vector<const NamedScores*> foreground;
    for (int64_t label = 1; label < classes; ++label) foreground.push_back(&score.all_by_class[label]);
    for (const NamedScore& mean : mean_scores(foreground)) {
      if (mean.name != "true_volume" && mean.name != "predicted_volume") score.all.push_back({mean.name, mean.value});
    }
  }

  Layer draw(std::span<const int16_t> labels, std::span<const float> /*values*/, const DataSpec& /*spec*/,
             const Example& /*example*/) const override {
    return {{labels.begin(), labels.end()}};
  }
};

}  // namespace

const TaskDefinition& segmentation_task() {
  static const Segmentation task;
  return task;
}

}  // namespace tapeline
