#include <tapeline/dtype.h>

#include <algorithm>
#include <array>

namespace tapeline {
namespace {

struct Description {
  const char* name;
  int size;
};

constexpr std::array<Description, 9> kDescriptions{{{"bool", 1},
                                                    {"uint8", 1},
                                                    {"int16", 2},
                                                    {"int32", 4},
                                                    {"int64", 8},
                                                    {"float16", 2},
                                                    {"bfloat16", 2},
                                                    {"float32", 4},
                                                    {"float64", 8}}};

}  // namespace

int size_of(DType dtype) { return kDescriptions[static_cast<int>(dtype)].size; }

std::string to_string(DType dtype) { return kDescriptions[static_cast<int>(dtype)].name; }

DType promote(DType a, DType b) {
  return a != b && is_low_precision(a) && is_low_precision(b) ? DType::Float32 : std::max(a, b);
}

}  // namespace tapeline
