// Relates the values in another tool's results to the targets' classes.
#include <tapeline/check.h>

#include <set>

#include "train/imaging/inspect/inspect.h"

namespace tapeline {
namespace {

using Predictions = std::vector<MaskCensus>;

/// The values, but the ignored ones, that have no class in the map.
std::vector<MaskValue> unplaced(const Predictions& predictions, const ClassMap& map) {
  std::set<MaskValue> values;
  for (const MaskCensus& each : predictions) {
    for (const auto& entry : each.counts) {
      if (!map.label_of(entry.first, each.palette)) values.insert(entry.first);
    }
  }
  return {values.begin(), values.end()};
}

/// A threshold that suits the targets, such as 128 for JPEG files, would turn predictions of 0 and 1 into background.
ClassMap with_own_threshold(ClassMap map, const Predictions& predictions, Findings& findings) {
  const float highest = std::ranges::max_element(predictions, {}, &MaskCensus::highest)->highest;
  if (highest <= 0 || !(highest < map.threshold) || map.threshold <= 1) return map;
  if (highest > 1) {
    fail<InputError>(
        "the predictions reach only {}, but data.threshold is {}: give their values with --predicted-classes", highest,
        *map.threshold);
  }
  findings.notes.emplace_back("the predictions lie between 0 and 1, so their threshold is 0.5");
  const int64_t first = map.label_of(0, {}) == 0 ? 0 : 1;
  return {.classes = {{first}, {1 - first}}, .threshold = 0.5, .channel = map.channel};
}

/// Two palettes may number the same colours differently. None unless the colours place every value.
std::optional<ClassMap> by_color(ClassMap map, const Predictions& predictions) {
  const auto has_colors = [](const MaskCensus& each) {
    return !each.palette.empty() || (!each.counts.empty() && each.counts.rbegin()->first.index() == 1);
  };
  if (map.palette.empty() || std::ranges::none_of(predictions, has_colors)) return std::nullopt;
  for (ClassEntry& entry : map.classes) {
    for (MaskValue& value : entry.values) {
      const auto* index = std::get_if<int64_t>(&value);
      if (index != nullptr && *index >= 0 && *index < std::ssize(map.palette)) value = Color(map.palette[*index]);
    }
  }
  return share_values(map.classes) == map.overlap && unplaced(predictions, map).empty() ? std::optional(map)
                                                                                        : std::nullopt;
}

}  // namespace

ClassMap relate_classes(const std::vector<Surveyed>& targets, const Predictions& predictions, const Config& config,
                        const std::vector<ClassEntry>& stated, ClassMap& truth, Findings& findings) {
  // Training refuses masks without foreground, but results can be judged on them.
  const bool are_empty = truth.classes.empty() && std::ranges::all_of(targets, [&](const Surveyed& each) {
                           return each.mask.fault.empty() && unplaced({each.mask}, {{{0}}, truth.ignore}).empty();
                         });
  if (are_empty) {
    truth.classes = {{0}};
    const std::vector<MaskValue> found = unplaced(predictions, truth);
    truth.classes.push_back({found.empty() ? MaskValue(1) : found[0]});
  } else {
    truth = find_classes(targets, config, truth, findings);
  }
  findings.fail_on_problems();
  if (!stated.empty() && std::ssize(stated) != truth.size()) {
    fail<InputError>("--predicted-classes has {} classes, but the targets have {}: list theirs in data.classes",
                     stated.size(), truth.size());
  }
  if (!stated.empty()) return {.classes = stated, .overlap = truth.overlap};

  ClassMap map =
      truth.threshold ? with_own_threshold(truth, predictions, findings) : by_color(truth, predictions).value_or(truth);
  const std::vector<MaskValue> others = unplaced(predictions, map), usual_marks = {1, 255, 65535};
  const bool may_be_no_data = !are_empty && std::ranges::count(others, MaskValue(255)) > 0;
  const auto has_one_mark = [](const MaskCensus& each) { return each.counts.size() - each.counts.count(0) <= 1; };
  const auto is_predicted = [&](const ClassEntry& entry) {
    return std::ranges::any_of(predictions,
                               [&](const MaskCensus& each) { return each.counts.contains(entry.values[0]); });
  };
  if (!others.empty() && map.size() == 2 && color_of(map.classes[0].values[0], {}) == MaskValue(0) &&
      map.classes[1].values.size() == 1 && std::ranges::includes(usual_marks, others) &&
      std::ranges::all_of(predictions, has_one_mark)) {
    findings.notes.push_back(
        fmt::format("the predictions' {} is taken for the targets' {}", listed(others), listed(map.classes[1].values)));
    map.classes[1].values.insert(map.classes[1].values.end(), others.begin(), others.end());
  } else if (!others.empty() && config.data.classes.empty() && !map.overlap && !may_be_no_data &&
             (are_empty || (std::ssize(others) < truth.size() && std::ranges::all_of(truth.classes, is_predicted)))) {
    for (const MaskValue& value : others) {
      truth.classes.push_back({value, "value " + to_string(value)});
      map.classes.push_back({value});
    }
    findings.warnings.push_back(fmt::format(
        "no target holds the predictions' {}, so each is a class of its own, and always wrong", listed(others)));
  }
  map.ignore.clear();  // Else a prediction could have its mistakes ignored.
  return map;
}

}  // namespace tapeline
