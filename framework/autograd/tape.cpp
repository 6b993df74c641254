// Writing the tape, and a leaf's gradient with its loss scale.

#include <utility>

#include "framework/autograd/tape_entry.h"
#include "framework/engine/engine.h"
#include "framework/engine/op_scope.h"

namespace tapeline {
namespace {

/// Where the list has this very handle, or -1.
int place_among(const std::vector<Tensor>& list, const Tensor& tensor) {
  for (int i = 0; tensor.defined() && i < std::ssize(list); ++i) {
    if (list[i].defined() && &TensorState::of(list[i]) == &TensorState::of(tensor)) return i;
  }
  return -1;
}

}  // namespace

// A long chain is taken apart in a loop, because nested destructors would overflow the stack.
TapeEntry::~TapeEntry() {
  checkpoint = nullptr;
  while (!edges.empty()) {
    const std::shared_ptr<TapeEntry> earlier = std::move(edges.back().entry);
    edges.pop_back();
    if (earlier.use_count() != 1) continue;
    std::ranges::move(earlier->edges, std::back_inserter(edges));
    earlier->edges.clear();
  }
}

uint64_t version_of(const Tensor& tensor) {
  return tensor.defined() ? TensorState::of(tensor).storage->buffer->version : 0;
}

TapeEntry::Edge edge_to(const Tensor& input) {
  if (!input.defined() || !input.requires_grad()) return {};
  const TensorState& state = TensorState::of(input);
  return {state.origin, state.origin ? Tensor() : input, input.shape(), input.dtype(), state.result};
}

void set_origin(const Tensor& tensor, std::shared_ptr<TapeEntry> entry, int result) {
  TensorState& state = TensorState::of(tensor);
  state.requires_grad = true;
  state.origin = std::move(entry);
  state.result = result;
}

void rescale_gradient(const Tensor& leaf, const Tensor& scale) {
  TensorState& state = TensorState::of(leaf);
  const Tensor carried = std::exchange(state.grad_scale, scale);
  if (!state.grad.defined() || !carried.defined() || carried.shares_storage(scale)) return;
  const OpScope scope("accumulate_gradient");
  const auto rescaled = [](Arg gradient, Arg from, Arg to) { return gradient * (to / from); };
  const Device& device = leaf.device();
  map_into(state.grad, {state.grad, carried.to(device), scale.to(device)}, positional<3>(rescaled), Write::InPlace);
}

bool grad_enabled() { return taping; }

NoGradScope::NoGradScope() : outer_(std::exchange(taping, false)) {}

NoGradScope::~NoGradScope() { taping = outer_; }

bool needs_tape(const std::vector<Tensor>& inputs) {
  return taping &&
         std::ranges::any_of(inputs, [](const Tensor& input) { return input.defined() && input.requires_grad(); });
}

void record_gradient(const Tensor& result, const std::vector<Tensor>& inputs, const std::vector<Tensor>& saved,
                     GradientRule rule) {
  if (!needs_tape(inputs)) return;
  record_joint_gradient({result}, inputs, saved,
                        [rule = std::move(rule)](const auto& gradients, const auto& saved, const auto& needed) {
                          return rule(gradients[0], saved, needed);
                        });
}

void record_joint_gradient(const std::vector<Tensor>& results, const std::vector<Tensor>& inputs,
                           const std::vector<Tensor>& saved, JointGradientRule rule) {
  if (!needs_tape(inputs)) return;
  auto entry = std::make_shared<TapeEntry>();
  entry->label = OpScope::label();
  entry->rule = std::move(rule);
  for (const Tensor& input : inputs) entry->edges.push_back(edge_to(input));
  for (const Tensor& tensor : saved) {
    entry->saved.push_back({tensor.defined() ? tensor.detach() : tensor, version_of(tensor),
                            place_among(inputs, tensor), place_among(results, tensor)});
  }
  for (int i = 0; i < std::ssize(results); ++i) {
    if (results[i].defined() && is_floating(results[i].dtype())) set_origin(results[i], entry, i);
  }
  note_for_checkpoint(entry, inputs);
}

std::vector<Tensor> with_gradient(std::vector<Tensor> results, const std::vector<Tensor>& inputs,
                                  TensorsFunction rule) {
  const OpScope scope("with_gradient");
  std::vector<Tensor> no_gradient, wanted;
  for (Tensor& result : results) {
    result = result.detach();
    no_gradient.push_back(zeros({}, result.dtype(), result.device()).expand(result.shape()));
  }
  for (const Tensor& input : inputs) wanted.push_back(needs_tape({input}) ? input : Tensor());
  const auto whole_rule = [rule = std::move(rule), no_gradient](std::vector<Tensor> incoming, std::vector<Tensor> saved,
                                                                const auto& needed) {
    prevent_replay();
    incoming.resize(no_gradient.size());
    for (size_t i = 0; i < incoming.size(); ++i)
      saved.push_back(incoming[i] = incoming[i].defined() ? incoming[i] : no_gradient[i]);
    std::optional<NoGradScope> off_tape(std::in_place);
    std::vector<Tensor> gradients = rule(incoming);
    off_tape.reset();
    TAPELINE_CHECK(gradients.size() == needed.size(), "with_gradient: its rule gave {} gradients for {} inputs",
                   gradients.size(), needed.size());
    for (size_t i = 0; i < needed.size(); ++i) {
      if (!needed[i]) continue;
      gradients[i] = gradients[i].defined() ? gradients[i].detach() : zeros_like(saved[i]);
      record_gradient(gradients[i], saved, {}, no_gradients);
    }
    return gradients;
  };
  record_joint_gradient(results, inputs, wanted, whole_rule);
  return results;
}

Tensor taped_sum(const Tensor& x, const Shape& dims, DType dtype) {
  Tensor result = reduce(x, dims, Primitive::Add, dtype);
  if (taping) record_gradient(result, {x}, {}, spread_gradient(x.shape()));
  return result;
}

Tensor in_place_of(const Tensor& twin, const Tensor& value) {
  Tensor result = value.detach();
  record_gradient(result, {twin}, {}, pass_gradient);
  return result;
}

GradientRule spread_gradient(const Shape& shape) {
  return [shape](const Tensor& g, const auto&, const auto&) { return std::vector{g.expand(shape)}; };
}

std::vector<Tensor> pass_gradient(const Tensor& gradient, const std::vector<Tensor>& /*saved*/,
                                  const std::vector<bool>& /*needed*/) {
  return {gradient};
}

void note_loss_scale(const Tensor& scaled_loss, const Tensor& scale) {
  if (const auto& entry = TensorState::of(scaled_loss).origin) entry->loss_scale = scale;
}

Tensor loss_scale_of(const std::vector<Tensor>& leaves, const Tensor& otherwise) {
  Tensor common;
  for (const Tensor& leaf : leaves) {
    const Tensor& carried = TensorState::of(leaf).grad_scale;
    if (!common.defined()) common = carried;
    if (carried.defined()) rescale_gradient(leaf, common);
  }
  return common.defined() ? common : otherwise;
}

bool Tensor::requires_grad() const { return TensorState::of(*this).requires_grad; }

bool Tensor::is_leaf() const { return !TensorState::of(*this).origin; }

const Tensor& Tensor::set_requires_grad(bool required) const {
  TensorState& state = TensorState::of(*this);
  TAPELINE_CHECK(!state.origin, "set_requires_grad: this tensor is the result of an op; detach it first");
  TAPELINE_CHECK(!required || is_floating(dtype()), "set_requires_grad: {} has no gradient", to_string(dtype()));
  state.requires_grad = required;
  return *this;
}

Tensor Tensor::grad() const { return TensorState::of(*this).grad; }

void Tensor::set_grad(const Tensor& gradient) const {
  TAPELINE_CHECK(!gradient.defined() || (gradient.shape() == shape() && gradient.dtype() == dtype()),
                 "set_grad: {} {} is not the tensor's {} {}", to_string(gradient.dtype()), to_string(gradient.shape()),
                 to_string(dtype()), to_string(shape()));
  TensorState::of(*this).grad = gradient.defined() ? gradient.detach() : gradient;
  if (!gradient.defined()) TensorState::of(*this).grad_scale = {};
}

}  // namespace tapeline
