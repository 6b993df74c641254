#pragma once

#include <tapeline/tensor.h>

#include <filesystem>
#include <iosfwd>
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

// The same without a file.

/// Piece by piece, so that saving adds little to a run's memory. The stream must be empty and seekable.
void write_safetensors(std::ostream& stream, const TensorFile& file);
/// Errors start with `origin`.
TensorFile decode_safetensors(std::string_view bytes, const std::string& origin);

inline constexpr const char* kChecksumKey = "tapeline.checksum";

}  // namespace tapeline

#pragma GCC visibility pop
