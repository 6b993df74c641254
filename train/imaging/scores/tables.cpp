#include "train/imaging/scores/tables.h"

#include <fmt/core.h>
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <tapeline/text.h>

#include <algorithm>
#include <cmath>

namespace tapeline {

ScoreName score_name(std::string_view key) {
  const auto* found = std::ranges::find(kScoreNames, key, &ScoreName::key);
  return found != kScoreNames.end() ? *found : ScoreName{key, key};
}

std::vector<std::string> flattery_notes(const Evaluation& evaluation) {
  std::vector<std::string> notes;
  for (const Flattery& kind : kFlatteries) {
    if (const auto count = std::ranges::count(evaluation.images, true, kind.mark); count > 0)
      notes.push_back(fmt::format("{} of the images {}, which flatters the scores", count, kind.words));
  }
  return notes;
}

std::string csv_text(const std::string& text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  const bool is_formula = first != std::string::npos && text.find_first_of("=+-@") == first;
  // Quotes also tell a name such as 007 from a number, for readers that mind them.
  const bool is_word = !text.empty() && ((text[0] >= 'a' && text[0] <= 'z') || (text[0] >= 'A' && text[0] <= 'Z'));
  if (is_word && text.find_first_of(",;\t\"\r\n") == std::string::npos) return text;
  std::string quoted = is_formula ? "\"'" : "\"";
  for (const char c : text) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

std::string csv_line(const CsvRow& row, bool of_headings) {
  std::vector<std::string> parts;
  for (const auto& [heading, own] : row) {
    const CsvCell cell = of_headings ? heading : own;
    std::string& part = parts.emplace_back();
    if (const auto* text = std::get_if<std::string>(&cell)) part = csv_text(*text);
    if (const auto* whole = std::get_if<int64_t>(&cell)) part = std::to_string(*whole);
    if (const auto* number = std::get_if<double>(&cell); number != nullptr && std::isfinite(*number))
      part = fmt::format("{}", *number);
  }
  return join(parts, ",") + '\n';
}

void require_csv_file(const std::filesystem::path& file) {
  constexpr std::array kOtherTables = {".xlsx", ".xls", ".ods", ".tsv", ".json", ".parquet"};
  const std::string extension = lower_case(file.extension().string());
  if (std::ranges::count(kOtherTables, extension) > 0) {
    fail<InputError>("{}: the table is written as CSV, not as {}. End its name in .csv, which spreadsheets open too",
                     file.string(), extension);
  }
  require_replaceable(file);
}

}  // namespace tapeline
