#include "framework/fusion/program_builder.h"

namespace tapeline {

View flattened(const View& view, const Shape& order) { return {view.buffer, view.layout.permuted(order).collapsed()}; }

ProgramBuilder::ProgramBuilder(int64_t count, bool wide) : program_{.count = count, .wide = wide} {}

void ProgramBuilder::add(const Node& node, const Shape& order) {
  const int value = add_term(node.inputs[0], order);
  const View& output = node.outputs[0];
  if (node.kind == Node::Kind::Map) {
    store(value, flattened(output, order));
  } else {
    program_.reduction_shape = node.reduction;
    program_.reductions.push_back({value, node.fold, {output.buffer, output.layout.collapsed()}});
  }
}

void ProgramBuilder::set_result(const Term& term) {
  program_.result = add_term(term, natural_order(term.shape.size()));
}

void ProgramBuilder::store_incoming(const View& target, bool is_streamed) {
  const int value = program_.formula.add(Instruction{Primitive::Incoming});
  const View flat{target.buffer, target.layout.collapsed()};
  // An opaque kernel writes its own dtype, so there is nothing to bring into range.
  is_streamed ? store(value, flat) : program_.stores.push_back({value, flat});
}

int ProgramBuilder::add_term(const Term& term, const Shape& order) {
  return program_.formula.splice(term.formula, term.result,
                                 [&](int index) { return load(flattened(term.loads[index], order)); });
}

int ProgramBuilder::load(const View& view) {
  const auto stored = std::ranges::find(program_.stores, view, &Program::Store::target);
  if (stored != program_.stores.end()) {
    const DType dtype = view.layout.dtype;
    return is_floating(dtype) ? program_.formula.add_rounding(stored->value, dtype, program_.wide) : stored->value;
  }
  const int index = static_cast<int>(std::ranges::find(program_.loads, view) - program_.loads.begin());
  if (index == program_.loads.size()) program_.loads.push_back(view);
  return program_.formula.add({Primitive::Load, {index}});
}

void ProgramBuilder::store(int value, const View& target) {
  const DType dtype = target.layout.dtype;
  if (!is_floating(dtype)) value = program_.formula.add_rounding(value, dtype, program_.wide);
  std::erase_if(program_.stores, [&](const Program::Store& earlier) { return earlier.target == target; });
  program_.stores.push_back({value, target});
}

bool ProgramBuilder::accepts(const Node& node, const Shape& order) const {
  const Term& term = node.inputs[0];
  const bool reduces = node.kind == Node::Kind::Reduce;
  const size_t views = program_.loads.size() + program_.stores.size() + program_.reductions.size();
  if (term.shape.product() != program_.count || node.wide != program_.wide ||
      (reduces && !program_.reductions.empty() && node.reduction != program_.reduction_shape) ||
      views + term.loads.size() >= kMaxFusedViews ||
      program_.formula.code().size() + term.formula.code().size() > kMaxFusedInstructions) {
    return false;
  }
  // Positions run in any order, so two uses of a written buffer have to meet in the same element.
  const auto clash = [](const View& a, const View& b) { return a.buffer == b.buffer && a != b; };
  const auto clashes_with_writes = [&](const View& view) {
    return std::ranges::any_of(program_.stores, [&](const auto& store) { return clash(store.target, view); }) ||
           std::ranges::any_of(program_.reductions, [&](const auto& sum) { return sum.target.buffer == view.buffer; });
  };
  for (const View& view : term.loads) {
    if (clashes_with_writes(flattened(view, order))) return false;
  }
  if (node.fresh) return true;
  const View target = flattened(node.outputs[0], order);
  return !clashes_with_writes(target) &&
         std::ranges::none_of(program_.loads, [&](const View& view) { return clash(view, target); });
}

bool ProgramBuilder::shares_memory_with(const Node& node, const Shape& order) const {
  return std::ranges::any_of(node.inputs[0].loads, [&](const View& load) {
    const View view = flattened(load, order);
    return !view.layout.is_broadcast() && (std::ranges::count(program_.loads, view) > 0 ||
                                           std::ranges::count(program_.stores, view, &Program::Store::target) > 0);
  });
}

Program ProgramBuilder::finish(const std::vector<bool>& needed) && {
  std::erase_if(program_.stores, [&](const Program::Store& store) { return !needed[store.target.buffer]; });
  std::vector<int*> roots;
  for (Program::Store& store : program_.stores) {
    // The store rounds anyway.
    const Instruction& last = program_.formula.code()[store.value];
    const DType dtype = store.target.layout.dtype;
    if ((last.primitive == Primitive::RoundFloat16 && dtype == DType::Float16) ||
        (last.primitive == Primitive::RoundBFloat16 && dtype == DType::BFloat16)) {
      store.value = last.arguments[0];
    }
    roots.push_back(&store.value);
  }
  for (Program::Reduction& reduction : program_.reductions) roots.push_back(&reduction.value);
  if (program_.result >= 0) roots.push_back(&program_.result);
  std::vector<View> loads;
  for (const int index : program_.formula.prune(roots)) loads.push_back(program_.loads[index]);
  program_.loads = std::move(loads);
  return std::move(program_);
}

const View* KernelOperand::plain() const {
  if (program.formula.code().size() != 1 || program.loads.size() + program.stores.size() != 1) return nullptr;
  const View& view = program.loads.empty() ? program.stores[0].target : program.loads[0];
  return view.layout.dtype == dtype && view.layout.is_contiguous() ? &view : nullptr;
}

}  // namespace tapeline
