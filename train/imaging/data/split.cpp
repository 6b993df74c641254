#include "train/imaging/data/split.h"

#include <tapeline/check.h>
#include <tapeline/task.h>
#include <tapeline/text.h>

#include <cmath>
#include <regex>
#include <set>

#include "train/imaging/config/task_rules.h"

namespace tapeline {
namespace {

constexpr size_t kMostNamed = 5;
/// The validation cases that are compared with every training case, so that time grows linearly with the data.
constexpr size_t kMostCompared = 64;
/// A training case is near if its distance is below this share of the median one. Neighbouring slices of an MRI scan
/// are at about 0.3, and like scans of different people above 0.39. One that is very near is enough for a warning.
constexpr double kNear = 0.33, kVeryNear = 0.1;

/// Cases that stay on one side, by the text that `group_by` captures, or else by name.
using Groups = std::map<std::string, std::vector<Surveyed*>>;

Groups find_groups(std::vector<Surveyed>& cases, const Config& config, Findings& findings) try {
  const std::string& expression = config.data.group_by;
  const std::regex pattern(expression);
  Groups groups;
  std::vector<std::string> unmatched;
  for (Surveyed& each : cases) {
    std::smatch match;
    const bool found = !expression.empty() && std::regex_search(each.files.name, match, pattern);
    if (!found && !expression.empty()) unmatched.push_back(each.files.name);
    groups[found ? match.str(match.size() > 1 ? 1 : 0) : each.files.name].push_back(&each);
  }
  if (!unmatched.empty()) {
    findings.problems.push_back(fmt::format("{} does not match the names of {} cases: {}",
                                            config.where("data.group_by"), unmatched.size(),
                                            join(unmatched, ", ", kMostNamed)));
  }
  return groups;
} catch (const std::regex_error& error) {
  findings.problems.push_back(
      fmt::format("{} is no regular expression: {}", config.where("data.group_by"), error.what()));
  return {};
}

void hold_out(const Groups& groups, const Config& config, const HoldOut& rule, Findings& findings) {
  std::vector<std::pair<std::string, int64_t>> sizes;
  for (const auto& [name, members] : groups) sizes.emplace_back(name, members.size());
  if (rule.fold && std::ssize(groups) < rule.fold->folds) {
    if (groups.empty()) return;
    findings.problems.push_back(fmt::format("{} folds need as many {}, but there are only {}", rule.fold->folds,
                                            config.data.group_by.empty() ? "cases" : "groups of data.group_by",
                                            groups.size()));
    return;
  }
  if (groups.size() == 1 && rule.share > 0) {
    findings.warnings.push_back(sizes[0].second == 1
                                    ? "there is only one image, so none is held out for validation"
                                    : "data.group_by puts all cases in one group, so none is held out for validation");
  }
  const std::vector<bool> is_held = held_out_groups(sizes, rule);
  for (size_t index = 0; index < sizes.size(); ++index) {
    for (Surveyed* member : groups.at(sizes[index].first)) member->training = !is_held[index];
  }
}

void warn_of_divided_groups(const Groups& groups, Findings& findings) {
  std::vector<std::string> divided;
  for (const auto& [name, members] : groups) {
    if (members.front()->training != members.back()->training) divided.push_back(name);
  }
  if (!divided.empty()) {
    findings.warnings.push_back("data.train and data.val share groups of data.group_by, which flatters the score: " +
                                join(divided, ", ", kMostNamed));
  }
}

/// The training case that is most like `held`, and its distance as a share of the median one.
std::pair<const Surveyed*, double> nearest_to(const Surveyed& held, const std::vector<Surveyed>& cases) {
  std::vector<std::pair<int64_t, const Surveyed*>> all;
  for (const Surveyed& other : cases) {
    if (const auto apart = other.training ? distance(held.thumbnail, other.thumbnail) : std::nullopt)
      all.emplace_back(*apart, &other);
  }
  if (all.empty()) return {nullptr, 1};
  const auto [least, nearest] = std::ranges::min(all);
  std::ranges::nth_element(all, all.begin() + std::ssize(all) / 2);
  // Where images differ much, the median alone would let unlike ones pass.
  const int64_t unrelated = 2 * *distance(held.thumbnail, Thumbnail(held.thumbnail.size()));
  const int64_t usual = std::min(all[all.size() / 2].first, unrelated);
  return {nearest, usual > 0 ? static_cast<double>(least) / static_cast<double>(usual) : 1};
}

void warn_of_leaks(const std::vector<Surveyed>& cases, Findings& findings) {
  std::set<uint64_t> training;
  std::vector<const Surveyed*> held;
  std::vector<std::string> copies, near;
  for (const Surveyed& each : cases) {
    if (each.training) training.insert(each.image_digest);
  }
  for (const Surveyed& each : cases) {
    if (each.training) continue;
    training.contains(each.image_digest) ? copies.push_back(each.files.name) : held.push_back(&each);
  }
  if (!copies.empty()) {
    findings.warnings.push_back(
        fmt::format("some validation images are also training images, which flatters the score: {}. Remove them, or "
                    "set data.group_by",
                    join(copies, ", ", kMostNamed)));
  }

  const size_t compared = std::min(held.size(), kMostCompared);
  bool very_near = false;
  for (size_t i = 0; i < compared; ++i) {
    const Surveyed& each = *held[i * held.size() / compared];
    const auto [nearest, share] = nearest_to(each, cases);
    if (share < kNear) near.push_back(fmt::format("{} is like {}", each.files.name, nearest->files.name));
    very_near = very_near || share < kVeryNear;
  }
  if (very_near || (near.size() > 1 && 5 * near.size() >= compared)) {
    findings.warnings.push_back(fmt::format(
        "some validation images nearly equal training images, which flatters the score: {}. If they show one patient "
        "or scene, set data.group_by to the part of their names that says so, such as 'patient([0-9]+)'",
        join(near, ", ", 3)));
  }
}

void warn_of_missing_classes(const std::vector<Surveyed>& cases, const ClassMap& classes, Findings& findings) {
  if (std::ranges::all_of(cases, &Surveyed::training)) return;
  std::set<int16_t> trained, validated;
  for (const Surveyed& each : cases) {
    for (const auto& entry : each.mask.counts)
      (each.training ? trained : validated).insert(classes.label_of(entry.first, each.mask.palette).value_or(0));
  }
  std::vector<std::string> missing;
  for (const int16_t label : trained) {
    if (label > 0 && !validated.contains(label)) missing.push_back(classes.name(label));
  }
  if (!missing.empty()) {
    findings.warnings.push_back(fmt::format(
        "no validation mask has {}, so the score cannot show whether the model finds it; raise data.val, or give it "
        "folders of its own",
        join(missing, ", ", 10)));
  }
}

}  // namespace

std::vector<Surveyed> split_cases(const Config& config, std::vector<std::string>& channel_files, Findings& findings) {
  const DataConfig& data = config.data;
  const bool masks = task_rules(data.task).has_masks;
  std::vector<Surveyed> cases;
  for (CaseFiles& files : find_cases(data.train, findings, masks, &channel_files))
    cases.push_back({std::move(files), true});
  if (data.val_fold) {
    hold_out(find_groups(cases, config, findings), config, {.fold = data.val_fold}, findings);
  } else if (const auto* folders = std::get_if<Folders>(&data.val)) {
    for (CaseFiles& files : find_cases(*folders, findings, masks)) cases.push_back({std::move(files), false});
    if (!data.group_by.empty()) warn_of_divided_groups(find_groups(cases, config, findings), findings);
  } else {
    hold_out(find_groups(cases, config, findings), config, {std::get<double>(data.val)}, findings);
  }
  return cases;
}

void check_split(const std::vector<Surveyed>& cases, const ClassMap& classes, Findings& findings) {
  warn_of_leaks(cases, findings);
  warn_of_missing_classes(cases, classes, findings);
}

}  // namespace tapeline
