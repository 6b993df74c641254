#include "framework/autograd/tape.h"

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "framework/autocast/op_scope.h"
#include "framework/engine/engine.h"
#include "framework/engine/record.h"

namespace tapeline {

struct TapeEntry {
  /// Where one input's gradient goes: to an earlier entry, to a leaf, or nowhere.
  struct Edge {
    std::shared_ptr<TapeEntry> entry;
    Tensor leaf;
    Shape shape;
    DType dtype = DType::Float32;
    /// Which of the entry's results the input is.
    int result = 0;
  };

  TapeEntry() = default;
  TapeEntry(const TapeEntry&) = delete;
  TapeEntry& operator=(const TapeEntry&) = delete;

  // A long chain is taken apart in a loop, because nested destructors would overflow the stack.
  ~TapeEntry() {
    while (!edges.empty()) {
      const std::shared_ptr<TapeEntry> earlier = std::move(edges.back().entry);
      edges.pop_back();
      if (earlier.use_count() != 1) continue;
      std::ranges::move(earlier->edges, std::back_inserter(edges));
      earlier->edges.clear();
    }
  }

  std::string_view name;
  std::vector<Edge> edges;
  std::vector<Tensor> saved;
  std::vector<uint64_t> saved_versions;
  /// Empty once backward has passed.
  JointGradientRule rule;
  Tensor loss_scale;
};

namespace {

thread_local bool taping = true;

uint64_t version_of(const Tensor& tensor) {
  return tensor.defined() ? TensorState::of(tensor).storage->buffer->version : 0;
}

TapeEntry::Edge edge_to(const Tensor& input) {
  if (!input.defined() || !input.requires_grad()) return {};
  const TensorState& state = TensorState::of(input);
  return {state.origin, state.origin ? Tensor() : input, input.shape(), input.dtype(), state.result};
}

Expr sum_of_two(Arg a, Arg b) { return a + b; }

void rescale_gradient(const Tensor& leaf, const Tensor& scale) {
  TensorState& state = TensorState::of(leaf);
  const Tensor carried = std::exchange(state.grad_scale, scale);
  if (!state.grad.defined() || !carried.defined() || carried.shares_storage(scale)) return;
  const auto rescaled = [](Arg gradient, Arg from, Arg to) { return gradient * (to / from); };
  const Device& device = leaf.device();
  map_into(state.grad, {state.grad, carried.to(device), scale.to(device)}, positional<3>(rescaled), Write::InPlace);
}

/// The entries behind `root`, each after those of its inputs. This order decides how gradients add up, so it follows
/// from the edges alone, and not from the order of the calls, which C++ leaves open within an expression.
std::vector<TapeEntry*> entries_behind(TapeEntry* root) {
  std::vector<TapeEntry*> order;
  std::unordered_set<const TapeEntry*> seen;
  std::vector<std::pair<TapeEntry*, size_t>> path;
  if (root != nullptr) path.emplace_back(root, 0);
  while (!path.empty()) {
    TapeEntry* entry = path.back().first;
    if (const size_t edge = path.back().second++; edge == entry->edges.size()) {
      order.push_back(entry);
      path.pop_back();
    } else if (TapeEntry* next = entry->edges[edge].entry.get(); next != nullptr && seen.insert(next).second) {
      path.emplace_back(next, 0);
    }
  }
  return order;
}

/// One walk back along the tape.
class Backward {
 public:
  void run(const TapeEntry::Edge& root, const Tensor& upstream) {
    send(root, upstream);
    Tensor loss_scale;
    for (std::vector<TapeEntry*> order = entries_behind(root.entry.get()); !order.empty(); order.pop_back()) {
      if (order.back()->loss_scale.defined()) loss_scale = order.back()->loss_scale;
      pass(*order.back(), std::move(waiting_.extract(order.back()).mapped()));
    }
    // Leaves come last, so that an error on the way leaves their gradients as they were.
    for (const auto& [leaf, gradient] : leaves_) {
      const OpScope scope("accumulate_gradient");
      if (loss_scale.defined()) rescale_gradient(leaf, loss_scale);
      Tensor& total = TensorState::of(leaf).grad;
      if (total.defined()) {
        map_into(total, {total, gradient}, positional<2>(sum_of_two), Write::InPlace);
      } else {
        total = copy_as(gradient, Layout::dense(leaf.shape(), leaf.dtype(), layout_of(leaf).memory_order()));
      }
    }
  }

