// Finds the classes in masks, and each sign that their values mean something else.
#include <fmt/format.h>
#include <tapeline/text.h>

#include <numeric>
#include <set>
#include <utility>

#include "train/imaging/data/roles.h"
#include "train/imaging/inspect/inspect.h"

namespace tapeline {
namespace {

using Values = std::vector<MaskValue>;
using Doubt = std::optional<Question>;

/// Labels that count up from 0 seldom reach this.
constexpr int64_t kSmallLabels = 64;

const Answer kAsRegression = {{{"data.task", "regression"}}, "they are images, which the model is to reproduce"};
const Answer kAsInstances = {{{"data.task", "instances"}}, "each value is one object, to be found by itself"};
const Answer kAsOneClass = {{{"data.threshold", "1"}}, "all values but 0 are one class"};

bool is_color(const MaskValue& value) { return std::holds_alternative<Color>(value); }

/// A grey as a colour, so that it sorts among colours, and is not taken for an index.
MaskValue as_color(const MaskValue& value) {
  const auto grey = static_cast<uint8_t>(std::clamp(level_of(value), 0.0, 255.0));
  return value == MaskValue(grey) ? Color{grey, grey, grey} : value;
}

Answer as_classes(Values values, std::string meaning = "each value is a class") {
  if (std::ranges::any_of(values, is_color)) std::ranges::transform(values, values.begin(), as_color);
  return {{{"data.classes", fmt::format("[{}]", listed(values, -1))}}, std::move(meaning)};
}

std::string file_of(const Surveyed* one) { return one->files.targets[0].filename().string(); }

/// All masks together, without their ignored values.
struct Masks {
  struct Total {
    int64_t pixels = 0, on_border = 0, on_slope = 0;
    std::vector<const Surveyed*> cases;
  };

  Masks(const std::vector<Surveyed>& cases, const ClassMap& map, const Folders& folders)
      : cases(cases), name(folders.source.type + folders.targets.string()) {
    for (const Surveyed& one : cases) {
      Values& own = each.emplace_back();
      for (const auto& [value, count] : one.mask.counts) {
        if (map.label_of(value, one.mask.palette) == kIgnoredLabel) continue;
        own.push_back(value);
        Total& total = totals[value];
        total.pixels += count;
        total.on_border += one.mask.places.at(value).on_border;
        total.on_slope += one.mask.places.at(value).on_slope;
        total.cases.push_back(&one);
        pixels += count;
        highest = std::max(highest, level_of(value));
      }
      changes += one.mask.changes / static_cast<double>(cases.size());
      if (!one.mask.fault.empty()) highest = std::max<double>(highest, one.mask.highest);
      is_jpeg = is_jpeg || one.target_format == "jpeg";
    }
    for (const auto& entry : totals) values.push_back(entry.first);
    is_grey = std::ranges::none_of(values, is_color);
    if (!is_grey) std::ranges::sort(values, {}, as_color);
    // The nearest name that says anything: the files', their folder's, or the one above.
    const std::filesystem::path& file = cases[0].files.targets[0];
    for (const auto& part : {file.parent_path().parent_path(), file.parent_path(), file}) {
      if (const unsigned own = roles_in(part.filename().string()) & kTargetRoles) roles = own;
    }
  }

  Question ask(const std::string& evidence, std::vector<Answer> answers, bool is_clear = false) const {
    return {name + ": " + evidence, std::move(answers), is_clear};
  }
  bool are_named_masks() const { return (roles & (kMaskRole | kObjectsRole)) != 0; }
  Answer with_threshold() const {
    return {{{"data.threshold", fmt::format("{:g}", highest / 2)}}, "they are masks of one class, with soft edges"};
  }

