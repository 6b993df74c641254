// Matches predicted objects with true ones.

#include <algorithm>
#include <unordered_map>

#include "train/imaging/scores/measures.h"

namespace tapeline {
namespace {

struct Match {
  int32_t predicted = 0;
  int32_t truth = 0;
  /// In pixels.
  int64_t both = 0;
  int64_t either = 0;
};

struct Matching {
  int64_t predicted_objects = 0;
  int64_t true_objects = 0;
  /// Above an IoU of 0.5 an object can have only one match, so none has to be chosen.
  std::vector<Match> matches;
};

Matching match(std::span<const int32_t> predicted, std::span<const int32_t> truth) {
  std::unordered_map<int64_t, int64_t> predicted_sizes, true_sizes, shared_sizes;
  for (size_t first = 0, end = 0; first < truth.size(); first = end) {
    const int64_t guess = predicted[first], actual = truth[first];
    while (end < truth.size() && predicted[end] == guess && truth[end] == actual) ++end;
    if (actual < 0) continue;
    const auto run = static_cast<int64_t>(end - first);
    if (guess > 0) predicted_sizes[guess] += run;
    if (actual > 0) true_sizes[actual] += run;
    if (guess > 0 && actual > 0) shared_sizes[guess << 32 | actual] += run;
  }
  Matching matching{std::ssize(predicted_sizes), std::ssize(true_sizes)};
  for (const auto& [pair, both] : shared_sizes) {
    const auto guess = static_cast<int32_t>(pair >> 32), actual = static_cast<int32_t>(pair & INT32_MAX);
    const int64_t either = predicted_sizes[guess] + true_sizes[actual] - both;
    if (2 * both > either) matching.matches.push_back({guess, actual, both, either});
  }
  return matching;
}

std::optional<double> f1(const ObjectCounts& counts, int64_t matched) {
  return ratio(2 * matched, counts.predicted + counts.truth);
}

}  // namespace

ObjectCounts count_objects(std::span<const int32_t> predicted, std::span<const int32_t> truth) {
  const Matching matching = match(predicted, truth);
  ObjectCounts counts{matching.predicted_objects, matching.true_objects};
  for (const Match& pair : matching.matches) {
    // In whole numbers, so that an IoU that equals a threshold is never above it.
    for (int64_t step = 0; step < std::ssize(counts.matched); ++step)
      counts.matched[step] += 20 * pair.both > (10 + step) * pair.either ? 1 : 0;
  }
  return counts;
}

NamedScores object_scores(const ObjectCounts& counts) {
  Mean mean_f1;
  for (const int64_t matched : counts.matched) mean_f1.add(f1(counts, matched));
  return {{"f1", f1(counts, counts.matched[0])},
          {"mean_f1", mean_f1.value()},
          {"precision", ratio(counts.matched[0], counts.predicted)},
          {"recall", ratio(counts.matched[0], counts.truth)},
          {"true_objects", static_cast<double>(counts.truth)},
          {"predicted_objects", static_cast<double>(counts.predicted)},
          {"matched_objects", static_cast<double>(counts.matched[0])}};
}

MatchedObjects matched_objects(std::span<const int32_t> predicted, std::span<const int32_t> truth) {
  MatchedObjects ids;
  for (const Match& pair : match(predicted, truth).matches) {
    ids.predicted.push_back(pair.predicted);
    ids.truth.push_back(pair.truth);
  }
  std::ranges::sort(ids.predicted);
  std::ranges::sort(ids.truth);
  return ids;
}

}  // namespace tapeline
