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

  void decode(std::span<const float> logits, const DataSpec& spec, bool probabilities,
              ModelOutput& output) const override {
    const int64_t classes = spec.classes.size();
    for (auto first = logits.begin(); first != logits.end(); first += classes) {
      const auto largest = std::max_element(first, first + classes);
      output.labels.push_back(static_cast<int16_t>(largest - first));
      if (!probabilities) continue;
      float total = 0;
      for (int64_t c = 0; c < classes; ++c) total += output.values.emplace_back(math::exp(first[c] - *largest));
      std::for_each(output.values.end() - classes, output.values.end(), [total](float& value) { value /= total; });
    }
  }

  Image result(ModelOutput output, const DataSpec& spec, const Example& input) const override {
    return spec.classes.encode(output.labels, input.image.size, input.image.source);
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
