#pragma once

#include <tapeline/kernels.h>
#include <tapeline/ops.h>

#include <cmath>

#include "framework/autograd/tape.h"
#include "framework/engine/op_scope.h"
#include "framework/engine/record.h"

// What the files that define built-in ops share. An op's C++ function only packs its arguments and calls the record.
namespace tapeline {

using Inputs = const std::vector<Tensor>&;

/// Registers a built-in op.
inline const Op& define_op(OpDefinition definition) {
  definition.is_built_in = true;
  return register_op(std::move(definition));
}

/// The same for a composition that has one result.
inline const Op& define_op(OpDefinition definition, Tensor (*composition)(Inputs, const Options&)) {
  definition.composition = [composition](Inputs x, const Options& options) {
    return std::vector{composition(x, options)};
  };
  return define_op(std::move(definition));
}

inline int64_t whole_number(const Options& options, const std::string& name) {
  const double value = options.number(name);
  if (value != std::floor(value)) fail<InputError>("the option '{}' must be a whole number, not {}", name, value);
  return static_cast<int64_t>(std::clamp(value, -0x1p62, 0x1p62));
}

/// The place of a text option among its `names`.
inline int choice(const Options& options, const char* option, std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, options.text(option));
  TAPELINE_CHECK(found != names.end(), "{}: there is no {} '{}'", OpScope::label().name, option, options.text(option));
  return static_cast<int>(found - names.begin());
}

inline Chosen as_chosen(const std::vector<Tensor>& results) { return {results[0], results[1]}; }

inline Expr logistic(Arg x) { return 1 / (1 + exp(-x)); }

/// The dtype that a kernel computes in: one that holds the values, and each index below `length`, exactly.
inline DType exact_dtype(DType values, int64_t length) {
  return is_wide(values) || length >= 1 << 24 ? DType::Float64 : DType::Float32;
}

/// The number of classes, as an operand for the formula that reads these floating-point labels. On the CPU, that
/// formula then fails with an error for a label that is neither a class nor ignored.
Operand checked_class_count(const Tensor& labels, const LabelRange& range);

// For ops that slide a window over an image.

inline Options pooling_options(const Shape& window = {2}, const Shape& stride = {}, const Shape& padding = {0},
                               Options more = {}) {
  more.set("window", window);
  more.set("stride", stride);
  more.set("padding", padding);
  return more;
}

/// Repeats a single value for each of `dims` dimensions.
Shape for_each_dim(std::string_view op, std::string_view what, const Shape& values, int dims);
/// The sizes between N and C.
Shape spatial_sizes(const Shape& channels_last);

/// Checks that x is floating-point [N, C, ...] with 1 to 3 spatial dimensions, and views it as [N, ..., C].
Tensor channels_to_end(std::string_view op, const Tensor& x);
inline Tensor channels_to_front(const Tensor& x) { return x.movedim(-1, 1); }

}  // namespace tapeline
