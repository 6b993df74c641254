#include "train/imaging/scores/predicted_classes.h"

#include <tapeline/text.h>

#include <set>

namespace tapeline {
namespace {

using Values = std::set<MaskValue>;

const MaskValue kZero = int64_t{0};
/// Labels that count up from 0 seldom reach this.
constexpr int64_t kSmallLabels = 64;

bool is_small_label(const MaskValue& value) { return value >= kZero && value < MaskValue(kSmallLabels); }
/// What tools mark the only class with.
bool is_usual_mark(const MaskValue& value) { return Values{int64_t{1}, int64_t{255}, int64_t{65535}}.contains(value); }

/// The values, but the ignored ones, that have no class in the map.
Values unplaced(const std::vector<PredictedValues>& predictions, const ClassMap& map) {
  Values values;
  for (const PredictedValues& each : predictions) {
    for (const auto& entry : each.census.counts) {
      if (!map.label_of(entry.first, each.census.palette)) values.insert(entry.first);
    }
  }
  return values;
}

/// Training refuses masks without foreground, but results can be judged on them.
ClassMap classes_of_targets(const std::vector<Surveyed>& targets, const std::vector<PredictedValues>& predictions,
                            const Config& config, Findings& findings) {
  ClassMap map = ClassMap::of(config.data);
  const auto is_empty = [&](const Surveyed& each) {
    return std::ranges::all_of(each.mask.counts, [&](const auto& entry) {
      return entry.first == kZero || map.label_of(entry.first, each.mask.palette) == kIgnoredLabel;
    });
  };
  if (!map.classes.empty() || !std::ranges::all_of(targets, is_empty)) return choose_classes(targets, config, findings);
  map.classes = {{kZero}};
  for (const MaskValue& value : unplaced(predictions, map)) map.classes.push_back({value});
  if (map.size() == 1 || map.size() > kSmallLabels) map.classes = {{kZero}, {int64_t{1}}};
  return map;
}

/// A threshold that suits the targets, such as 128 for JPEG files, would turn predictions of 0 and 1 into background.
void fit_threshold(ClassMap& map, const std::vector<PredictedValues>& predictions, Findings& findings) {
  const float highest = std::ranges::max_element(predictions, {}, &PredictedValues::highest)->highest;
  if (highest <= 0 || !(highest < map.threshold) || map.threshold <= 1) return;
  if (highest > 1) {
    fail<InputError>(
        "the predictions reach only {}, but data.threshold is {}: give their values with --predicted-classes", highest,
        *map.threshold);
  }
  map = {.classes = map.label_of(kZero, {}) == 0 ? std::vector<ClassEntry>{{kZero}, {int64_t{1}}}
                                                 : std::vector<ClassEntry>{{int64_t{1}}, {kZero}},
         .threshold = 0.5,
         .channel = map.channel};
  findings.notes.emplace_back("the predictions lie between 0 and 1, so their threshold is 0.5");
}

/// With each palette index replaced by its colour.
ClassMap by_color(ClassMap map) {
  const auto paint = [&](MaskValue& value) {
    const auto* index = std::get_if<int64_t>(&value);
    if (index != nullptr && *index >= 0 && *index < std::ssize(map.palette)) value = map.palette[*index];
  };
  for (ClassEntry& entry : map.classes) {
    paint(entry.value);
    std::ranges::for_each(entry.more_values, paint);
  }
  return map;
}

bool have_colors(const std::vector<PredictedValues>& predictions) {
  return std::ranges::any_of(predictions, [](const PredictedValues& each) {
    return !each.census.palette.empty() ||
           (!each.census.counts.empty() && std::holds_alternative<Color>(each.census.counts.rbegin()->first));
  });
}

ClassMap predicted_map(ClassMap map, const std::vector<PredictedValues>& predictions, Findings& findings) {
  if (map.threshold) {
    fit_threshold(map, predictions, findings);
    return map;
  }
  // Two palettes may number the same colours differently.
  if (!map.palette.empty() && have_colors(predictions)) {
    ClassMap colored = by_color(map);
    Values colors;
    for (const ClassEntry& entry : colored.classes) colors.insert(entry.value);
    if (std::ssize(colors) == map.size() && unplaced(predictions, colored).empty()) return colored;
  }
  const Values others = unplaced(predictions, map);
  if (others.empty()) return map;
  std::vector<std::string> names;
  for (const MaskValue& value : others) names.push_back(to_string(value));

  const auto has_one_mark = [](const PredictedValues& each) {
    return each.census.counts.size() - each.census.counts.count(kZero) <= 1;
  };
  if (map.size() == 2 && color_of(map.classes[0].value, {}) == kZero && map.classes[1].more_values.empty() &&
      std::ranges::all_of(others, is_usual_mark) && std::ranges::all_of(predictions, has_one_mark)) {
    map.classes[1].more_values.assign(others.begin(), others.end());
    findings.notes.push_back(fmt::format("the predictions' {} is taken for the targets' {}", join(names, " and "),
                                         to_string(map.classes[1].value)));
  }
  return map;
}

/// Gives both maps the few labels that only the predictions have, if they use all of the targets' too.
void add_absent_classes(ClassMaps& maps, const std::vector<PredictedValues>& predictions, Findings& findings) {
  const Values others = unplaced(predictions, maps.predicted);
  const auto is_predicted = [&](const ClassEntry& entry) {
    return is_small_label(entry.value) && std::ranges::any_of(predictions, [&](const PredictedValues& each) {
             return each.census.counts.contains(entry.value);
           });
  };
  if (std::ssize(others) >= maps.truth.size() || !std::ranges::all_of(others, is_small_label) ||
      !std::ranges::all_of(maps.truth.classes, is_predicted))
    return;
  for (const MaskValue& value : others) {
    maps.truth.classes.push_back({value, fmt::format("value {}", to_string(value))});
    maps.predicted.classes.push_back({value});
    findings.warnings.push_back(fmt::format(
        "no target holds the predictions' {}, so it is a class of its own, and always wrong", to_string(value)));
  }
}

}  // namespace

ClassMaps relate_classes(const std::vector<Surveyed>& targets, const std::vector<PredictedValues>& predictions,
                         const Config& config, const std::vector<ClassEntry>& stated, Findings& findings) {
  ClassMaps maps{classes_of_targets(targets, predictions, config, findings)};
  findings.fail_on_problems();
  if (!stated.empty()) {
    if (std::ssize(stated) != maps.truth.size()) {
      fail<InputError>("--predicted-classes has {} classes, but the targets have {}: list theirs in data.classes",
                       stated.size(), maps.truth.size());
    }
    maps.predicted.classes = stated;
    return maps;
  }
  maps.predicted = predicted_map(maps.truth, predictions, findings);
  if (config.data.classes.empty()) add_absent_classes(maps, predictions, findings);
  // Else a prediction could have its mistakes ignored.
  maps.predicted.ignore.reset();
  maps.predicted.more_ignored.clear();
  return maps;
}

}  // namespace tapeline
