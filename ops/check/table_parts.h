#pragma once

#include <tapeline/ops.h>

#include "ops/check/arrays.h"

namespace tapeline::reference {

using Table = std::vector<OpCase>;
using T = const std::vector<Tensor>&;
using A = const Arrays&;

void add_pointwise_cases(Table& table);
void add_view_cases(Table& table);
void add_reduction_cases(Table& table);
void add_norm_cases(Table& table);
void add_loss_cases(Table& table);
void add_product_cases(Table& table);
void add_resizing_cases(Table& table);
void add_indexing_cases(Table& table);
void add_sampling_cases(Table& table);

/// Samples of one input each.
inline std::vector<Sample> each_of(const std::vector<Shape>& shapes) {
  std::vector<Sample> samples;
  samples.reserve(shapes.size());
  for (const Shape& shape : shapes) samples.push_back({SampleInput{shape}});
  return samples;
}

/// One sample.
inline Sample inputs(const std::vector<Shape>& shapes) {
  Sample sample;
  for (const Shape& shape : shapes) sample.push_back({shape});
  return sample;
}

inline OpCase without_gradient(OpCase op) {
  op.differentiable = false;
  return op;
}

/// Of a list that may hold one value for all dimensions.
inline int64_t entry(const Shape& values, int dim) { return values[dim % values.size()]; }

}  // namespace tapeline::reference
