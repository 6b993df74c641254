#include <tapeline/op.h>
#include <tapeline/registry.h>

#include "framework/tensor/op_scope.h"
#include "framework/tensor/pointwise.h"
#include "framework/tensor/record.h"
#include "framework/tensor/tape.h"

namespace tapeline {
namespace {

/// Never destroyed, because its entries may hold code of plugins, and plans point to them.
Registry<Op>& ops() {
  static auto* registry = new Registry<Op>("op");
  return *registry;
}

std::vector<Tensor> call_opaque(const Op& op, const std::vector<Operand>& operands, const Options& options) {
  std::vector<Tensor> inputs;
  for (const Operand& operand : operands) {
    TAPELINE_CHECK(!operand.is_number, "{}: its inputs must be tensors; pass numbers as options", op.name());
    inputs.push_back(operand.tensor);
  }
  std::vector<Tensor> outputs = launch(op, inputs, options);
  if (!needs_tape(inputs)) return outputs;

  std::vector<Tensor> saved = inputs;
  saved.insert(saved.end(), outputs.begin(), outputs.end());
  const auto& rule = op.definition().gradient;
  record_gradient(outputs[0], inputs, saved,
                  [&rule, options](const Tensor& gradient, const auto& all, const auto& needed) {
                    if (!rule) return std::vector<Tensor>();
                    const auto first_output = all.begin() + needed.size();
                    return rule({{all.begin(), first_output}, {first_output, all.end()}, gradient, options, needed});
                  });
  return outputs;
}

std::vector<Tensor> call_op(const Op& op, std::vector<Operand> inputs, const Options& given, const Tensor& out) {
  const OpDefinition& definition = op.definition();
  if (!definition.expression && !definition.shape_rule) {
    fail<InputError>("the op '{}' has no expression and no kernel; a built-in one is called by its C++ function",
                     op.name());
  }
  if (definition.arity >= 0 && inputs.size() != definition.arity) {
    fail<InputError>("the op '{}' takes {} inputs, not {}", op.name(), definition.arity, inputs.size());
  }
  TAPELINE_CHECK(definition.expression || !out.defined(), "{}: only pointwise ops take `out`", op.name());
  const Options options = given.over(definition.options, op.name());
  std::vector<Tensor*> castable;
  for (Operand& input : inputs) {
    if (!out.defined()) castable.push_back(&input.tensor);
  }
  const OpScope scope(op, castable);
  if (definition.expression) return {call_pointwise(op, std::move(inputs), options, out)};
  return call_opaque(op, inputs, options);
}

}  // namespace

void TensorData::expect(DType wanted) const {
  TAPELINE_CHECK(dtype == wanted, "a kernel took a {} tensor for {}", to_string(dtype), to_string(wanted));
}

Tensor Op::operator()(const std::vector<Operand>& inputs, const Options& options, const Tensor& out) const {
  return call_op(*this, inputs, options, out)[0];
}

std::vector<Tensor> Op::call(const std::vector<Operand>& inputs, const Options& options) const {
  return call_op(*this, inputs, options, {});
}

const Op& register_op(OpDefinition definition) {
  const std::string name = definition.name;
  if (name.empty()) fail<InputError>("an op needs a name");
  if (definition.expression && (definition.shape_rule || definition.gradient || !definition.kernels.empty())) {
    fail<InputError>(
        "the op '{}' has an expression, so it takes a `derivative` and no shape rule, kernel or `gradient`", name);
  }
  if (!definition.kernels.empty() && !definition.shape_rule)
    fail<InputError>("the op '{}' has kernels but no shape rule", name);
  if (definition.expression) definition.deterministic = true;
  return ops().add(name, Op(std::move(definition)));
}

const Op& find_op(std::string_view name) { return ops().at(name); }

bool has_op(std::string_view name) { return ops().has(name); }

std::vector<const Op*> registered_ops() {
  std::vector<const Op*> result;
  for (const auto& entry : ops().entries()) result.push_back(&entry.second);
  return result;
}

}  // namespace tapeline
