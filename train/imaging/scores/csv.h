#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace tapeline {

/// The first kind is an empty cell.
using CsvCell = std::variant<std::monostate, std::string, int64_t, double>;

/// With its line break. Numbers round-trip, and one that is not finite is left empty. Text that a spreadsheet would run
/// as a formula gets an apostrophe in front.
std::string csv_line(const std::vector<CsvCell>& cells);

}  // namespace tapeline
