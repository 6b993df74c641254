#pragma once

#include <tapeline/tensor.h>

#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

struct TensorFile {
  /// In the order of their data.
  NamedTensors tensors;
  std::map<std::string, std::string> metadata;

  /// Undefined if there is none of that name.
  Tensor find(std::string_view name) const;
};

/// Writes a safetensors file, with a checksum in its metadata. The file is synced and replaced atomically; on failure
/// the old one stays, and a SystemError says why.
void save_safetensors(const std::filesystem::path& path, const TensorFile& file);

/// Reads tensors to the CPU. A malformed file, or one whose checksum is wrong, is an InputError.
/// The checksum stays in the metadata under kChecksumKey; files from elsewhere have none.
TensorFile load_safetensors(const std::filesystem::path& path);

inline constexpr const char* kChecksumKey = "tapeline.checksum";

}  // namespace tapeline

#pragma GCC visibility pop
