#pragma once

#include <filesystem>

namespace tapeline {

/// Writes generated pictures of cells to {train,val}/{images,masks} under `folder`, and a config.yaml that trains on
/// them, whose path it returns. Throws InputError rather than replace a file that holds something else.
std::filesystem::path write_sample_data(const std::filesystem::path& folder);

}  // namespace tapeline
