#pragma once

#include <tapeline/page.h>
#include <tapeline/scores.h>

/// An evaluation in words and tables, for the terminal and for reports alike. It must have images.
namespace tapeline {

/// As "0.9132 ± 0.0211", "0.9132" or "-".
std::string format_cell(const NamedScore& score);

TextTable image_table(const Evaluation& evaluation);
/// The means: a row for each class, or one for all images.
std::vector<TextTable> summary_tables(const Evaluation& evaluation);
/// What a reader must know of the means: their units, what they leave out, and what flatters them.
std::vector<std::string> score_notes(const Evaluation& evaluation);

}  // namespace tapeline
