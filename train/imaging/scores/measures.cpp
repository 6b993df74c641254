// Means, and the scores that count pixels.
#include "train/imaging/scores/measures.h"

#include <tapeline/math.h>

#include <algorithm>
#include <cmath>

namespace tapeline {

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

std::optional<double> Overlap::dice() const { return ratio(2 * both, predicted + truth); }
std::optional<double> Overlap::iou() const { return ratio(both, predicted + truth - both); }

std::vector<Overlap> count_overlaps(std::span<const int16_t> predicted, std::span<const int16_t> truth,
                                    int64_t classes) {
  std::vector<Overlap> overlaps(classes);
  for (size_t pixel = 0; pixel < truth.size(); ++pixel) {
    if (truth[pixel] < 0) continue;
    ++overlaps[truth[pixel]].truth;
    ++overlaps[predicted[pixel]].predicted;
    if (predicted[pixel] == truth[pixel]) ++overlaps[truth[pixel]].both;
  }
  return overlaps;
}

std::optional<double> psnr(std::span<const float> predicted, std::span<const float> truth, double peak) {
  Mean squares;
  for (size_t index = 0; index < truth.size(); ++index) {
    const double error = static_cast<double>(predicted[index]) - truth[index];
    if (!std::isnan(truth[index])) squares.add(error * error);
  }
  const std::optional<double> mean = squares.value();
  if (!mean) return std::nullopt;
  return -10 * math::log(std::max(*mean / (peak * peak), 1e-10)) / math::log(10);
}

}  // namespace tapeline
