#include "train/imaging/data/class_warnings.h"

#include <fmt/core.h>
#include <tapeline/text.h>

#include <set>

namespace tapeline {
namespace {

constexpr size_t kMostListed = 12;
/// Labels that count up from 0 seldom reach this.
constexpr int64_t kSmallValues = 64;

using Counts = std::map<MaskValue, int64_t>;

/// All masks together, without their ignored values.
struct Totals {
  Totals(const std::vector<Surveyed>& cases, const ClassMap& map)
      : map(map), pixels(map.size()), on_border(map.size()), on_slope(map.size()) {
    for (const Surveyed& each : cases) {
      const auto add = [&](const Counts& counts, std::vector<int64_t>& sums) {
        for (const auto& [value, count] : counts) {
          if (const int16_t label = map.label_of(value, each.mask.palette).value_or(-1); label >= 0)
            sums[label] += count;
        }
      };
      add(each.mask.counts, pixels);
      add(each.mask.on_border, on_border);
      add(each.mask.on_slope, on_slope);
      std::set<int64_t>& own = greys_of_each.emplace_back();
      for (const auto& [value, count] : each.mask.counts) {
        if (map.label_of(value, each.mask.palette) == kIgnoredLabel) continue;
        colored = colored || std::holds_alternative<Color>(value);
        if (const auto* grey = std::get_if<int64_t>(&value)) own.insert(*grey);
      }
      greys.insert(own.begin(), own.end());
      if (each.mask.alpha_splits_a_color) alpha = each.mask.alpha;
    }
  }

  /// Whether there are grey values only, and each is a class.
  bool plain() const { return !colored && !map.threshold && !greys.empty(); }
  std::string value(int64_t label) const { return to_string(map.classes[label].value); }

