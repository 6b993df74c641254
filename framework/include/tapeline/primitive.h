#pragma once

// It includes nothing, since CUDA's kernels are compiled from this text too.
namespace tapeline {

/// The scalar operations that every pointwise op is made of, by number of arguments.
// clang-format off
enum class Primitive : unsigned char {
  Negate, Abs, Floor, Truncate, Sqrt, Exp, Log, Tanh, Erf, Sin, Cos, RoundFloat16, RoundBFloat16, RoundFloat32,
  Add, Subtract, Multiply, Divide, Minimum, Maximum, Less, LessEqual, Equal, Pow,
  Fma, Select,
  // Where values come from: memory, the formula, the plan's numbers, or the kernel whose store this is.
  Load, Literal, Parameter, Incoming,
};
// clang-format on

inline constexpr int kComputingPrimitives = int(Primitive::Load);

constexpr int arity(Primitive primitive) {
  return primitive < Primitive::Add ? 1 : primitive < Primitive::Fma ? 2 : primitive < Primitive::Load ? 3 : 0;
}

}  // namespace tapeline
