#pragma once

#include <tapeline/image.h>

/// The CSV file of `predict --objects`.
namespace tapeline {

std::string object_table_header(int64_t channels);
/// A row for each id of `objects`, a result. `image` is its input, in the file's own units.
std::string object_table_rows(const std::string& name, const Image& objects, const Image& image);
/// Throws InputError if the file exists and is no such table.
void require_replaceable_table(const std::filesystem::path& file);

}  // namespace tapeline
