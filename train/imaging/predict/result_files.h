#pragma once

#include <tapeline/image.h>

#include "train/imaging/data/pairing.h"

/// Writes results so that no file of a user's is lost.
namespace tapeline {

/// Throws InputError if two cases would have one result, or if one of `folders` holds an input, or data of the run in
/// `run`, which need not be a run's folder.
void require_safe_outputs(const std::vector<CaseFiles>& cases, const std::vector<std::filesystem::path>& folders,
                          const std::filesystem::path& run);

/// Gives the file's path. A result is signed with a hash of its pixels, and replaces only a file whose signature is
/// still true, or that has the same pixels: for any other, it throws InputError.
std::filesystem::path write_result(const std::filesystem::path& folder, const std::string& name, const Image& result);

}  // namespace tapeline
