#pragma once

#include <sstream>

#include <tapeline/safetensors.h>

namespace tapeline {

inline std::string encode_safetensors(const TensorFile& file) {
  std::ostringstream stream;
  write_safetensors(stream, file);
  return stream.str();
}

}  // namespace tapeline
