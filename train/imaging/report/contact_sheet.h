#pragma once

#include "train/imaging/data/dataset.h"

namespace tapeline {

/// Writes a PNG file that shows cases from all over the data, each beside its target and under its name. Throws
/// InputError rather than replace a file that is not such a sheet.
void write_contact_sheet(const Dataset& dataset, const std::filesystem::path& file);

}  // namespace tapeline
