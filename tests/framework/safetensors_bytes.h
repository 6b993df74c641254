#pragma once

#include <sstream>

#include "framework/tensor/safetensors_format.h"

namespace tapeline {

inline std::string encode_safetensors(const TensorFile& file) {
  std::ostringstream stream;
  write_safetensors(stream, file);
  return stream.str();
}

}  // namespace tapeline