  const std::vector<Surveyed>& cases;
  std::string name;
  /// In order: those of all masks, and those of each.
  Values values;
  std::vector<Values> each;
  std::map<MaskValue, Total> totals;
  int64_t pixels = 0;
  double changes = 0, highest = 0;
  bool is_jpeg = false, is_grey = true;
  unsigned roles = 0;
};

// Signs that the values are no classes.

Doubt no_labels(const Masks& masks) {
  const auto is_faulty = [](const Surveyed& one) { return !one.mask.fault.empty(); };
  if (2 * std::ranges::count_if(masks.cases, is_faulty) <= std::ssize(masks.cases)) return {};
  const Surveyed& first = *std::ranges::find_if(masks.cases, is_faulty);
  const std::string evidence = file_of(&first) + " " + first.mask.fault;
  const bool like_images = !masks.are_named_masks() && (masks.changes > 0.25 || masks.roles == kCleanRole);
  if (like_images || first.target_channels > 1) return masks.ask(evidence, {kAsRegression}, like_images);
  return masks.ask(evidence, {masks.with_threshold(), kAsRegression}, masks.are_named_masks() && masks.highest <= 1);
}

/// The values that masks with blurred edges were drawn with, the commonest first. `flat` gets the pixels of each.
Values drawn_values(const Masks& masks, std::vector<int64_t>& flat) {
  Values commonest = masks.values, drawn;
  std::ranges::stable_sort(commonest, std::greater(), [&](const MaskValue& v) { return masks.totals.at(v).pixels; });
  commonest.resize(std::min<size_t>(commonest.size(), 256));
  for (const MaskValue& value : commonest) {
    const auto is_near = [&](const MaskValue& other) { return distance_between(value, other) < masks.highest / 6; };
    if (std::ranges::any_of(drawn, is_near)) continue;
    int64_t pixels = masks.is_jpeg ? 0 : masks.totals.at(value).pixels - masks.totals.at(value).on_slope;
    for (const auto& [other, total] : masks.totals)
      pixels += masks.is_jpeg && distance_between(value, other) <= masks.highest / 16 ? total.pixels : 0;
    if (!drawn.empty() && 30 * pixels <= masks.pixels - flat[0]) continue;
    drawn.push_back(value);
    flat.push_back(pixels);
  }
  return drawn;
}

/// Targets with shades are images, or masks that were resized or compressed. Those are mostly flat.
Doubt shades(const Masks& masks) {
  const int64_t count = std::ssize(masks.values), between = std::ranges::count_if(masks.totals, [](const auto&entry) {
                                                    return 4 * entry.second.on_slope > 3 * entry.second.pixels;
                                                  });
  // A few thin layers with small labels lie between others too.
  const bool are_layers = count <= 16 && masks.highest < 2 * static_cast<double>(count);
  const bool is_blurred = between >= 2 && 2 * between >= count - 2 && !are_layers;
  if (count <= 2 || !(masks.is_jpeg || is_blurred || (count > 16 && masks.changes > 0.5))) return {};

  const std::string evidence = fmt::format("the targets{} hold {} values that shade into each other",
                                           masks.is_jpeg ? " are JPEG files, and" : "", count);
  std::vector<int64_t> flat;
  const Values drawn = drawn_values(masks, flat);
  const int64_t all_flat = std::accumulate(flat.begin(), flat.end(), int64_t{0});
  const bool like_masks = 2 * all_flat > masks.pixels;
  if (!masks.are_named_masks() && (!like_masks || masks.roles == kCleanRole))
    return masks.ask(evidence, {kAsRegression, masks.with_threshold()}, true);
  if (drawn.size() == 1 || (drawn.size() == 2 && masks.is_grey && drawn[0] == MaskValue(0))) {
    const bool has_plateau = 2 * (all_flat - flat[0]) > masks.pixels - all_flat;
    return masks.ask(evidence, {masks.with_threshold(), kAsRegression},
                     like_masks && drawn[0] == MaskValue(0) && (masks.are_named_masks() || has_plateau));
  }
  Answer nearest = as_classes(drawn, "they are masks of these classes, with soft edges");
  nearest.settings.emplace_back("data.nearest_class", "true");
  return masks.ask(evidence, {nearest, masks.with_threshold(), kAsRegression});
}

/// An id marks one compact object, anywhere. An organ is compact too, but lies where it does in the mask before.
Doubt object_ids(const Masks& masks) {
  int64_t uses = 0, compact = 0, repeats = 0, moves = 0;
  for (const auto& [value, total] : masks.totals) {
    std::array<double, 3> before{};
    for (size_t i = 0; i < total.cases.size() && value != masks.values[0]; ++i, ++uses) {
      const ValuePlace& place = total.cases[i]->mask.places.at(value);
      const Extents size = as_volume(total.cases[i]->size);
      int64_t box = 1;
      bool has_moved = false;
      for (int axis = 0; axis < 3; ++axis) {
        const double centre = (place.low[axis] + place.high[axis]) / (2.0 * static_cast<double>(size[axis]));
        has_moved |= std::abs(centre - std::exchange(before[axis], centre)) > 0.15;
        box *= place.high[axis] - place.low[axis] + 1;
      }
      compact += 16 * box < pixels_of(size) || 4 * total.cases[i]->mask.counts.at(value) > box ? 1 : 0;
      repeats += i > 0 ? 1 : 0;
      moves += i > 0 && has_moved ? 1 : 0;
    }
  }
  const size_t fullest = std::ranges::max(masks.each, {}, &Values::size).size();
  // Whether each mask counts from 1, and the counts differ.
  std::set<size_t> counts;
  for (const Values& own : masks.each)
    counts.insert(!own.empty() && own.back() == MaskValue(std::ssize(own) - 1) ? own.size() : 0);
  const bool count_up = !counts.contains(0) && counts.size() >= 3, are_named = (masks.roles & kObjectsRole) != 0;
  const bool wander = repeats > 0 ? 2 * moves > repeats : fullest > 16;
  const bool are_many = fullest > 5;
  const bool like_ids = (are_named && fullest > 2) || (are_many ? count_up || wander : count_up && wander);
  if (!like_ids || 4 * compact < 3 * uses) return {};
  return masks.ask(fmt::format("each of a mask's values, of which there are up to {}, marks one object", fullest - 1),
                   {kAsInstances, kAsOneClass},
                   are_named || (wander && are_many && (count_up || fullest > 2 * kSmallLabels)));
}

/// Alpha may hold them. Or one channel counts up as labels do, and the others, which number objects, divide it further.
Doubt labels_in_one_channel(const Masks& masks) {
  const auto in_channel = [](int64_t c) {
    return Answer{{{"data.mask_channel", std::to_string(c)}}, "it holds the labels"};
  };
  for (const Surveyed& one : masks.cases) {
    if (const std::optional<int64_t> alpha = one.mask.telling_alpha; alpha && masks.values.size() <= kSmallLabels)
      return masks.ask("the masks' alpha tells apart pixels of one colour", {in_channel(*alpha)});
  }
  for (int c = 0; c < 3 && !masks.is_grey && !masks.is_jpeg; ++c) {
    std::set<int64_t> own;
    for (const MaskValue& value : masks.values)
      own.insert(is_color(value) ? std::get<Color>(value)[c] : std::get<int64_t>(value));
    if (own.size() > 1 && own.size() < masks.values.size() &&
        *own.rbegin() < std::min(2 * std::ssize(own), kSmallLabels) &&
        masks.highest > static_cast<double>(*own.rbegin()))
      return masks.ask(fmt::format("channel {} of the masks' colours counts up as labels do", c), {in_channel(c)});
  }
  return {};
}

/// Tools mark one class with their own highest value, or stretch each mask to its full range. Then no mask has all.
Doubt values_differ_by_file(const Masks& masks) {
  const Values &values = masks.values, marks = {0, 1, 255, 65535};
  const bool are_marks = std::ranges::includes(marks, values);
  const auto fits = [&](const Values& own) {
    const bool is_empty = own.empty() || own.back() == values[0];
    return own.size() < values.size() &&
           (is_empty || (are_marks ? own.size() <= 2 && own[0] == values[0] : own.back() == values.back()));
  };
  const bool is_stretched = values.back() >= MaskValue(255) && std::ranges::binary_search(marks, values.back()) &&
                            level_of(values[values.size() - 2]) >= masks.highest / 2 - 1;
  if (values.size() < 3 || values[0] != MaskValue(0) || !(are_marks || is_stretched) ||
      !std::ranges::all_of(masks.each, fits))
    return {};
  const auto marker = [&](const MaskValue& value) {
    return file_of(masks.totals.at(value).cases[0]) + " marks with " + to_string(value);
  };
  return masks.ask(fmt::format("one label seems to have different values in different files: {}, but {}",
                               marker(values[1]), marker(values[2])),
                   {kAsOneClass});
}

Doubt too_many(const Masks& masks) {
  if (masks.values.size() <= (masks.are_named_masks() && masks.is_grey ? kMaxClasses : kSmallLabels)) return {};
  return masks.ask(fmt::format("the targets hold {} values or more", masks.values.size()),
                   {kAsRegression, kAsInstances, kAsOneClass}, masks.roles == kCleanRole);
}

// Signs that a value is no class like the others.

/// 255 beside small labels, or a negative value, usually marks what is not labelled. It is taken out of `values`.
void ask_of_unlabelled(const Masks& masks, Values& values, Findings& findings) {
  if (!masks.is_grey || values.size() < 3) return;
  const bool is_negative = values[0] < MaskValue(0);
  const MaskValue odd = is_negative ? values[0] : values.back();
  if (!is_negative &&
      ((odd != MaskValue(255) && odd != MaskValue(65535)) || values.end()[-2] >= MaskValue(kSmallLabels)))
    return;
  std::erase(values, odd);
  Values first = values, last = values;
  first.insert(first.begin(), odd);
  last.push_back(odd);
  const std::string evidence = fmt::format("{} fills {}% of the masks, beside the labels {}", to_string(odd),
                                           100 * masks.totals.at(odd).pixels / masks.pixels, listed(values));
  const Answer ignored{{{"data.ignore", to_string(odd)}}, "it marks pixels that are not labelled"};
  findings.ask(masks.ask(evidence,
                         {ignored, as_classes(last, "it is a class"), as_classes(first, "it is the background")},
                         values[0] == MaskValue(0) && (is_negative || values.size() > 2)));
}

/// Class 0 is left out of the score, and is not what patches are drawn to.
void ask_of_background(const Masks& masks, const Values& values, Findings& findings) {
  int64_t pixels = 0, border = 0;
  for (const MaskValue& value : values) {
    pixels += masks.totals.at(value).pixels;
    border += masks.totals.at(value).on_border;
  }
  const MaskValue most = std::ranges::max(values, {}, [&](const MaskValue& v) { return masks.totals.at(v).pixels; });
  const Masks::Total& own = masks.totals.at(most);
  if (most == values[0] || 2 * own.pixels <= pixels || 4 * own.on_border <= 3 * border || 2 * border > pixels) return;
  Values swapped = values;
  std::stable_partition(swapped.begin(), swapped.end(), [&](const MaskValue& value) { return value == most; });
  const auto with_first = [](const Values& order) {
    return as_classes(order, to_string(order[0]) + " is the background");
  };
  findings.ask(masks.ask(to_string(most) + " fills most of the masks and their borders, as a background does",
                         {with_first(swapped), with_first(values)}));
}

Doubt zero_as_no_data(const Masks& masks) {
  const auto hides_zero = [](const Surveyed& one) { return one.target_nodata == 0.0F && one.mask.nodata_pixels > 0; };
  if (std::ranges::none_of(masks.cases, hides_zero)) return {};
  return masks.ask("the masks declare 0 as no data", {{{{"data.nodata", "null"}}, "0 is the background"}},
                   masks.values.size() < 2);
}

// What the files say of their values.

/// Gathers the colours in use, which files may have numbered differently.
Doubt merge_palettes(const Masks& masks, std::vector<Color>& palette) {
  std::map<int64_t, Color> color_at;
  std::map<Color, int64_t> index_of;
  std::set<MaskValue> colors;
  std::string odd_file;
  for (size_t i = 0; i < masks.cases.size(); ++i) {
    const std::vector<Color>& own = masks.cases[i].mask.palette;
    if (own.size() > palette.size()) palette.insert(palette.end(), own.begin() + std::ssize(palette), own.end());
    for (const MaskValue& value : masks.each[i]) {
      colors.insert(as_color(color_of(value, own)));
      const auto index = static_cast<int64_t>(level_of(value));
      if (index < 0 || index >= std::ssize(own)) continue;
      palette[index] = color_at.emplace(index, own[index]).first->second;
      // One file may give two indices a colour; two files that do have numbered their colours apart.
      const int64_t twin = index_of.emplace(own[index], index).first->second;
      if (!masks.is_grey || palette[index] != own[index] || twin >= std::ssize(own) || own[twin] != own[index])
        odd_file = file_of(&masks.cases[i]);
    }
  }
  if (odd_file.empty()) return {};
  return masks.ask(fmt::format("the palette of {} disagrees with the colours of other masks", odd_file),
                   {as_classes({colors.begin(), colors.end()}, "each colour is a class")});
}

/// Gives classes the names that 3D Slicer's files have for their values.
Doubt merge_names(const Masks& masks, std::vector<ClassEntry>& classes) {
  std::map<std::string, std::pair<int64_t, const Surveyed*>> first_use;
  for (const Surveyed& one : masks.cases) {
    for (const auto& [label, text] : one.mask.names) {
      // Its default names only count the segments.
      if (text.empty() || text.starts_with("Segment_") || !one.mask.counts.contains(label)) continue;
      const auto [first_label, first] = first_use.emplace(text, std::pair(label, &one)).first->second;
      if (first_label != label) {
        return masks.ask(fmt::format("the segment '{:.60}' is {} in {}, but {} in {}", text, first_label,
                                     file_of(first), label, file_of(&one)),
                         {kAsOneClass});
      }
      for (ClassEntry& entry : classes)
        entry.name = entry.name.empty() && entry.values[0] == MaskValue(label) ? text : entry.name;
    }
  }
  return {};
}

/// Each layer is a class, unless the config lists others. Where they meet, the classes overlap.
void classes_of_layers(const std::vector<Surveyed>& cases, ClassMap& map, Findings& findings) {
  if (map.classes.empty()) {
    map.classes = {{0, "background"}};
    for (size_t i = 0; i < map.layers.size(); ++i) {
      if (map.value_of_layer(i) > 0) map.classes.push_back({map.value_of_layer(i), map.layers[i]});
    }
    findings.notes.push_back("each of the masks' layers is a class: " + join(map.layers, ", ", 12));
  }
  if (map.outputs() > kMaxOverlappingClasses + 1) return;
  ClassMap as_sets = map;
  as_sets.overlap = true;
  for (const Surveyed& one : cases) {
    for (const auto& entry : one.mask.counts) {
      const int16_t label = as_sets.label_of(entry.first, {}).value_or(0);
      map.overlap = map.overlap || (label > 0 && !std::has_single_bit(static_cast<uint16_t>(label)));
    }
  }
}

/// Takes the classes of a dataset.json, if they have all the masks' values.
void take_description(const Masks& masks, const DatasetJson& described, ClassMap& map, Findings& findings) {
  ClassMap own = map;
  if (own.classes.empty()) own.classes = described.classes;
  if (own.ignore.empty()) own.ignore = described.ignore;
  for (ClassEntry& entry : own.classes)
    std::erase_if(entry.values, [&](const MaskValue& value) { return std::ranges::count(own.ignore, value) > 0; });
  std::erase_if(own.classes, [](const ClassEntry& entry) { return entry.values.empty(); });
  own.overlap = share_values(own.classes);
  if (own.overlap && own.outputs() > kMaxOverlappingClasses) {
    return findings.problems.push_back(
        fmt::format("{}: has {} regions, but at most {} classes may overlap; list others in data.classes",
                    described.file.string(), own.outputs(), kMaxOverlappingClasses));
  }
  Values unlisted = masks.values;
  std::erase_if(unlisted, [&](const MaskValue& value) { return own.label_of(value, map.palette).has_value(); });
  if (unlisted.empty() && own.size() > 1) {
    map = own;
    findings.notes.push_back("the masks are read as " + described.file.string() + " says");
  } else {
    findings.warnings.push_back(
        fmt::format("{} is not used, since it lacks the masks' {}", described.file.string(), listed(unlisted)));
  }
}

/// Gives each value a class, and asks what the masks leave open. `doubt` is one that is known already.
void classes_of_values(const Masks& masks, Doubt doubt, const Config& config, ClassMap& map, Findings& findings) {
  Values values = masks.values;
  const int64_t outputs = config.model.out_channels.value_or(0);
  const bool are_counted = outputs >= 2 && outputs <= INT16_MAX && !values.empty() && values[0] >= MaskValue(0) &&
                           masks.is_grey && values.back() < MaskValue(outputs);
  for (int64_t value = 0; are_counted && value < outputs; ++value) map.classes.push_back({value});
  for (size_t i = 0; !are_counted && i < values.size(); ++i)
    map.classes.push_back({masks.is_grey ? values[i] : as_color(values[i])});

  for (const auto sign :
       {no_labels, labels_in_one_channel, zero_as_no_data, shades, object_ids, values_differ_by_file, too_many}) {
    const bool needs_values = sign != no_labels && sign != labels_in_one_channel && sign != zero_as_no_data;
    if (!doubt && !are_counted && (values.size() > 1 || !needs_values)) doubt = sign(masks);
  }
  if (!doubt) doubt = merge_names(masks, map.classes);
  if (doubt) {
    const bool may_be_classes = values.size() <= (masks.changes < 0.1 ? kMaxClasses : kSmallLabels) && !masks.is_jpeg;
    if (values.size() > 1 && may_be_classes) doubt->answers.push_back(as_classes(values));
    return findings.ask(*doubt);
  }
  if (are_counted) return;
  if (values.size() < 2) {
    return findings.problems.push_back(
        fmt::format("{}: the masks hold {}, so there is nothing to learn. Check data.train.targets and data.ignore, or "
                    "list data.classes",
                    masks.name, values.empty() ? "only ignored pixels" : "only the value " + listed(values)));
  }
  findings.notes.push_back(
      fmt::format("the mask values {} become the classes 0 to {}", listed(values, 12), values.size() - 1));
  ask_of_unlabelled(masks, values, findings);
  ask_of_background(masks, values, findings);
}

/// The classes are the extremes on either side.
void classes_of_threshold(const Masks& masks, const Config& config, ClassMap& map, Findings& findings) {
  const Values& values = masks.values;
  const Doubt doubt = zero_as_no_data(masks);
  if (doubt) findings.ask(*doubt);
  if (!values.empty() && level_of(values[0]) < map.threshold && level_of(values.back()) >= map.threshold) {
    map.classes = {{values[0]}, {values.back()}};
    return ask_of_background(masks, {values[0], values.back()}, findings);
  }
  if (doubt) return;
  findings.problems.push_back(fmt::format("{}: {} is {}, and all the masks' values lie on one side of it", masks.name,
                                          config.where("data.threshold"), *map.threshold));
}

}  // namespace

ClassMap find_classes(const std::vector<Surveyed>& cases, const Config& config, ClassMap map, Findings& findings) {
  map.one_bit = std::ranges::all_of(cases, [](const Surveyed& one) { return one.target_type == SampleType::Bit; });
  const Masks masks(cases, map, config.data.train.first());
  const Doubt of_palettes = merge_palettes(masks, map.palette);
  if (!map.layers.empty()) {
    const bool is_open = map.classes.empty();
    classes_of_layers(cases, map, findings);
    Values kept = masks.values;
    std::erase_if(kept, [](const MaskValue& value) { return value < MaskValue(0); });
    if (is_open && !map.overlap && !kept.empty()) ask_of_background(masks, kept, findings);
  }
  // Listed classes need it only for the value that it ignores.
  const auto is_placed = [&](const MaskValue& value) { return map.label_of(value, map.palette).has_value(); };
  if (!std::ranges::all_of(masks.values, is_placed) && !findings.is_settled) {
    if (const auto described = DatasetJson::of_targets(config.data.train.first().targets))
      take_description(masks, *described, map, findings);
  }
  const bool are_listed = !map.classes.empty();
  if (!are_listed && map.threshold) classes_of_threshold(masks, config, map, findings);
  if (!are_listed && !map.threshold) classes_of_values(masks, of_palettes, config, map, findings);
  for (size_t i = 0; i < cases.size() && (are_listed || map.threshold || !no_labels(masks)); ++i) {
    const std::string file = cases[i].files.targets[0].string();
    Values unlisted = are_listed ? masks.each[i] : Values();
    std::erase_if(unlisted,
                  [&](const MaskValue& value) { return map.label_of(value, cases[i].mask.palette).has_value(); });
    if (!cases[i].mask.fault.empty()) findings.problems.push_back(file + ": " + cases[i].mask.fault);
    if (unlisted.empty()) continue;
    findings.problems.push_back(fmt::format(
        "{}: holds {}, which no class has ({}). Add that to a class or to data.ignore, or if the masks have "
        "soft edges, set data.nearest_class: true",
        file, listed(unlisted), config.where("data.classes")));
  }
  // The classes may merge the labels that differ, so this is no question.
  std::vector<ClassEntry> none;
  if (const Doubt doubt = are_listed && !map.threshold ? merge_names(masks, none) : Doubt())
    findings.warnings.push_back(doubt->evidence);
  if (map.overlap) findings.notes.emplace_back("the classes overlap, so each has an output and a score of its own");
  return map;
}

}  // namespace tapeline
