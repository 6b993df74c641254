#pragma once

#include <tapeline/dtype.h>
#include <tapeline/shape.h>

#include <optional>
#include <string_view>

#pragma GCC visibility push(default)

namespace tapeline {

/// Where a tensor's elements lie in its storage. Strides and offset count elements.
struct Layout {
  Shape shape;
  Shape strides;
  int64_t offset = 0;
  DType dtype = DType::Float32;

  /// Without gaps. `order` lists the dimensions from the slowest to the fastest.
  static Layout dense(const Shape& shape, DType dtype, const Shape& order);
  static Layout dense(const Shape& shape, DType dtype);

  int rank() const { return shape.size(); }
  /// The dimensions from the slowest to the fastest. Broadcast ones and those of size 1 keep their place.
  Shape memory_order() const;
  bool is_contiguous() const;
  /// Whether several indices meet in one element.
  bool is_broadcast() const;
  /// Whether its elements are all those of a storage of this size.
  bool covers(int64_t bytes) const { return !is_broadcast() && shape.product() * size_of(dtype) == bytes; }
  /// The number of elements in memory, where broadcast ones count once.
  int64_t distinct_count() const;

  Layout permuted(const Shape& order) const;
  Layout sliced(int dim, int64_t start, int64_t count, int64_t step = 1) const;
  /// To a shape that this one broadcasts to.
  Layout expanded(const Shape& target) const;
  /// The same row-major sequence of elements in the fewest dimensions, but at least one.
  Layout collapsed() const;
  /// None where strides cannot express it.
  std::optional<Layout> reshaped(const Shape& target) const;

  /// Of the element at a row-major position.
  int64_t offset_of(int64_t index) const;

  bool operator==(const Layout&) const = default;
};

class Tensor;
const Layout& layout_of(const Tensor& tensor);

/// 0, 1, ..., rank - 1.
Shape natural_order(int rank);
/// 0, 2, ..., rank - 1, 1.
Shape channels_last_order(int rank);
Shape inverse_order(const Shape& order);

/// Errors start with `op`.
Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b);
int normalize_dim(std::string_view op, int64_t dim, int rank);

/// Whether two layouts of one storage share an element.
bool overlap(const Layout& a, const Layout& b);

}  // namespace tapeline

#pragma GCC visibility pop
