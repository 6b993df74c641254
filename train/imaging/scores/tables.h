// What tables call the scores, and how they are written as CSV.
#pragma once

#include <tapeline/scores.h>

#include <filesystem>
#include <variant>

namespace tapeline {

/// How a table shows a score.
struct ScoreName {
  std::string_view key;
  std::string_view heading;
  /// -1 for four significant digits, as suits a number in the files' units.
  int decimals = -1;
};

inline constexpr auto kScoreNames = std::to_array<ScoreName>({
    {"dice", "Dice", 4},
    {"iou", "IoU", 4},
    {"precision", "Precision", 4},
    {"recall", "Recall", 4},
    {"hd95", "HD95"},
    {"surface_dice", "Surface Dice", 4},
    {"true_volume", "True volume"},
    {"predicted_volume", "Predicted volume"},
    {"psnr", "PSNR (dB)", 2},
    {"ssim", "SSIM", 4},
    {"input_psnr", "Input's PSNR (dB)", 2},
    {"input_ssim", "Input's SSIM", 4},
    {"f1", "F1", 4},
    {"mean_f1", "F1 at 0.5 to 0.95", 4},
    {"pq", "PQ", 4},
    {"aji", "AJI", 4},
    {"true_objects", "True objects", 0},
    {"predicted_objects", "Predicted", 0},
    {"matched_objects", "Matched", 0},
});

/// A custom score is shown under its key.
ScoreName score_name(std::string_view key);

/// A part that a case had in making a model, which flatters its score.
struct Flattery {
  bool ImageScore::*mark;
  const char* key;
  const char* words;
};
inline constexpr auto kFlatteries = std::to_array<Flattery>({
    {&ImageScore::chose_checkpoint, "chose_checkpoint", "chose the checkpoint"},
    {&ImageScore::trained_on, "trained_on", "were trained on"},
    {&ImageScore::chose_clean_up, "chose_clean_up", "chose the clean-up"},
});
/// A line for each that some image has.
std::vector<std::string> flattery_notes(const Evaluation& evaluation);

/// Cells under their headings.
using CsvCell = std::variant<std::string, int64_t, double>;
using CsvRow = std::vector<std::pair<std::string, CsvCell>>;
/// The cell for a text. One that a spreadsheet would run as a formula gets an apostrophe in front.
std::string csv_text(const std::string& text);
/// The cells or the headings, with a line break. Numbers round-trip, and one that is not finite is left empty.
std::string csv_line(const CsvRow& row, bool of_headings = false);
/// Throws InputError if the name promises another format, or as `require_replaceable` does.
void require_csv_file(const std::filesystem::path& file);

}  // namespace tapeline
