#pragma once

#include <tapeline/image.h>

#include "train/imaging/data/pairing.h"

/// Writes results so that no file of a user's is lost.
namespace tapeline {

/// Throws InputError if two cases would have one result, or if one of `folders` holds an input, or data of the run in
/// `run`, which need not be a run's folder.
void require_safe_outputs(const std::vector<CaseFiles>& cases, const std::vector<std::filesystem::path>& folders,
                          const std::filesystem::path& run);

std::filesystem::path result_path(const std::filesystem::path& folder, const std::string& name, const Image& result);
/// As `write_output_with`.
bool write_result(const std::filesystem::path& file, const Image& result);
/// Removes a file if tapeline wrote it and nobody has changed it, and says whether it did.
bool remove_result(const std::filesystem::path& file);

/// The CSV file of `predict --objects`: its header, and a row for each id of `objects`, a result. `image` is its input,
/// in the file's own units.
std::string object_table_header(int64_t channels);
std::string object_table_rows(const std::string& name, const Image& objects, const Image& image);

}  // namespace tapeline
