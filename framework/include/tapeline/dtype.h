#pragma once

#include <cstdint>
#include <string>
#include <type_traits>

#pragma GCC visibility push(default)

namespace tapeline {

/// In order of promotion.
enum class DType : uint8_t { Bool, UInt8, Int16, Int32, Int64, Float16, BFloat16, Float32, Float64 };

constexpr bool is_floating(DType dtype) { return dtype >= DType::Float16; }
constexpr bool is_low_precision(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
int size_of(DType dtype);
/// As "float32".
std::string to_string(DType dtype);
/// The narrowest dtype that holds both, by PyTorch's rules.
DType promote(DType a, DType b);

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>)
    return DType::Bool;
  else if constexpr (std::is_same_v<T, uint8_t>)
    return DType::UInt8;
  else if constexpr (std::is_same_v<T, int16_t>)
    return DType::Int16;
  else if constexpr (std::is_same_v<T, int32_t>)
    return DType::Int32;
  else if constexpr (std::is_same_v<T, int64_t>)
    return DType::Int64;
  else if constexpr (std::is_same_v<T, float>)
    return DType::Float32;
  else {
    static_assert(std::is_same_v<T, double>, "no dtype stores this type");
    return DType::Float64;
  }
}

}  // namespace tapeline

#pragma GCC visibility pop
