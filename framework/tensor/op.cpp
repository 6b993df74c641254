// The registry of ops, and the way of every call: checks, autocast, the tape and the pending graph.

#include <tapeline/op.h>
#include <tapeline/text.h>

#include <list>

#include "framework/autograd/tape.h"
#include "framework/engine/engine.h"
#include "framework/engine/op_scope.h"
#include "framework/engine/record.h"

namespace tapeline {
namespace {

/// They are never destroyed, because they may hold code of plugins, and plans point to them.
std::map<std::string, const Op*, std::less<>>& ops() {
  static auto* by_name = new std::map<std::string, const Op*, std::less<>>;
  return *by_name;
}

std::vector<Tensor> call_opaque(const Op& op, const std::vector<Tensor>& inputs, const Options& options) {
  const OpDefinition& definition = op.definition();
  TAPELINE_CHECK(!inputs.empty(), "{}: it needs at least one input", op.name());
  if (deterministic() && !definition.deterministic) {
    fail<InputError>(
        "the op '{}' does not declare itself deterministic. Set `deterministic` where it is registered, or allow it "
        "with `deterministic: false`",
        op.name());
  }
  std::vector<Tensor> given;
  std::vector<TensorSpec> specs;
  std::ranges::copy_if(inputs, std::back_inserter(given), &Tensor::defined);
  for (const Tensor& input : given) specs.push_back({input.shape(), input.dtype()});
  const auto kernel = definition.kernels.find(inputs[0].device().type);
  return launch(op, given, definition.shape_rule(specs, options),
                Attributes(OpaqueCall{kernel == definition.kernels.end() ? nullptr : &kernel->second, options}));
}

std::vector<Tensor> call_on_tensors(const Op& op, const std::vector<Operand>& operands, const Options& options) {
  const OpDefinition& definition = op.definition();
  std::vector<Tensor> inputs;
  for (const Operand& operand : operands) {
    TAPELINE_CHECK(!operand.is_number, "{}: its inputs must be tensors; pass numbers as options", op.name());
    inputs.push_back(operand.tensor);
  }
  const bool has_own_gradient = definition.gradient || !definition.composition;
  std::optional<NoGradScope> parts_off_tape;
  if (has_own_gradient) parts_off_tape.emplace();
  std::vector<Tensor> outputs =
      definition.composition ? definition.composition(inputs, options) : call_opaque(op, inputs, options);
  parts_off_tape.reset();
  TAPELINE_CHECK(!outputs.empty(), "{}: it gave no result", op.name());
  if (!has_own_gradient || !needs_tape(inputs)) return outputs;

  // A composition may hand back an input.
  for (Tensor& output : outputs) output = output.defined() ? output.detach() : output;
  std::vector<Tensor> saved = inputs;
  saved.insert(saved.end(), outputs.begin(), outputs.end());
  const int64_t count = definition.differentiable_outputs < 0 ? std::ssize(outputs) : definition.differentiable_outputs;
  TAPELINE_CHECK(count <= std::ssize(outputs), "{}: it has {} differentiable outputs, but gave {}", op.name(), count,
                 outputs.size());
  const auto rule = [&definition, options, count](std::vector<Tensor> gradients, const auto& all, const auto& needed) {
    if (!definition.gradient) return std::vector<Tensor>();
    const auto first_output = all.begin() + needed.size();
    gradients.resize(count);
    for (int64_t i = 0; i < count; ++i) {
      if (!gradients[i].defined() && first_output[i].defined()) gradients[i] = zeros_like(first_output[i]);
    }
    return definition.gradient(
        {{all.begin(), first_output}, {first_output, all.end()}, gradients[0], options, needed, gradients});
  };
  record_joint_gradient({outputs.begin(), outputs.begin() + count}, inputs, saved, rule);
  return outputs;
}

/// Every call of an op comes through here.
std::vector<Tensor> call_op(const Op& op, std::vector<Operand> inputs, const Options& given, const Tensor& out) {
  const OpDefinition& definition = op.definition();
  if (!definition.expression && !definition.shape_rule && !definition.composition) {
    fail<InputError>("the op '{}' has no expression, composition or kernel", op.name());
  }
  const int count = static_cast<int>(inputs.size()), most = definition.arity < 0 ? count : definition.arity;
  const int least = most - definition.optional_inputs;
  if (count < least || count > most) {
    fail<InputError>("the op '{}' takes {}{} inputs, not {}", op.name(),
                     least < most ? fmt::format("{} to ", least) : "", most, count);
  }
  TAPELINE_CHECK(definition.expression || !out.defined(), "{}: only pointwise ops take `out`", op.name());
  const Options options = given.over(definition.options, op.name());
  inputs.resize(most, Tensor());
  std::vector<Tensor*> castable;
  for (int i = 0; i < most; ++i) {
    TAPELINE_CHECK(i >= least || inputs[i].is_number || inputs[i].tensor.defined(), "{}: a tensor is undefined",
                   op.name());
    if (!out.defined() && (definition.autocast_inputs < 0 || i < definition.autocast_inputs))
      castable.push_back(&inputs[i].tensor);
  }
  if (Capture* capture = current_capture) {
    if (out.defined()) {
      capture->tensor_overwritten(op.name());
    } else if (std::vector<Tensor> results = capture->op_called(op, inputs, options); !results.empty()) {
      return results;
    }
  }
  const OpScope scope(op, castable);
  if (definition.expression) return {call_pointwise(op, std::move(inputs), options, out)};
  return call_on_tensors(op, inputs, options);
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

Op::Op(OpDefinition definition) : definition_(std::move(definition)) {
  const OpDefinition& own = definition_;
  if (own.name.empty()) fail<InputError>("an op needs a name");
  if (!!own.expression + !!own.composition + !!own.shape_rule > 1) {
    fail<InputError>("the op '{}' may have only one of an expression, a composition and a shape rule", own.name);
  }
  if (own.expression && own.gradient)
    fail<InputError>("the op '{}' has an expression, so it takes a `derivative` and no `gradient`", own.name);
  if (!own.kernels.empty() && !own.shape_rule) fail<InputError>("the op '{}' has kernels but no shape rule", own.name);
  if (own.expression || own.composition) definition_.deterministic = true;
}

const Op& register_op(OpDefinition definition) {
  static auto* all = new std::list<Op>;
  const Op* const earlier = has_op(definition.name) ? &find_op(definition.name) : nullptr;
  if (earlier != nullptr && earlier->definition().is_built_in == definition.is_built_in)
    fail<InputError>("the op name '{}' is already taken", definition.name);
  const Op& op = all->emplace_back(std::move(definition));
  if (earlier == nullptr || earlier->definition().is_built_in) ops()[op.name()] = &op;
  return op;
}

const Op& find_op(std::string_view name) {
  if (const auto found = ops().find(name); found != ops().end()) return *found->second;
  std::vector<std::string> known;
  for (const auto& entry : ops()) known.push_back(entry.first);
  fail<InputError>("there is no op '{}' (known: {})", name, join(known, ", "));
}

bool has_op(std::string_view name) { return ops().contains(name); }

std::vector<const Op*> registered_ops() {
  std::vector<const Op*> result;
  for (const auto& entry : ops()) result.push_back(entry.second);
  return result;
}

}  // namespace tapeline
