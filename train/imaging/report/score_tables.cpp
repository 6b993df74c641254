#include "train/imaging/report/score_tables.h"

#include <fmt/core.h>

#include <cmath>

#include "train/imaging/scores/names.h"

namespace tapeline {
namespace {

using Row = std::vector<std::string>;

/// For four significant digits, or all of a larger whole number.
int decimals_for(double value) {
  return value == 0 || !std::isfinite(value)
             ? 3
             : std::max(0, 3 - static_cast<int>(std::floor(std::log10(std::abs(value)))));
}

void add_headings(Row& row, const NamedScores& columns) {
  for (const NamedScore& column : columns) row.emplace_back(score_name(column.name).heading);
}

void add_cells(Row& row, const NamedScores& columns, const NamedScores& scores) {
  for (const NamedScore& column : columns) row.push_back(format_cell(scores.find(column.name)));
}

}  // namespace

std::string format_cell(const NamedScore& score) {
  if (!score.value) return "-";
  int decimals = score_name(score.name).decimals;
  if (decimals < 0) decimals = decimals_for(*score.value);
  const std::string value = fmt::format("{:.{}f}", *score.value, decimals);
  return score.deviation ? fmt::format("{} ± {:.{}f}", value, *score.deviation, decimals) : value;
}

TextTable image_table(const Evaluation& evaluation) {
  // With one foreground class, its column would repeat the image's mean.
  const size_t classes = evaluation.classes.size() > 2 ? evaluation.classes.size() : 1;
  const NamedScores others(evaluation.all.begin() + 1, evaluation.all.end());
  const NamedScores first = {evaluation.all[0]};
  TextTable table = {{"Image"}};
  add_headings(table[0], first);
  for (size_t label = 1; label < classes; ++label) table[0].push_back(evaluation.classes[label].name);
  add_headings(table[0], others);
  if (evaluation.images[0].fold) table[0].emplace_back("Fold");
  for (const ImageScore& image : evaluation.images) {
    Row& row = table.emplace_back(Row{image.name});
    add_cells(row, first, image.all);
    for (size_t label = 1; label < classes; ++label) add_cells(row, first, image.all_by_class[label]);
    add_cells(row, others, image.all);
    if (image.fold) row.push_back(std::to_string(*image.fold));
  }
  return table;
}

std::vector<TextTable> summary_tables(const Evaluation& evaluation) {
  TextTable scores = {{evaluation.classes.empty() ? "" : "Class"}};
  add_headings(scores[0], evaluation.all);
  for (const ClassScore& entry : evaluation.classes)
    add_cells(scores.emplace_back(Row{entry.name}), evaluation.all, entry.all);
  if (evaluation.classes.size() != 2)
    add_cells(scores.emplace_back(Row{evaluation.classes.empty() ? "All images" : "Foreground"}), evaluation.all,
              evaluation.all);
  if (evaluation.classes.empty()) return {scores};

  NamedScores volumes = evaluation.classes[0].all;
  std::erase_if(volumes, [&](const NamedScore& score) {
    return std::ranges::count(evaluation.all, score.name, &NamedScore::name) > 0;
  });
  TextTable counts = {{"Class", "Dice of all pixels", "Both empty", "Missed", "Spurious"}};
  add_headings(counts[0], volumes);
  for (const ClassScore& entry : evaluation.classes) {
    counts.push_back({entry.name, format_cell({"dice", entry.pooled_dice}), std::to_string(entry.both_empty),
                      std::to_string(entry.missed), std::to_string(entry.spurious)});
    add_cells(counts.back(), volumes, entry.all);
  }
  return {scores, counts};
}

std::vector<std::string> score_notes(const Evaluation& evaluation) {
  const size_t count = evaluation.images.size();
  std::vector<std::string> notes = {
      fmt::format("{} {} image{}{}.", evaluation.images[0].objects ? "Of all objects together in" : "Means over", count,
                  count == 1 ? "" : "s", count == 1 ? "" : ", ± the deviation between images")};
  if (!evaluation.classes.empty()) {
    notes.push_back(fmt::format("A class's means leave out the images that are both empty{}.",
                                evaluation.tolerance ? ", and its HD95 also the missed and spurious ones" : ""));
  }
  if (evaluation.tolerance) {
    const std::string& unit = evaluation.unit;
    notes.push_back(fmt::format("Lengths are in {}, and the surface Dice has a tolerance of {}.",
                                unit == "pixel"   ? "pixels"
                                : unit == "mixed" ? "mixed units"
                                : unit.empty()    ? "the files' own unit"
                                                  : unit,
                                *evaluation.tolerance));
  }
  if (evaluation.data_range) notes.push_back(fmt::format("The data range is {:.6g}.", *evaluation.data_range));
  if (const auto chose = std::ranges::count(evaluation.images, true, &ImageScore::chose_checkpoint); chose > 0)
    notes.push_back(fmt::format("{} of the images chose the checkpoint, which flatters their scores.", chose));
  if (const auto trained = std::ranges::count(evaluation.images, true, &ImageScore::trained_on); trained > 0)
    notes.push_back(fmt::format("{} of the images were trained on, which flatters their scores.", trained));
  return notes;
}

}  // namespace tapeline
