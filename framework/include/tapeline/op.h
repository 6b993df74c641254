#pragma once

#include <tapeline/autocast.h>
#include <tapeline/expression.h>
#include <tapeline/options.h>
#include <tapeline/tensor.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

using Exprs = std::vector<Expr>;

struct TensorSpec {
  Shape shape;
  DType dtype = DType::Float32;
};

/// A contiguous tensor in its device's memory.
struct TensorData {
  void* data = nullptr;
  Shape shape;
  DType dtype = DType::Float32;

  /// Throws unless T is the dtype.
  template <class T>
  T* as() const {
    expect(dtype_of<T>());
    return static_cast<T*>(data);
  }

 private:
  void expect(DType wanted) const;
};

struct KernelCall {
  std::vector<TensorData> inputs;
  /// Not initialised: the kernel writes every element.
  std::vector<TensorData> outputs;
  const Options& options;
  /// On CUDA, the CUstream to launch on.
  void* stream = nullptr;
};

struct GradientCall {
  const std::vector<Tensor>& inputs;
  const std::vector<Tensor>& outputs;
  /// Of the first output.
  const Tensor& gradient;
  const Options& options;
  /// For each input, whether its gradient is wanted.
  const std::vector<bool>& needed;
  /// Of each of the `differentiable_outputs`. It is zeros for one that the loss does not depend on.
  std::vector<Tensor> gradients;
};

/// Everything about an op, built-in or custom. It has an `expression`, a `composition`, or a `shape_rule` and
/// `kernels`.
struct OpDefinition {
  std::string name;
  /// The number of inputs. -1 allows any.
  int arity = 1;
  CastPolicy cast_policy = CastPolicy::Fallthrough;
  /// Whether equal inputs always give equal bits. An expression always does, and a composition if its parts do.
  bool deterministic = false;
  /// The options that it takes, with their defaults.
  Options options;

  /// A pointwise op: one element of the result from one of each input. Inputs broadcast.
  std::function<Expr(const Exprs& inputs, const Options&)> expression;
  /// For each input, its gradient given the result's.
  std::function<Exprs(const Exprs& inputs, const Expr& gradient, const Options&)> derivative;
  enum class Result {
    Promoted,  ///< the inputs' common dtype
    Floating,  ///< the same, but float32 for integers
    Bool,
  } result = Result::Floating;

  /// An opaque op: checks the inputs and gives the outputs' shapes and dtypes.
  std::function<std::vector<TensorSpec>(const std::vector<TensorSpec>& inputs, const Options&)> shape_rule;
  /// By device type. A kernel runs later than the call, and may not call ops or read Tensors.
  std::map<std::string, std::function<void(const KernelCall&)>> kernels;
  /// One gradient for each input, made with ordinary ops. Those not needed may be undefined.
  std::function<std::vector<Tensor>(const GradientCall&)> gradient;

  /// An op made of other ops, which checks its inputs and gives its results. Under the policy Fallthrough, autocast
  /// treats each part by its own policy, and under any other the op as a whole. The tape follows the parts, unless it
  /// has a `gradient`.
  std::function<std::vector<Tensor>(const std::vector<Tensor>& inputs, const Options&)> composition;
  /// The number of trailing inputs that may be left out. They are then undefined.
  int optional_inputs = 0;
  /// The number of leading inputs that autocast touches. -1 means all.
  int autocast_inputs = -1;
  /// The number of leading outputs whose gradients reach `gradient`. -1 means all. The others carry none, and can save
  /// values for it.
  int differentiable_outputs = 1;
  /// Only for the library's own. Autocast leaves their parts alone, and back ends and exporters know them by name.
  bool is_built_in = false;
};

class Op {
 public:
  /// For an op that nobody should find by name; any other comes from `register_op`. Plans point to it, so it must live
  /// as long as the process.
  explicit Op(OpDefinition definition);

  const OpDefinition& definition() const { return definition_; }
  const std::string& name() const { return definition_.name; }

  /// Applies autocast, records the op on the tape and in the pending graph, and gives its first result.
  /// A pointwise op writes into `out`, if that is defined: an `out` of the result's shape keeps its storage and
  /// strides, and one without elements is allocated.
  Tensor operator()(const std::vector<Operand>& inputs, const Options& options = {}, const Tensor& out = {}) const;
  /// All results.
  std::vector<Tensor> call(const std::vector<Operand>& inputs, const Options& options = {}) const;

 private:
  OpDefinition definition_;
};

/// A name that is taken is an error, unless a built-in op has it. `find_op` then finds yours, while the library's
/// functions keep to their own, so that no op of a later release can break a plugin.
const Op& register_op(OpDefinition definition);
/// Throws an InputError for an unknown name.
const Op& find_op(std::string_view name);
bool has_op(std::string_view name);
/// In order of name.
std::vector<const Op*> registered_ops();

}  // namespace tapeline

#pragma GCC visibility pop
