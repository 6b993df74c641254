#pragma once

#include <tapeline/op.h>

#if __has_include(<Eigen/Core>)
#include <Eigen/Core>
#else
#include <eigen3/Eigen/Core>
#endif

#pragma GCC visibility push(default)

/// Eigen views of a CPU kernel's tensors. If Eigen is not in the system's folders, link `Eigen3::Eigen`.
/// Eigen's products and sums choose their order by cache size and instruction set, so an op that uses them gives the
/// same bits only on the same kind of machine.
namespace tapeline {

template <class T>
using ArrayView = Eigen::Map<Eigen::Array<T, Eigen::Dynamic, 1>>;
template <class T>
using MatrixView = Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>;

/// All elements, in row-major order.
template <class T = float>
ArrayView<T> as_array(const TensorData& tensor) {
  return {tensor.as<T>(), tensor.shape.product()};
}

/// The first `row_dims` dimensions count the rows, and the others the columns.
template <class T = float>
MatrixView<T> as_matrix(const TensorData& tensor, int row_dims = 1) {
  if (row_dims < 0 || row_dims > tensor.shape.size()) {
    throw Error("as_matrix: the shape " + to_string(tensor.shape) + " cannot give " + std::to_string(row_dims) +
                " dimensions to the rows");
  }
  const Shape rows(std::span(tensor.shape.begin(), row_dims));
  return {tensor.as<T>(), rows.product(), tensor.shape.from(row_dims).product()};
}

}  // namespace tapeline

#pragma GCC visibility pop
