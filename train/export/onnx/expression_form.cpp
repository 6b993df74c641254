// Pointwise ops, built-in and custom alike, from the primitives of their formulas.
#include <numbers>

#include "train/export/onnx/network.h"

namespace tapeline::exporting {
namespace {

/// The activations that runtimes fuse or have one kernel for, as they recognise them. Empty for any other op.
Name activation(CallSite& call) {
  OnnxGraph& graph = call.graph;
  const std::string& name = call.call().name;
  if (!call.call().op->definition().is_built_in || call.call().inputs.size() != 1 || call.dtype(0) != DType::Float32)
    return "";
  if (name == "relu") return graph.add("Relu", {call.input(0)});
  if (name == "leaky_relu")
    return graph.add("LeakyRelu", {call.input(0)}, {{"alpha", static_cast<float>(call.number("negative_slope"))}});
  if (name == "sigmoid") return graph.add("Sigmoid", {call.input(0)});
  if (name == "silu") return graph.add("Mul", {call.input(0), graph.add("Sigmoid", {call.input(0)})});
  if (name != "gelu" || call.text("approximate") != "none") return "";
  const Name erf = graph.add("Erf", {graph.add("Div", {call.input(0), graph.scalar(std::numbers::sqrt2)})});
  const Name twice = graph.add("Mul", {call.input(0), graph.add("Add", {erf, graph.scalar(1)})});
  return graph.add("Mul", {twice, graph.scalar(0.5)});
}

const std::map<Primitive, const char*> kOps = {
    {Primitive::Negate, "Neg"},   {Primitive::Abs, "Abs"},    {Primitive::Floor, "Floor"},
    {Primitive::Sqrt, "Sqrt"},    {Primitive::Exp, "Exp"},    {Primitive::Log, "Log"},
    {Primitive::Tanh, "Tanh"},    {Primitive::Erf, "Erf"},    {Primitive::Sin, "Sin"},
    {Primitive::Cos, "Cos"},      {Primitive::Add, "Add"},    {Primitive::Subtract, "Sub"},
    {Primitive::Multiply, "Mul"}, {Primitive::Divide, "Div"}, {Primitive::Minimum, "Min"},
    {Primitive::Maximum, "Max"},  {Primitive::Less, "Less"},  {Primitive::LessEqual, "LessOrEqual"},
    {Primitive::Equal, "Equal"},  {Primitive::Pow, "Pow"}};

class FormulaWriter {
 public:
  explicit FormulaWriter(CallSite& call) : call_(call), graph_(call.graph) {
    for (size_t input = 0; input < call.call().inputs.size(); ++input) {
      if (call.is_number(input) || !call.has(input)) continue;
      unread_.insert(input);
      if (is_wide(call.dtype(input)) && !is_floating(call.result_dtype())) real_ = DType::Float64;
    }
  }

  Name write() {
    for (const Instruction& instruction : call_.call().formula) values_.push_back(compute(instruction));
    Name result = as(values_.size() - 1, call_.result_dtype());
    // An input shapes the result even if the formula ignores it.
    for (const size_t input : unread_)
      result = graph_.add("Expand", {result, graph_.add("Shape", {call_.input(input)})});
    return result;
  }

 private:
  /// In a formula a comparison gives 0 or 1, and in ONNX a bool.
  struct Typed {
    Name name;
    DType dtype;
  };

  Name as(size_t value, DType dtype) {
    const auto& [name, own] = values_[value];
    return own == dtype ? name : graph_.cast(name, dtype);
  }

  Typed compute(const Instruction& instruction) {
    const auto& [primitive, arguments, literal] = instruction;
    if (primitive == Primitive::Literal) return {graph_.scalar(literal, real_), real_};
    if (primitive == Primitive::Load) {
      const size_t input = arguments[0];
      unread_.erase(input);
      if (!call_.has(input)) call_.refuse("reads an input that was left out");
      return call_.is_number(input) ? Typed{call_.input(input, real_), real_}
                                    : Typed{call_.input(input), call_.dtype(input)};
    }
    std::vector<Name> inputs;
    for (int i = 0; i < arity(primitive); ++i)
      inputs.push_back(as(arguments[i], primitive == Primitive::Select && i == 0 ? DType::Bool : real_));
    if (primitive == Primitive::Select) return {graph_.add("Where", inputs), real_};
    if (primitive == Primitive::Fma)
      return {graph_.add("Add", {graph_.add("Mul", {inputs[0], inputs[1]}), inputs[2]}), real_};
    if (!kOps.contains(primitive)) call_.refuse("has no ONNX form");
    const bool compares =
        primitive == Primitive::Less || primitive == Primitive::LessEqual || primitive == Primitive::Equal;
    return {graph_.add(kOps.at(primitive), inputs), compares ? DType::Bool : real_};
  }

  CallSite& call_;
  OnnxGraph& graph_;
  /// Wide enough to hold the inputs' integers, unless the result is rounded to float32 anyway.
  DType real_ = DType::Float32;
  std::vector<Typed> values_;
  std::set<size_t> unread_;
};

}  // namespace

Name expression_form(CallSite& call) {
  const Name fused = activation(call);
  return fused.empty() ? FormulaWriter(call).write() : fused;
}

}  // namespace tapeline::exporting
