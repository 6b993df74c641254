#include "train/export/recording.h"

#include <tapeline/autograd.h>
#include <tapeline/check.h>

#include <utility>

#include "framework/tensor/call_recorder.h"
#include "framework/tensor/dry_run.h"
#include "framework/tensor/engine.h"
#include "framework/tensor/kernels.h"

namespace tapeline::exporting {
namespace {

/// Sets a variable until the end of the scope.
template <class T>
class Setting {
 public:
  Setting(T& variable, std::type_identity_t<T> value) : variable_(variable), before_(std::exchange(variable, value)) {}
  ~Setting() { variable_ = before_; }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;

 private:
  T& variable_;
  T before_;
};

std::vector<Instruction> formula_of(const OpDefinition& definition, size_t inputs, const Options& options) {
  Exprs loads;
  for (size_t i = 0; i < inputs; ++i) loads.push_back(ExprNode::source(Primitive::Load, static_cast<int>(i)));
  Formula formula;
  formula.add(definition.expression(loads, options));
  return formula.code();
}

class Recorder : public CallRecorder {
 public:
  Recorder(Recording& recording, IsWhole is_whole) : recording_(recording), is_whole_(is_whole) {}

  std::vector<Tensor> call(const Op& op, const std::vector<Operand>& inputs, const Options& options) override {
    const OpDefinition& definition = op.definition();
    const bool is_one_call =
        definition.expression || (StreamKernels::is_built_in_composition(op) && is_whole_(op.name()));
    if (!is_one_call && definition.composition) return call_parts(op, inputs, options);
    if (!is_one_call) refuse(fmt::format("the op '{}' has no ONNX form", op.name()));

    Recording::Call call{.name = op.name(), .options = options, .op = &op};
    for (const Operand& input : inputs) {
      if (input.is_number) call.options.set(Recording::number_key(call.inputs.size()), input.number);
      call.inputs.push_back(input.is_number ? Recording::kNumber : value_of(input.tensor));
    }
    if (definition.expression) call.formula = formula_of(definition, inputs.size(), options);
    const Setting parts_unheard(current, nullptr);
    std::vector<Tensor> results = op.call(inputs, options);
    call.result = add(results[0]);
    recording_.calls.push_back(std::move(call));
    return results;
  }

  void made(const char* how, const Tensor& source, const Tensor& result, const Options& options) override {
    const int input = value_of(source);
    recording_.calls.push_back({how, {input}, add(result), options});
  }

  void copied(const Tensor& source, const Tensor& copy) override { name(copy, value_of(source)); }

  void overwritten(std::string_view name) override {
    refuse(fmt::format("'{}' writes into a tensor in place, which has no ONNX form", name));
  }

  void values_read() override {
    refuse("it reads a tensor's values, as `item` and `to_vector` do, and a graph cannot follow what comes of them");
  }

  int add(const Tensor& tensor, bool is_constant = false) {
    recording_.values.push_back({tensor.shape(), tensor.dtype(), is_constant ? tensor : Tensor()});
    return name(tensor, static_cast<int>(recording_.values.size()) - 1);
  }

  int value_of(const Tensor& tensor) {
    if (!tensor.defined()) return Recording::kLeftOut;
    const TensorState& state = TensorState::of(tensor);
    if (const auto found = known_.find(&state); found != known_.end()) return found->second.first;
    // In a dry run, results get no memory. So this is one that a kernel made directly.
    if (!state.storage->buffer->memory && tensor.numel() > 0)
      refuse(fmt::format("the op '{}' has no ONNX form", within_));
    return add(tensor, true);
  }

 private:
  std::vector<Tensor> call_parts(const Op& op, const std::vector<Operand>& inputs, const Options& options) {
    const Setting within(within_, op.name());
    std::vector<Tensor> tensors;
    for (const Operand& input : inputs) tensors.push_back(input.tensor);
    std::vector<Tensor> results = op.definition().composition(tensors, options);
    TAPELINE_CHECK(!results.empty(), "{}: it gave no result", op.name());
    for (const Tensor& result : results) value_of(result);
    return results;
  }

  int name(const Tensor& tensor, int value) {
    known_[&TensorState::of(tensor)] = {value, tensor};
    return value;
  }

  void refuse(const std::string& reason) {
    if (recording_.refusal.empty()) recording_.refusal = reason;
  }

  Recording& recording_;
  IsWhole is_whole_;
  /// Holding each tensor keeps its address from being used again.
  std::map<const TensorState*, std::pair<int, Tensor>> known_;
  std::string_view within_ = "unknown";
};

}  // namespace

Recording record_forward(Module& model, const Shape& input, IsWhole is_whole) {
  Recording recording;
  evaluate();  // So that weights have their memory.
  try {
    dry_run([&] {
      const NoGradScope no_grad;
      const Tensor x = zeros(input);
      Recorder recorder(recording, is_whole);
      recorder.add(x);
      const Setting heard(CallRecorder::current, &recorder);
      recording.output = recorder.value_of(model.forward(x));
    });
  } catch (const std::exception&) {
    if (recording.refusal.empty()) throw;
  }
  return recording;
}

}  // namespace tapeline::exporting
