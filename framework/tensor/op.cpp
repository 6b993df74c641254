#include <tapeline/op.h>
#include <tapeline/registry.h>

#include "framework/tensor/kernels.h"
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

std::vector<Tensor> call_opaque(const Op& op, const std::vector<Tensor>& inputs, const Options& options) {
  const OpDefinition& definition = op.definition();
  TAPELINE_CHECK(!inputs.empty(), "{}: it needs at least one input", op.name());
  if (deterministic() && !definition.deterministic) {
    fail<InputError>("the op '{}' does not declare itself deterministic; `deterministic: false` allows it", op.name());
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

  for (Tensor& output : outputs) output = output.detach();  // A composition may hand back an input.
  std::vector<Tensor> saved = inputs;
  saved.insert(saved.end(), outputs.begin(), outputs.end());
  record_gradient(outputs[0], inputs, saved,
                  [&rule = definition.gradient, options](const Tensor& gradient, const auto& all, const auto& needed) {
                    if (!rule) return std::vector<Tensor>();
                    const auto first_output = all.begin() + needed.size();
                    return rule({{all.begin(), first_output}, {first_output, all.end()}, gradient, options, needed});
                  });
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
  const OpScope scope(op, castable);
  if (definition.expression) return {call_pointwise(op, std::move(inputs), options, out)};
  return call_on_tensors(op, inputs, options);
}

class OpaqueLauncher : public Launcher {
 public:
  OpaqueLauncher(const Step& step, void* stream) : step_(step), stream_(stream) {}

  void run(const Bindings& bindings) override {
    const auto bind = [&](const std::vector<KernelOperand>& operands) {
      std::vector<TensorData> tensors;
      for (const KernelOperand& operand : operands) {
        tensors.push_back({bindings.address(*operand.plain()), operand.shape, operand.dtype});
      }
      return tensors;
    };
    const auto& call = step_.attributes.as<OpaqueCall>();
    (*call.kernel)({bind(step_.inputs), bind(step_.outputs), call.options, stream_});
  }

 private:
  const Step& step_;
  void* stream_;
};

}  // namespace

std::unique_ptr<Launcher> prepare_opaque_kernel(const Step& step, void* stream) {
  return std::make_unique<OpaqueLauncher>(step, stream);
}

void TensorData::expect(DType wanted) const {
  TAPELINE_CHECK(dtype == wanted, "a kernel took a {} tensor for {}", to_string(dtype), to_string(wanted));
}

Tensor Op::operator()(const std::vector<Operand>& inputs, const Options& options, const Tensor& out) const {
  return call_op(*this, inputs, options, out)[0];
}

std::vector<Tensor> Op::call(const std::vector<Operand>& inputs, const Options& options) const {
  return call_op(*this, inputs, options, {});
}

const Op& StreamKernels::register_op(OpDefinition definition, StreamKernels kernels) {
  const std::string name = definition.name;
  if (name.empty()) fail<InputError>("an op needs a name");
  if (!!definition.expression + !!definition.composition + !!definition.shape_rule > 1) {
    fail<InputError>("the op '{}' may have only one of an expression, a composition and a shape rule", name);
  }
  if (definition.expression && definition.gradient)
    fail<InputError>("the op '{}' has an expression, so it takes a `derivative` and no `gradient`", name);
  if (!definition.kernels.empty() && !definition.shape_rule)
    fail<InputError>("the op '{}' has kernels but no shape rule", name);
  if (definition.expression || definition.composition) definition.deterministic = true;
  Op op;
  op.definition_ = std::move(definition);
  if (!kernels.empty()) op.stream_kernels_ = new StreamKernels(std::move(kernels));
  return ops().add(name, std::move(op));
}

const Op& register_op(OpDefinition definition) { return StreamKernels::register_op(std::move(definition), {}); }

const Op& find_op(std::string_view name) { return ops().at(name); }

bool has_op(std::string_view name) { return ops().has(name); }

std::vector<const Op*> registered_ops() {
  std::vector<const Op*> result;
  for (const auto& entry : ops().entries()) result.push_back(&entry.second);
  return result;
}

}  // namespace tapeline
