// Calls of ops that have an expression: their result's dtype, `out`, and their gradient.

#include <tapeline/formula.h>

#include "framework/autograd/tape.h"
#include "framework/engine/record.h"
#include "framework/numeric/half.h"

namespace tapeline {
namespace {

int category(DType dtype) { return is_floating(dtype) ? 2 : dtype == DType::Bool ? 0 : 1; }

/// As in PyTorch, tensors without dimensions and then numbers count only if they are of a higher category.
DType common_dtype(const std::vector<Operand>& inputs) {
  std::array<DType, 3> by_priority{DType::Bool, DType::Bool, DType::Bool};
  for (const Operand& input : inputs) {
    const DType dtype = !input.is_number ? input.tensor.dtype() : input.is_whole ? DType::Int64 : DType::Float32;
    DType& common = by_priority[input.is_number ? 2 : input.tensor.dim() == 0 ? 1 : 0];
    common = promote(common, dtype);
  }
  return *std::ranges::max_element(by_priority, {}, category);
}

DType result_dtype(const OpDefinition& definition, const std::vector<Operand>& inputs) {
  if (definition.result == OpDefinition::Result::Bool) return DType::Bool;
  const DType common = common_dtype(inputs);
  return definition.result == OpDefinition::Result::Floating && !is_floating(common) ? DType::Float32 : common;
}

/// As in PyTorch, a comparison sees its numbers in the tensors' dtype, so that a float16 0.1 equals 0.1.
void round_numbers(std::vector<Operand>& inputs) {
  const DType dtype = common_dtype(inputs);
  if (!is_low_precision(dtype)) return;
  const auto round = dtype == DType::Float16 ? numeric::round_to_float16 : numeric::round_to_bfloat16;
  for (Operand& input : inputs) input.number = round(static_cast<float>(input.number));
}

Exprs derivatives(const OpDefinition& definition, const Exprs& inputs_and_gradient, const Options& options) {
  const Exprs inputs(inputs_and_gradient.begin(), inputs_and_gradient.end() - 1);
  Exprs result = definition.derivative(inputs, inputs_and_gradient.back(), options);
  TAPELINE_CHECK(result.size() == inputs.size(), "{}: its derivative gave {} gradients for {} inputs", definition.name,
                 result.size(), inputs.size());
  return result;
}

/// The inputs that the wanted derivatives read. The others are left undefined, and can be freed or overwritten.
std::vector<Tensor> tensors_to_save(const OpDefinition& definition, const std::vector<Tensor>& tensors,
                                    const Options& options) {
  std::vector<Tensor> saved(tensors.size());
  if (!definition.derivative) return saved;
  Exprs arguments;
  for (int i = 0; i <= tensors.size(); ++i) arguments.push_back(ExprNode::source(Primitive::Load, i));
  const Exprs gradients = derivatives(definition, arguments, options);
  Formula formula;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (needs_tape({tensors[i]})) formula.add(gradients[i]);
  }
  for (const Instruction& instruction : formula.code()) {
    const int input = instruction.arguments[0];
    if (instruction.primitive == Primitive::Load && input < tensors.size()) saved[input] = tensors[input];
  }
  return saved;
}

GradientRule derivative_rule(const OpDefinition& definition, const std::vector<Operand>& inputs,
                             const Options& options) {
  std::vector<double> numbers;
  numbers.reserve(inputs.size());
  for (const Operand& input : inputs) numbers.push_back(input.number);
  return [&definition, numbers, options](const Tensor& gradient, const auto& saved, const auto& needed) {
    std::vector<Tensor> gradients(numbers.size());
    if (!definition.derivative) return gradients;
    std::vector<Operand> operands;
    for (size_t i = 0; i < numbers.size(); ++i) operands.push_back(saved[i].defined() ? Operand(saved[i]) : numbers[i]);
    operands.emplace_back(gradient);
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (!needed[i]) continue;
      gradients[i] =
          taped_map(operands, gradient.dtype(), [&](const Exprs& x) { return derivatives(definition, x, options)[i]; });
    }
    return gradients;
  };
}

}  // namespace

Tensor call_pointwise(const Op& op, std::vector<Operand> inputs, const Options& options, const Tensor& out) {
  const OpDefinition& definition = op.definition();
  const auto formula = [&](const Exprs& x) { return definition.expression(x, options); };
  const DType dtype = result_dtype(definition, inputs);
  if (definition.result == OpDefinition::Result::Bool) round_numbers(inputs);
  std::vector<Tensor> tensors;
  tensors.reserve(inputs.size());
  for (const Operand& input : inputs) tensors.push_back(input.tensor);

  if (!out.defined()) {
    Tensor result = map(inputs, dtype, formula);
    if (needs_tape(tensors) && is_floating(dtype)) {
      record_gradient(result, tensors, tensors_to_save(definition, tensors, options),
                      derivative_rule(definition, inputs, options));
    }
    return result;
  }

  TAPELINE_CHECK(!needs_tape({out}) && !(needs_tape(tensors) && is_floating(dtype)),
                 "{}: a call with `out` has no gradient; use a NoGradScope, or detach", op.name());
  TAPELINE_CHECK(category(out.dtype()) >= category(dtype), "{}: cannot write a {} result to an `out` of {}", op.name(),
                 to_string(dtype), to_string(out.dtype()));
  const Layout layout = broadcast_layout(inputs, out.dtype());
  const bool allocates = out.numel() == 0 && out.shape() != layout.shape;
  TAPELINE_CHECK(allocates || out.shape() == layout.shape, "{}: `out` has the shape {}, but the result {}", op.name(),
                 to_string(out.shape()), to_string(layout.shape));
  const Tensor target = allocates ? allocate_tensor(layout, engine_of(out)) : out;
  const Write write = allocates ? Write::Fresh : Write::InPlace;
  if (out.dtype() == dtype) {
    map_into(target, inputs, formula, write);
  } else {
    copy_into(target, map(inputs, dtype, formula), write);
  }
  if (allocates) rebind(out, target);
  return out;
}

}  // namespace tapeline
