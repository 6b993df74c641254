// Listens to the calls of one forward pass.

#include "train/export/onnx/recording.h"

#include <tapeline/autograd.h>
#include <tapeline/capture.h>
#include <tapeline/check.h>

#include <utility>

#include "train/export/onnx/network.h"

namespace tapeline::exporting {
namespace {

std::vector<Instruction> formula_of(const OpDefinition& definition, size_t inputs, const Options& options) {
  Exprs loads;
  for (size_t i = 0; i < inputs; ++i) loads.push_back(ExprNode::source(Primitive::Load, static_cast<int>(i)));
  Formula formula;
  formula.add(definition.expression(loads, options));
  return formula.code();
}

class Recorder : public Capture {
 public:
  Recorder() : Capture(Mode::Dry) {}

  Recording record(Module& model, const Shape& input) try {
    evaluate();  // So that weights have their memory.
    watch([&] {
      // Results that are still held at the end would be planned.
      const ScopedValue dropped(known_, {});
      const NoGradScope no_grad;
      const Tensor x = dry_upload(input, DType::Float32, {});
      add(x);
      recording_.output = value_of(model.forward(x));
    });
    return std::move(recording_);
  } catch (const std::exception&) {
    if (recording_.refusal.empty()) throw;
    return std::move(recording_);
  }

  std::vector<Tensor> op_called(const Op& op, const std::vector<Operand>& inputs, const Options& options) override {
    if (in_call_) return {};
    const OpDefinition& definition = op.definition();
    const bool is_one_call = definition.expression || (definition.is_built_in && find_form(op.name()) != nullptr);
    if (!is_one_call && definition.composition) return call_parts(op, inputs, options);
    if (!is_one_call) refuse(fmt::format("the op '{}' has no ONNX form", op.name()));

    Recording::Call call{.name = op.name(), .options = options, .op = &op};
    for (const Operand& input : inputs) {
      if (input.is_number) call.options.set(Recording::number_key(call.inputs.size()), input.number);
      call.inputs.push_back(input.is_number ? Recording::kNumber : value_of(input.tensor));
    }
    if (definition.expression) call.formula = formula_of(definition, inputs.size(), options);
    const ScopedValue parts_unheard(in_call_, true);
    std::vector<Tensor> results = op.call(inputs, options);
    call.result = add(results[0]);
    recording_.calls.push_back(std::move(call));
    return results;
  }

  bool needs_every_call() const override { return true; }

  void tensor_made(const char* how, const Tensor& source, const Tensor& result, const Options& options) override {
    if (in_call_) return;
    const int input = value_of(source);
    recording_.calls.push_back({how, {input}, add(result), options});
  }

  void tensor_copied(const Tensor& source, const Tensor& copy) override {
    if (!in_call_) name(copy, value_of(source));
  }

  void tensor_overwritten(std::string_view name) override {
    if (!in_call_) refuse(fmt::format("'{}' writes into a tensor in place, which has no ONNX form", name));
  }

  void values_read(bool /*waits*/) override {
    refuse("it reads a tensor's values, as `item` and `to_vector` do, and a graph cannot follow what comes of them");
  }

  int add(const Tensor& tensor, bool is_constant = false) {
    recording_.values.push_back({tensor.shape(), tensor.dtype(), is_constant ? tensor : Tensor()});
    return name(tensor, static_cast<int>(recording_.values.size()) - 1);
  }

  int value_of(const Tensor& tensor) {
    if (!tensor.defined()) return Recording::kLeftOut;
    if (const auto found = known_.find(tensor.identity()); found != known_.end()) return found->second.first;
    // In a dry run, results get no memory. So this is one that a kernel made directly.
    if (!is_computed(tensor)) refuse(fmt::format("the op '{}' has no ONNX form", within_));
    return add(tensor, true);
  }

 private:
  std::vector<Tensor> call_parts(const Op& op, const std::vector<Operand>& inputs, const Options& options) {
    const ScopedValue within(within_, op.name());
    std::vector<Tensor> tensors;
    for (const Operand& input : inputs) tensors.push_back(input.tensor);
    std::vector<Tensor> results = op.definition().composition(tensors, options);
    TAPELINE_CHECK(!results.empty(), "{}: it gave no result", op.name());
    for (const Tensor& result : results) value_of(result);
    return results;
  }

  int name(const Tensor& tensor, int value) {
    known_[tensor.identity()] = {value, tensor};
    return value;
  }

  void refuse(const std::string& reason) {
    if (recording_.refusal.empty()) recording_.refusal = reason;
  }

  Recording recording_;
  /// Holding each tensor keeps its address from being used again.
  std::map<const void*, std::pair<int, Tensor>> known_;
  std::string_view within_ = "unknown";
  /// Inside a call that is recorded as one, whose parts do not count.
  bool in_call_ = false;
};

}  // namespace

Recording record_forward(Module& model, const Shape& input) { return Recorder().record(model, input); }

}  // namespace tapeline::exporting
