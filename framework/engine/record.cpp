// Adds maps, reductions and kernels to the pending graph.

#include "framework/engine/record.h"

#include "framework/engine/engine.h"

namespace tapeline {
namespace {

std::string_view op_name() { return current_label.name; }

Engine& first_engine(const std::vector<Operand>& inputs) {
  const auto tensor = std::ranges::find(inputs, false, &Operand::is_number);
  TAPELINE_CHECK(tensor != inputs.end(), "{}: at least one input must be a tensor", op_name());
  return engine_of(tensor->tensor);
}

void check_writable(const Tensor& target, const std::vector<Operand>& inputs) {
  const Layout& layout = layout_of(target);
  TAPELINE_CHECK(!layout.is_broadcast(), "{}: cannot write to an expanded tensor, whose elements share memory",
                 op_name());
  for (const Operand& input : inputs) {
    if (input.is_number || !input.tensor.shares_storage(target)) continue;
    const Layout source = layout_of(input.tensor).expanded(layout.shape);
    TAPELINE_CHECK(source.collapsed() == layout.collapsed() || !overlap(source, layout),
                   "{}: the result partly overlaps an input; clone that input first", op_name());
  }
}

void add_map(const Tensor& target, const std::vector<Operand>& inputs, const ElementFormula& formula, Write write,
             bool is_copy) {
  const Layout& layout = layout_of(target);
  for (const Operand& input : inputs) {
    TAPELINE_CHECK(input.is_number || broadcast_shapes(op_name(), input.tensor.shape(), layout.shape) == layout.shape,
                   "{}: cannot write the shape {} to {}", op_name(), to_string(input.tensor.shape()),
                   to_string(layout.shape));
  }
  if (write == Write::InPlace) {
    check_writable(target, inputs);
    ++TensorState::of(target).storage->buffer->version;
  }
  if (target.numel() == 0) return;

  Engine::Recorder recorder(engine_of(target));
  Node node{.label = current_label, .wide = is_wide(layout.dtype), .fresh = write == Write::Fresh, .is_copy = is_copy};
  Term& term = node.inputs.emplace_back(Term{layout.shape, layout.dtype});
  term.loads.reserve(inputs.size());
  Exprs arguments;
  arguments.reserve(inputs.size());
  for (const Operand& input : inputs) {
    if (input.is_number) {
      arguments.push_back(recorder.parameter(input.number));
      continue;
    }
    arguments.push_back(ExprNode::source(Primitive::Load, static_cast<int>(term.loads.size())));
    term.loads.push_back(recorder.read(input.tensor, layout_of(input.tensor).expanded(layout.shape)));
    node.wide = node.wide || is_wide(input.tensor.dtype());
  }
  term.result = term.formula.add(formula(arguments));
  std::vector<View> used;
  used.reserve(term.loads.size());
  for (const int load : term.formula.prune({&term.result})) used.push_back(term.loads[load]);
  term.loads = std::move(used);
  node.outputs.push_back(recorder.write(target, layout));
  recorder.add(std::move(node));
}

}  // namespace

Layout broadcast_layout(const std::vector<Operand>& inputs, DType dtype) {
  Shape shape;
  for (const Operand& input : inputs) {
    if (!input.is_number) shape = broadcast_shapes(op_name(), shape, input.tensor.shape());
  }
  std::optional<Layout> fullest;
  for (const Operand& input : inputs) {
    if (input.is_number) continue;
    const Layout layout = layout_of(input.tensor).expanded(shape);
    if (!fullest || layout.distinct_count() > fullest->distinct_count()) fullest = layout;
  }
  return Layout::dense(shape, dtype, fullest ? fullest->memory_order() : Shape());
}

Tensor map(const std::vector<Operand>& inputs, DType dtype, const ElementFormula& formula) {
  Tensor result = allocate_tensor(broadcast_layout(inputs, dtype), first_engine(inputs));
  add_map(result, inputs, formula, Write::Fresh, false);
  return result;
}

void map_into(const Tensor& target, const std::vector<Operand>& inputs, const ElementFormula& formula, Write write) {
  add_map(target, inputs, formula, write, false);
}

void copy_into(const Tensor& target, const Operand& source, Write write) {
  add_map(target, {source}, positional<1>([](Arg x) { return x; }), write, !source.is_number);
}

Tensor copy_as(const Tensor& source, const Layout& layout) {
  Tensor result = allocate_tensor(layout, engine_of(source));
  copy_into(result, source, Write::Fresh);
  return result;
}

Tensor reduce(const Tensor& x, const Shape& dims, Primitive fold, DType dtype) {
  const Shape memory_order = layout_of(x).memory_order();
  Shape shape = x.shape(), reduced;
  ReductionShape geometry;
  for (int dim = 0; dim < x.dim(); ++dim) {
    if (x.size(dim) == 1 || std::ranges::count(dims, dim) == 0) continue;
    reduced.push_back(dim);
    geometry.length *= std::exchange(shape[dim], 1);
  }
  if (geometry.length == 0) {
    TAPELINE_CHECK(fold == Primitive::Add, "{}: cannot reduce the empty shape {}", op_name(), to_string(x.shape()));
    return zeros(shape, dtype, x.device());
  }
  const Layout layout = Layout::dense(shape, dtype, memory_order);
  if (reduced.empty()) return copy_as(x, layout);
  Tensor result = allocate_tensor(layout, engine_of(x));
  if (result.numel() == 0) return result;

  // The other dimensions keep their order in memory, and are inner where they lie within all reduced ones.
  Shape order;
  int first_inner = 0;
  for (const int64_t dim : memory_order) {
    if (std::ranges::count(reduced, dim) > 0) {
      first_inner = order.size();
      geometry.outer *= std::exchange(geometry.inner, 1);
    } else {
      order.push_back(dim);
      geometry.inner *= shape[dim];
    }
  }
  // Many short reductions, as over the classes of each pixel, run side by side instead of one after another.
  if (geometry.length * geometry.inner < ReductionShape::kLanes) {
    geometry = {1, geometry.length, geometry.outer * geometry.inner};
    first_inner = 0;
  }
  for (const int64_t dim : reduced) order.insert(first_inner++, dim);

  Engine::Recorder recorder(engine_of(x));
  Node node{.kind = Node::Kind::Reduce,
            .label = current_label,
            .wide = is_wide(x.dtype()) || is_wide(dtype),
            .fold = fold,
            .reduction = geometry};
  node.inputs.push_back(Term::loading(recorder.read(x, layout_of(x).permuted(order))));
  node.outputs.push_back(recorder.write(result, layout.permuted(order)));
  recorder.add(std::move(node));
  return result;
}

Tensor sum_to(const Tensor& x, const Shape& shape, DType dtype) {
  if (x.shape() == shape) return x.to(dtype);
  TAPELINE_CHECK(broadcast_shapes(op_name(), shape, x.shape()) == x.shape(),
                 "{}: a gradient of shape {} does not fit an input of shape {}", op_name(), to_string(x.shape()),
                 to_string(shape));
  const int added = x.dim() - shape.size();
  Shape dims;
  for (int dim = 0; dim < x.dim(); ++dim) {
    if (dim < added || shape[dim - added] != x.size(dim)) dims.push_back(dim);
  }
  return reduce(x, dims, Primitive::Add, dtype).reshape(shape);
}

std::vector<Tensor> launch(const Op& op, const std::vector<Tensor>& inputs, const std::vector<TensorSpec>& results,
                           Attributes attributes) {
  Engine& engine = engine_of(inputs.at(0));
  Node node{.kind = Node::Kind::Kernel,
            .label = current_label,
            .op = &op,
            .attributes = std::move(attributes),
            .streams = engine.backend().streams(op)};
  if (!node.streams && !op.definition().kernels.contains(engine.device().type)) {
    fail<InputError>("the op '{}' has no kernel for the device type '{}'", op.name(), engine.device().type);
  }
  std::vector<Tensor> sources, outputs;
  for (const Tensor& input : inputs) {
    sources.push_back(node.streams ? input : input.detach().contiguous());
    node.wide = node.wide || input.dtype() == DType::Float64;
  }
  for (const TensorSpec& spec : results)
    outputs.push_back(allocate_tensor(Layout::dense(spec.shape, spec.dtype), engine));
  const auto is_empty = [](const Tensor& tensor) { return tensor.numel() == 0; };
  // The built-in kernels give sums, and a sum of nothing is zero.
  if (std::ranges::all_of(outputs, is_empty) || (node.streams && std::ranges::any_of(inputs, is_empty))) {
    for (const Tensor& output : outputs) copy_into(output, 0, Write::Fresh);
    return outputs;
  }

  Engine::Recorder recorder(engine);
  for (const Tensor& source : sources) node.inputs.push_back(Term::loading(recorder.read(source, layout_of(source))));
  for (const Tensor& output : outputs) node.outputs.push_back(recorder.write(output, layout_of(output)));
  recorder.add(std::move(node));
  return outputs;
}

}  // namespace tapeline
