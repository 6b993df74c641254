#pragma once

#include <fmt/core.h>
#include <tapeline/files.h>
#include <xxhash.h>

namespace tapeline {

/// 16 hex digits of a file's content.
inline std::string file_digest(const std::filesystem::path& file) {
  const std::string bytes = read_file(file);
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

}  // namespace tapeline
