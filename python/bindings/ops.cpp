// Ops: calling any registered one by its name, registering one that is written in Python, and checking it.

#include <tapeline/autograd.h>
#include <tapeline/layers.h>
#include <tapeline/losses.h>
#include <tapeline/op.h>
#include <tapeline/op_check.h>

#include "bindings.h"

namespace tapeline::python {
namespace {

using Tensors = std::vector<Tensor>;
using Inputs = std::vector<std::optional<std::variant<Tensor, int64_t, double>>>;
using Specs = std::vector<std::pair<std::vector<int64_t>, DType>>;

Tensors call(Text name, const Inputs& inputs, const Options& options, const std::optional<Tensor>& out) {
  std::vector<Operand> operands;
  for (const auto& input : inputs)
    operands.push_back(input ? std::visit([](const auto& value) { return Operand(value); }, *input) : Tensor());
  return out ? Tensors{find_op(name)(operands, options, *out)} : find_op(name).call(operands, options);
}

/// While the trainer collects the updates of running statistics, it gets them as from the built-in layer.
Tensor deferring_batch_norm(const Tensors& x, bool training, double momentum, double eps) {
  DeferredStatistics* deferred = DeferredStatistics::current();
  if (!training || deferred == nullptr || !x.at(1).defined())
    return batch_norm(x.at(0), x.at(1), x.at(2), x.at(3), x.at(4), training, momentum, eps);
  BatchStatistics batch;
  Tensor result = batch_norm_training(x[0], x.at(3), x.at(4), &batch, eps);
  if (batch.mean.defined() && !is_recomputing()) {
    deferred->updates.push_back({x[1], batch.mean, momentum});
    deferred->updates.push_back({x[2], batch.unbiased_variance, momentum});
  }
  return result;
}

/// A formula that Python has traced. Its values are the inputs, and then one for each line: a pointwise op on earlier
/// values, `fma`, a `constant`, or an `option`.
using Line = std::tuple<std::string, std::vector<size_t>, Plain<Options>::Form>;
using Traced = std::pair<std::vector<Line>, std::vector<size_t>>;

Exprs follow(const Traced& formula, Exprs values, const Options& options) {
  const auto pick = [&](const std::vector<size_t>& indices) {
    Exprs picked;
    for (const size_t index : indices) picked.push_back(values.at(index));
    return picked;
  };
  for (const auto& [name, indices, given] : formula.first) {
    const Exprs x = pick(indices);
    const Options own = Plain<Options>::from(given);
    values.push_back(name == "constant" ? own.number("value")
                     : name == "option" ? options.number(own.text("name"))
                     : name == "fma"    ? fma(x.at(0), x.at(1), x.at(2))
                                        : find_op(name).definition().expression(x, own));
  }
  return pick(formula.second);
}

template <class List>
Specs specs_of(const List& tensors) {
  Specs specs;
  for (const auto& tensor : tensors) specs.emplace_back(Plain<Shape>::to(tensor.shape), tensor.dtype);
  return specs;
}

void run_kernel(const Peer& code, const KernelCall& call) {
  std::vector<std::span<std::byte>> memory;
  for (const auto* list : {&call.inputs, &call.outputs}) {
    for (const TensorData& tensor : *list)
      memory.emplace_back(static_cast<std::byte*>(tensor.data), tensor.shape.product() * size_of(tensor.dtype));
  }
  const std::shared_ptr<bool> leaves_kernel(&(in_kernel = true), [](bool* flag) { *flag = false; });
  code.call("kernel", specs_of(call.inputs), specs_of(call.outputs), memory, call.options);
}

/// `code` has a method for each of `parts`.
void register_python_op(OpDefinition op, const std::optional<Traced>& expression,
                        const std::optional<Traced>& derivative, const Peer& code,
                        const std::vector<std::string>& parts) {
  const auto has = [&](const char* part) { return std::ranges::count(parts, part) > 0; };
  if (expression) op.expression = [=](const Exprs& x, const Options& o) { return follow(*expression, x, o).at(0); };
  if (derivative) {
    op.derivative = [=](Exprs x, const Expr& gradient, const Options& options) {
      x.push_back(gradient);
      return follow(*derivative, x, options);
    };
  }
  if (has("composition"))
    op.composition = [code](const Tensors& x, const Options& o) { return code.call<Tensors>("composition", x, o); };
  if (has("gradient")) {
    op.gradient = [code](const GradientCall& call) {
      return code.call<Tensors>("gradient", call.inputs, call.outputs, call.gradients, call.options, call.needed);
    };
  }
  if (has("kernel")) {
    op.kernels["cpu"] = std::bind_front(run_kernel, code);
    op.shape_rule = [code](const std::vector<TensorSpec>& inputs, const Options& options) {
      std::vector<TensorSpec> outputs;
      for (const auto& [shape, dtype] : code.call<Specs>("shape_rule", specs_of(inputs), options))
        outputs.push_back({shape, dtype});
      return outputs;
    };
  }
  register_op(std::move(op));
}

TensorFunction function_of(const Peer& code) {
  return [code](const Tensors& inputs) { return code.call<Tensor>("call", inputs); };
}

using Values = std::pair<std::vector<int64_t>, std::vector<double>>;
using Samples = std::vector<std::vector<std::tuple<std::vector<int64_t>, double, double, std::optional<DType>, bool>>>;

std::vector<std::string> check(Text name, const Peer& code, const Samples& samples, const std::vector<DType>& dtypes,
                               bool differentiable, const Device& device) {
  OpCase op{.name = name, .call = function_of(code), .dtypes = dtypes, .differentiable = differentiable};
  for (const auto& sample : samples) {
    op.samples.emplace_back();
    for (const auto& [shape, low, high, dtype, learns] : sample)
      op.samples.back().push_back({shape, low, high, dtype, learns});
  }
  op.reference = [code](const std::vector<Array>& inputs) {
    std::vector<Values> plain;
    for (const Array& input : inputs) plain.emplace_back(Plain<Shape>::to(input.shape), input.values);
    const auto [shape, values] = code.call<Values>("reference", plain);
    return Array{shape, values};
  };
  return check_op(op, device);
}

}  // namespace

// clang-format off
void bind_ops(nb::module_& core) {
  using Definition = OpDefinition;
  nb::class_<Definition>(core, "OpDefinition")
      .def(nb::init<>())
      .def_rw("name", &Definition::name)
      .def_rw("arity", &Definition::arity)
      .def_rw("deterministic", &Definition::deterministic)
      .def_rw("optional_inputs", &Definition::optional_inputs)
      .def_rw("autocast_inputs", &Definition::autocast_inputs)
      .def_rw("differentiable_outputs", &Definition::differentiable_outputs)
      .def("set_cast_policy", [](Definition& op, Text policy) { op.cast_policy = parse_cast_policy(policy); })
      .def("set_options", [](Definition& op, const Options& options) { op.options = options; })
      .def_prop_ro("options", [](const Definition& op) { return op.options; })
      .def_prop_ro("is_pointwise", [](const Definition& op) { return op.expression != nullptr; });
  def(core, "find_op", +[](Text name) { return find_op(name).definition(); });
  def(core, "op_names", +[] {
    std::vector<std::string> names;
    for (const Op* op : registered_ops()) names.push_back(op->name());
    return names;
  });
  def(core, "call", call);
  def(core, "register_op", register_python_op);
  def(core, "check_op", check);
  def(core, "gradcheck", +[](const Peer& code, const Tensors& inputs, double step, double tolerance) {
    return gradcheck(function_of(code), inputs, {step, tolerance});
  });

  // These do more than call their op.
  def(core, "batch_norm", deferring_batch_norm);
  def(core, "dropout", dropout);
  def(core, "bce", +[](const Tensors& x) { return binary_cross_entropy_with_logits(x.at(0), x.at(1), x.at(2)); });
}
// clang-format on

}  // namespace tapeline::python