 private:
  void send(const TapeEntry::Edge& edge, const Tensor& gradient) {
    const OpScope scope("accumulate_gradient");
    Tensor& total = edge.entry ? result_total(edge) : leaf_total(edge.leaf);
    total = total.defined() ? map({total, gradient}, edge.dtype, sum_of_two) : gradient;
  }

  Tensor& result_total(const TapeEntry::Edge& edge) {
    std::vector<Tensor>& totals = waiting_[edge.entry.get()];
    if (totals.size() <= edge.result) totals.resize(edge.result + 1);
    return totals[edge.result];
  }

  Tensor& leaf_total(const Tensor& leaf) {
    const auto [found, is_new] = leaf_index_.try_emplace(&TensorState::of(leaf), leaves_.size());
    if (is_new) leaves_.emplace_back(leaf, Tensor());
    return leaves_[found->second].second;
  }

  void pass(TapeEntry& entry, std::vector<Tensor> incoming) {
    TAPELINE_CHECK(entry.rule, "backward: the tape through '{}' was freed by an earlier backward", entry.name);
    for (size_t i = 0; i < entry.saved.size(); ++i) {
      TAPELINE_CHECK(version_of(entry.saved[i]) == entry.saved_versions[i],
                     "backward: a tensor of shape {} that '{}' saved was overwritten since",
                     to_string(entry.saved[i].shape()), entry.name);
    }
    std::vector<bool> needed;
    for (const TapeEntry::Edge& edge : entry.edges) needed.push_back(edge.entry || edge.leaf.defined());

    std::optional<OpScope> scope(std::in_place, entry.name, true);
    std::vector<Tensor> gradients =
        std::exchange(entry.rule, {})(std::move(incoming), std::exchange(entry.saved, {}), needed);
    for (size_t i = 0; i < needed.size(); ++i) {
      if (!needed[i]) continue;
      if (i >= gradients.size() || !gradients[i].defined()) {
        fail<InputError>("the op '{}' has no gradient for its input {}", entry.name, i);
      }
      gradients[i] = sum_to(gradients[i].detach(), entry.edges[i].shape, entry.edges[i].dtype);
    }
    scope.reset();
    for (size_t i = 0; i < needed.size(); ++i) {
      if (needed[i]) send(entry.edges[i], gradients[i]);
    }
  }

  std::unordered_map<const TapeEntry*, std::vector<Tensor>> waiting_;
  std::vector<std::pair<Tensor, Tensor>> leaves_;
  std::unordered_map<const TensorState*, size_t> leaf_index_;
};

}  // namespace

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
  entry->name = OpScope::label().name;
  entry->rule = std::move(rule);
  for (const Tensor& input : inputs) entry->edges.push_back(edge_to(input));
  for (const Tensor& tensor : saved) {
    entry->saved.push_back(tensor.defined() ? tensor.detach() : tensor);
    entry->saved_versions.push_back(version_of(tensor));
  }
  for (int i = 0; i < std::ssize(results); ++i) {
    if (!results[i].defined() || !is_floating(results[i].dtype())) continue;
    TensorState& state = TensorState::of(results[i]);
    state.requires_grad = true;
    state.origin = entry;
    state.result = i;
  }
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

void Tensor::backward(const Tensor& gradient) const {
  TAPELINE_CHECK(requires_grad(), "backward: this tensor depends on nothing that requires a gradient");
  TAPELINE_CHECK(gradient.defined() ? gradient.shape() == shape() : numel() == 1,
                 "backward: a tensor of shape {} needs an upstream gradient of that shape", to_string(shape()));
  const NoGradScope no_grad;
  Backward().run(edge_to(*this), gradient.defined() ? gradient.detach().to(dtype()) : ones_like(*this));
}

}  // namespace tapeline
