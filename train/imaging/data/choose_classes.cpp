#include <fmt/core.h>
#include <tapeline/text.h>

#include <set>

#include "train/imaging/data/class_warnings.h"

namespace tapeline {
namespace {

constexpr size_t kMaxGuessedClasses = 64;
constexpr size_t kMaxListed = 12;

using Values = std::set<MaskValue>;

std::string listed(const Values& values) {
  std::vector<std::string> parts;
  for (const MaskValue& value : values) parts.push_back(to_string(value));
  return join(parts, ", ", kMaxListed);
}

bool is_color(const MaskValue& value) { return std::holds_alternative<Color>(value); }
MaskValue grey(int64_t value) { return value; }

/// The masks' values but the ignored ones.
class Evidence {
 public:
  Evidence(const std::vector<Surveyed>& pairs, const ClassMap& map) : pairs_(pairs) {
    for (const Surveyed& pair : pairs) {
      Values& own = each_.emplace_back();
      for (const auto& entry : pair.mask.counts) {
        if (map.label_of(entry.first, pair.mask.palette) != kIgnoredLabel) own.insert(entry.first);
      }
      all.insert(own.begin(), own.end());
    }
  }

  /// Why the distinct values cannot be taken for classes, or empty.
  std::string objection() const {
    for (size_t i = 0; i < pairs_.size(); ++i) {
      if (pairs_[i].target_format != "jpeg" || all.size() <= 2) continue;
      return fmt::format(
          "{} is a JPEG file, whose compression blurs labels, and the masks hold {} values. Set data.threshold, such "
          "as 128, or use PNG",
          name(i), all.size());
    }
    if (all.size() > kMaxGuessedClasses) {
      return fmt::format(
          "the masks hold more than {} values ({}). For instance ids or soft edges set data.threshold; for real "
          "classes list them in data.classes; for images set data.task: regression",
          kMaxGuessedClasses, listed(all));
    }
    if (all.size() < 2) {
      return fmt::format(
          "the masks hold {}, so there is nothing to learn. Check data.train.targets and data.ignore, or list "
          "data.classes",
          all.empty() ? "only ignored pixels" : "only the value " + listed(all));
    }
    // One class, which each tool marks with its own highest value.
    Values marks = all;
    marks.erase(grey(0));
    const Values usual = {grey(1), grey(255), grey(65535)};
    const auto has_two_marks = [](const Values& own) { return own.size() - own.count(grey(0)) > 1; };
    if (all.contains(grey(0)) && marks.size() > 1 && std::ranges::includes(usual, marks) &&
        std::ranges::none_of(each_, has_two_marks)) {
      return fmt::format(
          "{} marks with {}, but {} with {}. Set data.threshold: 1 if they mean the same, else data.classes or "
          "data.ignore",
          name(first_with(*marks.begin())), to_string(*marks.begin()), name(first_with(*marks.rbegin())),
          to_string(*marks.rbegin()));
    }
    return "";
  }

  /// Gathers the colours in use. Returns how files disagree on them, or empty.
  std::string merge_palettes(std::vector<Color>& palette) const {
    std::map<int64_t, size_t> first_user;
    std::map<Color, int64_t> index_of;
    for (size_t i = 0; i < pairs_.size(); ++i) {
      const std::vector<Color>& own = pairs_[i].mask.palette;
      if (own.empty()) continue;
      if (std::ranges::any_of(all, is_color))
        return fmt::format("{} has a palette, but other masks have RGB colours. List the colours in data.classes",
                           name(i));
      if (own.size() > palette.size()) palette.insert(palette.end(), own.begin() + std::ssize(palette), own.end());
      for (const MaskValue& value : each_[i]) {
        const int64_t index = std::get<int64_t>(value);
        if (index < 0 || index >= std::ssize(own)) continue;
        if (first_user.emplace(index, i).second) palette[index] = own[index];
        // One file may give two indices a colour; two files that do have numbered their colours apart.
        const int64_t twin = index_of.emplace(own[index], index).first->second;
        if (palette[index] == own[index] && twin < std::ssize(own) && own[twin] == own[index]) continue;
        return fmt::format("the palettes of {} and {} disagree. List the colours, or else the indices, in data.classes",
                           name(first_user[palette[index] == own[index] ? twin : index]), name(i));
      }
    }
    return "";
  }

  /// Gives guessed classes the names that the files have for them. Returns how files disagree on them, or empty.
  std::string merge_names(std::vector<ClassEntry>& classes) const {
    std::map<std::string, std::map<int64_t, size_t>> users;  // By name and label, the first file.
    for (size_t i = 0; i < pairs_.size(); ++i) {
      for (const auto& [label, text] : pairs_[i].mask.names) {
        // 3D Slicer's default names only count the segments.
        if (!text.empty() && !text.starts_with("Segment_") && each_[i].contains(label)) users[text].emplace(label, i);
      }
    }
    for (const auto& [text, labels] : users) {
      const auto first = *labels.begin(), last = *labels.rbegin();
      if (first.first != last.first) {
        return fmt::format(
            "the segment '{:.60}' is {} in {}, but {} in {}. Give it one label in all files, or for one class set "
            "data.threshold: 1",
            text, first.first, name(first.second), last.first, name(last.second));
      }
      const auto entry = std::ranges::find(classes, grey(first.first), &ClassEntry::value);
      if (entry != classes.end() && entry->name.empty()) entry->name = text;
    }
    return "";
  }

