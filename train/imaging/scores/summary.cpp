#include "train/imaging/scores/summary.h"

#include <algorithm>
#include <cmath>

#include "train/imaging/scores/mean.h"
#include "train/imaging/scores/objects.h"

namespace tapeline {
namespace {

void summarize_class(const std::vector<ImageScore>& images, size_t label, ClassScore& entry) {
  std::vector<const NamedScores*> lists;
  for (const ImageScore& image : images) {
    lists.push_back(&image.all_by_class[label]);
    const Overlap& overlap = image.classes[label];
    entry.missed += overlap.truth > 0 && overlap.predicted == 0 ? 1 : 0;
    entry.spurious += overlap.truth == 0 && overlap.predicted > 0 ? 1 : 0;
  }
  entry.all = mean_scores(lists);
}

}  // namespace

NamedScore NamedScores::find(std::string_view name) const {
  const auto found = std::ranges::find(*this, name, &NamedScore::name);
  return found != end() ? *found : NamedScore{std::string(name)};
}

NamedScores mean_scores(const std::vector<const NamedScores*>& lists) {
  NamedScores means;
  std::vector<std::vector<double>> values;
  for (const NamedScores* list : lists) {
    for (const NamedScore& score : *list) {
      const size_t index = std::ranges::find(means, score.name, &NamedScore::name) - means.begin();
      if (index == means.size()) {
        means.push_back({score.name});
        values.emplace_back();
      }
      if (score.value) values[index].push_back(*score.value);
    }
  }
  for (size_t index = 0; index < means.size(); ++index) {
    Mean mean;
    for (const double value : values[index]) mean.add(value);
    const double centre = mean.value().value_or(0);
    double squares = 0;
    for (const double value : values[index]) squares += (value - centre) * (value - centre);
    NamedScore& summary = means[index];
    summary.value = mean.value();
    summary.images = std::ssize(values[index]);
    if (summary.images > 1) summary.deviation = std::sqrt(squares / static_cast<double>(summary.images - 1));
  }
  return means;
}

void summarize_all_scores(Evaluation& evaluation) {
  std::vector<const NamedScores*> images, foreground;
  images.reserve(evaluation.images.size());
  for (const ImageScore& image : evaluation.images) images.push_back(&image.all);
  evaluation.all = mean_scores(images);
  for (size_t label = 0; label < evaluation.classes.size(); ++label) {
    summarize_class(evaluation.images, label, evaluation.classes[label]);
    if (label > 0) foreground.push_back(&evaluation.classes[label].all);
  }
  // Each class weighs the same however many images have it, and so does each object.
  const bool has_objects = !evaluation.images.empty() && evaluation.images[0].objects;
  const NamedScores overall = has_objects ? object_scores(pooled_objects(evaluation.images)) : mean_scores(foreground);
  for (NamedScore& score : evaluation.all) {
    if (std::ranges::count(overall, score.name, &NamedScore::name) > 0) score.value = overall.find(score.name).value;
    if (score.name == evaluation.metric) score.value = evaluation.score;
    if (score.name == "iou" && evaluation.iou) score.value = evaluation.iou;
    if (has_objects && score.name.ends_with("_objects")) score.deviation.reset();  // These are sums.
  }
}

}  // namespace tapeline
