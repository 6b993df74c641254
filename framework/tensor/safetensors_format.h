#pragma once

#include <tapeline/safetensors.h>

#include <iosfwd>

namespace tapeline {

/// Piece by piece, so that saving adds little to a run's memory. The stream must be empty and seekable.
void write_safetensors(std::ostream& stream, const TensorFile& file);
/// Errors start with `origin`.
TensorFile decode_safetensors(std::string_view bytes, const std::string& origin);

}  // namespace tapeline
