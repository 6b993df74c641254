// A class for each pixel.
#include <tapeline/math.h>

#include "train/scores/overlap.h"
#include "train/tasks/task.h"

namespace tapeline {
namespace {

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

  Scores summarize(const std::vector<ImageScore>& images, const DataSpec& spec) const override {
    return summarize_overlaps(images, spec.classes);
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
