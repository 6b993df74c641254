#pragma once

#include <tapeline/primitive.h>

#include "framework/numeric/elementary.h"
#include "framework/numeric/half.h"

// What each primitive computes.
namespace tapeline::numeric {

template <class T>
TAPELINE_INLINE bool is_nan(T x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

template <Primitive P, class T>
TAPELINE_INLINE T apply(T a, T b = 0, T c = 0) {
  if constexpr (P == Primitive::Negate) return -a;
  if constexpr (P == Primitive::Abs) return magnitude(a);
  if constexpr (P == Primitive::Floor) return round_down(a);
  if constexpr (P == Primitive::Truncate) return is_nan(a) ? T(0) : times_sign(round_down(magnitude(a)), a) + T(0);
  if constexpr (P == Primitive::Sqrt) return square_root(a);
  if constexpr (P == Primitive::Exp) return exp(a);
  if constexpr (P == Primitive::Log) return log(a);
  if constexpr (P == Primitive::Tanh) return tanh(a);
  if constexpr (P == Primitive::Erf) return erf(a);
  if constexpr (P == Primitive::Sin) return sin(a);
  if constexpr (P == Primitive::Cos) return cos(a);
  if constexpr (P == Primitive::RoundFloat16) return round_to_float16(float(a));
  if constexpr (P == Primitive::RoundBFloat16) return round_to_bfloat16(float(a));
  if constexpr (P == Primitive::RoundFloat32) return float(a);
  if constexpr (P == Primitive::Add) return a + b;
  if constexpr (P == Primitive::Subtract) return a - b;
  if constexpr (P == Primitive::Multiply) return a * b;
  if constexpr (P == Primitive::Divide) return a / b;
  if constexpr (P == Primitive::Minimum) return is_nan(b) ? b : b < a ? b : a;
  if constexpr (P == Primitive::Maximum) return is_nan(b) ? b : b > a ? b : a;
  if constexpr (P == Primitive::Less) return a < b ? T(1) : T(0);
  if constexpr (P == Primitive::LessEqual) return a <= b ? T(1) : T(0);
  if constexpr (P == Primitive::Equal) return a == b ? T(1) : T(0);
  if constexpr (P == Primitive::Pow) return pow(a, b);
  if constexpr (P == Primitive::Fma) return fused(a, b, c);
  if constexpr (P == Primitive::Select) return a != 0 ? b : c;
}

}  // namespace tapeline::numeric
