#pragma once

#include <tapeline/tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

/// Checks for an op, yours or a built-in one. They need no test framework: each gives its failures as lines of text,
/// and none if all is well.
namespace tapeline {

using TensorFunction = std::function<Tensor(const std::vector<Tensor>& inputs)>;

struct GradcheckOptions {
  double step = 1e-6;
  /// Relative to the largest element of the gradient.
  double tolerance = 1e-5;
  /// Of a larger input, only so many elements are moved.
  int64_t max_elements = 64;
};

/// Compares `backward` with central differences in float64, for each input that requires a gradient.
std::vector<std::string> gradcheck(const TensorFunction& function, const std::vector<Tensor>& inputs,
                                   const GradcheckOptions& options = {});

/// Plain row-major numbers: what a reference takes and gives.
struct Array {
  Shape shape;
  std::vector<double> values;
};

/// How to make one input. Its values are spread from `low` to `high`, and every floating-point dtype holds them.
struct SampleInput {
  Shape shape;
  double low = -2;
  double high = 2;
  /// For labels and masks: the input always has this dtype, and no gradient. An integer one reaches `high`.
  std::optional<DType> fixed_dtype;
  bool requires_grad = true;
};

using Sample = std::vector<SampleInput>;

struct OpCase {
  std::string name;
  TensorFunction call;
  /// Include odd sizes, and a tensor without elements.
  std::vector<Sample> samples;
  /// The right result, computed without tapeline's ops. The right gradients are its central differences.
  std::function<Array(const std::vector<Array>& inputs)> reference;
  /// Those that the op has kernels for.
  std::vector<DType> dtypes = {DType::Float64, DType::Float32, DType::Float16, DType::BFloat16};
  bool differentiable = true;
  /// Whether another device leaves the op to a library, and so agrees with the CPU only to rounding.
  bool library_kernels = false;
};

/// A case for a pointwise op, with samples of odd sizes, no elements and no dimensions, and with broadcasting.
OpCase pointwise_case(std::string name, int arity, TensorFunction call,
                      std::function<double(const std::vector<double>& inputs)> reference, double low = -2,
                      double high = 2);

/// Runs every sample in every dtype. On the CPU, values and gradients must match the reference in contiguous, strided
/// and channels-last layouts, and keep their bits without fusion, on other thread counts and on each instruction set.
/// On another device they must have the CPU's bits, and keep them when repeated and without fusion.
/// It changes the settings of <tapeline/execution.h> while it runs.
std::vector<std::string> check_op(const OpCase& op, const Device& device = {});

/// Records one sample and its backward pass, and reads nothing. Gives the result, then the inputs' gradients.
std::vector<Tensor> run_sample(const OpCase& op, const Sample& sample, DType dtype, const Device& device = {});

/// A case for every built-in op and view, with names that differ.
const std::vector<OpCase>& op_table();

}  // namespace tapeline

#pragma GCC visibility pop