  /// What else may explain why the values are no classes.
  std::string hints() const {
    for (const Surveyed& pair : pairs_) {
      if (pair.mask.alpha)
        return fmt::format(". If the masks' alpha holds the labels, set data.mask_channel: {}", *pair.mask.alpha);
      if (pair.target_nodata == 0.0F) return fmt::format(". Also, {}", kZeroIsNoData);
    }
    return all.size() > kMaxGuessedClasses && std::ranges::any_of(all, is_color)
               ? ". If one channel holds the labels, set data.mask_channel"
               : "";
  }

  void warn(const ClassMap& map, Findings& findings) const { warn_of_guess(pairs_, map, findings); }

  void report_unlisted(const ClassMap& map, const Config& config, Findings& findings) const {
    for (size_t i = 0; i < pairs_.size(); ++i) {
      Values unlisted = each_[i];
      std::erase_if(unlisted,
                    [&](const MaskValue& value) { return map.label_of(value, pairs_[i].mask.palette).has_value(); });
      if (unlisted.empty()) continue;
      findings.problems.push_back(fmt::format("{}: holds {}, which neither data.ignore nor {} has", name(i),
                                              listed(unlisted), config.where("data.classes")));
    }
  }

  Values all;

 private:
  std::string name(size_t i) const { return pairs_[i].files.targets[0].string(); }
  size_t first_with(const MaskValue& value) const {
    return std::ranges::find_if(each_, [&](const Values& own) { return own.contains(value); }) - each_.begin();
  }

  const std::vector<Surveyed>& pairs_;
  std::vector<Values> each_;
};

/// In order, with greys as colours if there are any of those.
std::vector<ClassEntry> classes_for(const Values& values) {
  const bool colored = std::ranges::any_of(values, is_color);
  std::vector<ClassEntry> classes;
  for (const MaskValue& value : values) {
    const auto level = static_cast<uint8_t>(is_color(value) ? 0 : std::get<int64_t>(value));
    const bool widen = colored && value == grey(level);
    classes.push_back({widen ? MaskValue(Color{level, level, level}) : value});
  }
  std::ranges::sort(classes, {}, &ClassEntry::value);
  return classes;
}

/// Fills in `map.classes`, or returns why it cannot.
std::string guess(ClassMap& map, const Evidence& evidence, const std::string& palette_objection, const Config& config,
                  Findings& findings) {
  const Values& all = evidence.all;
  if (map.threshold) {
    const auto is = [&](const MaskValue& value, int label) { return map.label_of(value, {}) == label; };
    if (all.empty() || !is(*all.begin(), 0) || !is(*all.rbegin(), 1)) {
      return fmt::format("{} is {}, and all the masks' values lie on one side of it", config.where("data.threshold"),
                         *map.threshold);
    }
    map.classes = {{*all.begin()}, {*all.rbegin()}};
    evidence.warn(map, findings);
    return "";
  }
  if (!palette_objection.empty()) return palette_objection;
  const int64_t given = config.model.out_channels.value_or(0);
  if (given >= 2 && given <= INT16_MAX && !all.empty() && *all.begin() >= grey(0) && *all.rbegin() < grey(given)) {
    for (int64_t value = 0; value < given; ++value) map.classes.push_back({value});
    return evidence.merge_names(map.classes);
  }
  if (std::string objection = evidence.objection(); !objection.empty()) return objection + evidence.hints();
  map.classes = classes_for(all);
  if (std::string objection = evidence.merge_names(map.classes); !objection.empty()) return objection;
  evidence.warn(map, findings);
  std::vector<std::string> parts;
  for (const ClassEntry& entry : map.classes)
    parts.push_back(fmt::format("{} -> {}", to_string(entry.value), parts.size()));
  findings.notes.push_back("mask values become classes: " + join(parts, ", "));
  return "";
}

}  // namespace

ClassMap choose_classes(const std::vector<Surveyed>& pairs, const Config& config, Findings& findings) {
  ClassMap map = ClassMap::of(config.data);
  map.one_bit = std::ranges::all_of(pairs, [](const Surveyed& pair) { return pair.target_type == SampleType::Bit; });
  const Evidence evidence(pairs, map);
  const std::string palette_objection = evidence.merge_palettes(map.palette);
  if (!map.classes.empty()) {
    evidence.report_unlisted(map, config, findings);
    // The classes may merge the labels that differ, so this is no error.
    std::vector<ClassEntry> none;
    if (const std::string how = evidence.merge_names(none); !how.empty() && !map.threshold)
      findings.warnings.push_back(how);
  } else if (const std::string objection = guess(map, evidence, palette_objection, config, findings);
             !objection.empty()) {
    findings.problems.push_back(fmt::format("{}: cannot tell the classes: {}",
                                            config.data.train.source.type + config.data.train.targets.string(),
                                            objection));
  }
  return map;
}

}  // namespace tapeline
