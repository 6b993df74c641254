#include "train/imaging/scores/csv.h"

#include <fmt/core.h>
#include <tapeline/text.h>

#include <cmath>

namespace tapeline {
namespace {

std::string as_text(const std::string& text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  const bool is_formula = first != std::string::npos && text.find_first_of("=+-@") == first;
  // Quotes also tell a name such as 007 from a number, for readers that mind them.
  const bool is_word = !text.empty() && ((text[0] >= 'a' && text[0] <= 'z') || (text[0] >= 'A' && text[0] <= 'Z'));
  if (is_word && text.find_first_of(",;\t\"\r\n") == std::string::npos) return text;
  std::string quoted = is_formula ? "\"'" : "\"";
  for (const char c : text) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

}  // namespace

std::string csv_line(const std::vector<CsvCell>& cells) {
  std::vector<std::string> parts;
  for (const CsvCell& cell : cells) {
    std::string& part = parts.emplace_back();
    if (const auto* text = std::get_if<std::string>(&cell)) part = as_text(*text);
    if (const auto* whole = std::get_if<int64_t>(&cell)) part = std::to_string(*whole);
    if (const auto* number = std::get_if<double>(&cell); number != nullptr && std::isfinite(*number))
      part = fmt::format("{}", *number);
  }
  return join(parts, ",") + '\n';
}

}  // namespace tapeline