  const ClassMap& map;
  /// For each class.
  std::vector<int64_t> pixels, on_border, on_slope;
  bool colored = false;
  std::set<int64_t> greys;
  std::vector<std::set<int64_t>> greys_of_each;
  std::optional<int64_t> alpha;
};

int64_t sum(const std::vector<int64_t>& counts) {
  int64_t total = 0;
  for (const int64_t count : counts) total += count;
  return total;
}

// Each returns its warning, or nothing.

std::string ignore_value(const Totals& all) {
  if (!all.plain() || all.greys.size() < 3) return "";
  const int64_t last = *all.greys.rbegin();
  if ((last != 255 && last != 65535) || *std::next(all.greys.rbegin()) >= kSmallValues) return "";
  return fmt::format(
      "the masks hold {0} beside small values, and it becomes a class; if it marks pixels to leave out, set "
      "data.ignore: {0}",
      last);
}

std::string negative_values(const Totals& all) {
  if (!all.plain() || *all.greys.begin() >= 0) return "";
  return fmt::format(
      "the masks hold the negative value {0}, which becomes the background; if it marks pixels to leave out, set "
      "data.ignore: {0}, and else list data.classes, the background first",
      *all.greys.begin());
}

/// Objects are numbered from 1 in each mask, and their number varies.
std::string instance_ids(const Totals& all) {
  std::set<size_t> numbers;
  for (const std::set<int64_t>& own : all.greys_of_each) {
    if (!own.empty() && *own.rbegin() != std::ssize(own) - 1) return "";
    numbers.insert(own.size());
  }
  if (!all.plain() || all.greys.size() <= 5 || (numbers.size() == 1 && all.greys.size() <= 32)) return "";
  return fmt::format(
      "the masks' {} values look like instance ids, and each becomes a class; to segment all objects "
      "as one class, set data.threshold: 1",
      all.greys.size());
}

/// A mask that was resized or drawn smoothly has values that occur only between others.
std::string soft_edges(const Totals& all) {
  if (all.map.threshold || (all.plain() && *all.greys.rbegin() < 2 * std::ssize(all.greys))) return "";
  std::vector<std::string> between;
  for (int64_t label = 0; label < all.map.size(); ++label) {
    if (4 * all.on_slope[label] > 3 * all.pixels[label]) between.push_back(all.value(label));
  }
  if (between.size() < 2) return "";
  return fmt::format(
      "the masks' values {} lie only between others, as on soft edges, and each becomes a class; for one class "
      "set data.threshold, such as {}, and for several merge them in data.classes",
      join(between, ", ", kMostListed), all.plain() ? (*all.greys.begin() + *all.greys.rbegin() + 1) / 2 : 128);
}

/// A tool that stretches each mask to its full range gives one label other values in other files.
std::string stretched_values(const Totals& all) {
  size_t most = 0;
  for (const std::set<int64_t>& own : all.greys_of_each) {
    if (own.size() > 1 && *own.rbegin() != *all.greys.rbegin()) return "";
    most = std::max(most, own.size());
    // Each value must be a whole multiple of the range over some small number.
    const auto divides = [&](int64_t parts) {
      return std::ranges::all_of(own, [&](int64_t value) {
        const int64_t top = *all.greys.rbegin(), rest = value * parts % top;
        return std::min(rest, top - rest) <= parts;
      });
    };
    if (own.size() > 1 && (*all.greys.rbegin() < 255 || !(divides(std::ssize(own) - 1) || divides(std::ssize(own)))))
      return "";
  }
  if (!all.plain() || most == all.greys.size() || most < 2) return "";
  return fmt::format(
      "each mask's values seem scaled to reach {}, so one label has different values in different files; save "
      "the labels as they are, or for one class set data.threshold: 1",
      *all.greys.rbegin());
}

/// Class 0 is left out of the score, and is not what patches are drawn to.
std::string other_background(const Totals& all) {
  const int64_t most = std::ranges::max_element(all.pixels) - all.pixels.begin();
  if (most == 0 || 2 * all.pixels[most] <= sum(all.pixels) || 4 * all.on_border[most] <= 3 * sum(all.on_border))
    return "";
  std::vector<std::string> order = {all.value(most)};
  for (int64_t label = 0; label < all.map.size(); ++label) {
    if (label != most) order.push_back(all.value(label));
  }
  return fmt::format(
      "{} fills most of the masks and their borders, but {} becomes the background, which the score leaves out. To "
      "swap them, set data.classes: [{}]; to keep them so, list them as they are",
      all.value(most), all.value(0), join(order, ", ", kMostListed));
}

std::string labels_in_alpha(const Totals& all) {
  if (!all.alpha) return "";
  return fmt::format(
      "the masks' alpha, which is not read, tells apart pixels of one colour; if it holds the labels, set "
      "data.mask_channel: {}",
      *all.alpha);
}

/// One channel counts up as labels do, and the others, which may number objects, divide its values further.
std::string labels_in_one_channel(const Totals& all) {
  if (!all.colored || all.map.threshold) return "";
  for (int channel = 0; channel < 3; ++channel) {
    std::set<int> own;
    int highest_elsewhere = 0;
    for (const ClassEntry& entry : all.map.classes) {
      const auto* color = std::get_if<Color>(&entry.value);
      if (color == nullptr) return "";
      own.insert((*color)[channel]);
      highest_elsewhere = std::max<int>({highest_elsewhere, (*color)[(channel + 1) % 3], (*color)[(channel + 2) % 3]});
    }
    if (own.size() > 1 && *own.rbegin() < 2 * std::ssize(own) && std::ssize(own) < all.map.size() &&
        highest_elsewhere > 1) {
      return fmt::format(
          "each of the masks' {0} colours becomes a class, but their channel {1} looks like labels; if it holds "
          "them, set data.mask_channel: {1}",
          all.map.size(), channel);
    }
  }
  return "";
}

}  // namespace

void warn_of_guess(const std::vector<Surveyed>& cases, const ClassMap& map, Findings& findings) {
  const Totals all(cases, map);
  for (const auto sign : {ignore_value, negative_values, instance_ids, soft_edges, stretched_values, labels_in_alpha,
                          labels_in_one_channel}) {
    if (std::string warning = sign(all); !warning.empty()) findings.warnings.push_back(std::move(warning));
  }
  if (std::ranges::any_of(
          cases, [](const Surveyed& each) { return each.target_nodata == 0.0F && each.mask.nodata_pixels > 0; }))
    findings.warnings.emplace_back(kZeroIsNoData);
  // A negative value has displaced the background, and its warning says so.
  if (std::string warning = other_background(all); !warning.empty() && negative_values(all).empty())
    findings.warnings.push_back(std::move(warning));
}

}  // namespace tapeline
