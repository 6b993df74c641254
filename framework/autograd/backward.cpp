// The walk back along the tape, for `backward` and `grad`, and the hooks that it calls.

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "framework/autograd/tape_entry.h"
#include "framework/engine/engine.h"
#include "framework/engine/op_scope.h"

namespace tapeline {
namespace {

using Edge = TapeEntry::Edge;

Expr sum_of_two(Arg a, Arg b) { return a + b; }

/// The entries behind the roots, each after those of its inputs. This order decides how gradients add up, so it follows
/// from the edges alone, and not from the order of the calls, which C++ leaves open within an expression.
std::vector<TapeEntry*> entries_behind(const std::vector<Edge>& roots) {
  std::vector<TapeEntry*> order;
  std::unordered_set<const TapeEntry*> seen;
  std::vector<std::pair<TapeEntry*, size_t>> path;
  const auto enter = [&](const Edge& edge) {
    if (edge.entry && seen.insert(edge.entry.get()).second) path.emplace_back(edge.entry.get(), 0);
  };
  for (const Edge& root : roots) {
    for (enter(root); !path.empty();) {
      TapeEntry* entry = path.back().first;
      if (const size_t edge = path.back().second++; edge < entry->edges.size()) {
        enter(entry->edges[edge]);
      } else {
        order.push_back(entry);
        path.pop_back();
      }
    }
  }
  return order;
}

/// A saved tensor in its place on the tape. The tape cannot tell how one that is neither an input nor a result came
/// from the inputs, so a gradient that reaches it is an error.
Tensor back_on_tape(TapeEntry& entry, const TapeEntry::Saved& saved) {
  if (!saved.tensor.defined() || !is_floating(saved.tensor.dtype())) return saved.tensor;
  Tensor tensor = saved.tensor.detach();
  if (saved.input >= 0) {
    const Edge& edge = entry.edges[saved.input];
    if (edge.leaf.defined()) return edge.leaf;
    if (edge.entry) set_origin(tensor, edge.entry, edge.result);
  } else if (saved.result >= 0) {
    set_origin(tensor, entry.shared_from_this(), saved.result);
  } else {
    const auto unknown = std::make_shared<TapeEntry>();
    unknown->label = {entry.label.name, true};
    unknown->edges = entry.edges;
    unknown->rule = no_gradients;
    set_origin(tensor, unknown, 0);
  }
  return tensor;
}

/// The list is a copy, since a hook may register or remove hooks.
Tensor after_hooks(GradientHooks hooks, Tensor gradient) {  // NOLINT(performance-unnecessary-value-param)
  for (const auto& registered : hooks) {
    const GradientHook hook = *registered;
    if (!hook) continue;
    prevent_replay();
    const uint64_t version = version_of(gradient);
    const Tensor other = hook(gradient);
    TAPELINE_CHECK(version_of(gradient) == version,
                   "a hook overwrote its gradient, which other tensors may share; return a new tensor instead");
    if (!other.defined()) continue;
    TAPELINE_CHECK(other.shape() == gradient.shape(), "a hook turned a gradient of shape {} into one of shape {}",
                   to_string(gradient.shape()), to_string(other.shape()));
    gradient = other.to(gradient.dtype());
  }
  return gradient;
}

void add_to_grad(TensorState& owner, const Tensor& gradient) {
  const OpScope scope("accumulate_gradient");
  Tensor& total = owner.grad;
  if (!total.defined()) {
    total = copy_as(gradient, Layout::dense(owner.layout.shape, owner.layout.dtype, owner.layout.memory_order()));
    record_gradient(total, {gradient}, {}, pass_gradient);
  } else if (taping || total.requires_grad()) {
    total = taped_map({total, gradient}, total.dtype(), sum_of_two);
  } else {
    map_into(total, {total, gradient}, positional<2>(sum_of_two), Write::InPlace);
  }
}

/// One walk. It is on the tape itself if it is to create a graph.
class Walk {
 public:
  Walk(const char* name, const std::vector<Tensor>& outputs, const GradOptions& options)
      : on_tape_(taping, options.create_graph), retains_(options.retain_graph.value_or(options.create_graph)) {
    const std::vector<Tensor>& given = options.grad_outputs;
    TAPELINE_CHECK(given.empty() || given.size() == outputs.size(), "{}: {} outputs have {} upstream gradients", name,
                   outputs.size(), given.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Tensor &output = outputs[i], upstream = given.empty() ? Tensor() : given[i];
      TAPELINE_CHECK(output.requires_grad(), "{}: this tensor depends on nothing that requires a gradient", name);
      TAPELINE_CHECK(upstream.defined() ? upstream.shape() == output.shape() : output.numel() == 1,
                     "{}: a tensor of shape {} needs an upstream gradient of that shape", name,
                     to_string(output.shape()));
      const Tensor gradient = upstream.defined() ? upstream.to(output.dtype()) : ones_like(output);
      send(roots_.emplace_back(edge_to(output)), taping ? gradient : gradient.detach());
    }
    order_ = entries_behind(roots_);
  }

  void add_to_leaves() && {
    Tensor loss_scale;
    for (; !order_.empty(); order_.pop_back()) {
      if (order_.back()->loss_scale.defined()) loss_scale = order_.back()->loss_scale;
      pass(*order_.back(), take_gradients(*order_.back()));
    }
    // Leaves come last, so that an error on the way leaves their gradients as they were.
    for (auto& [leaf, gradient] : leaves_) gradient = after_hooks(TensorState::of(leaf).hooks, gradient);
    for (const auto& [leaf, gradient] : leaves_) {
      if (loss_scale.defined()) rescale_gradient(leaf, loss_scale);
      add_to_grad(TensorState::of(leaf), gradient);
    }
  }

  /// Passes only the entries that lie between the outputs and these inputs.
  std::vector<Tensor> gradients_of(const std::vector<Tensor>& inputs) && {
    std::map<Place, Tensor> found;
    for (const Tensor& input : inputs) found[place_of(edge_to(input))];
    std::unordered_set<const TapeEntry*> passed;
    is_wanted_ = [&](const Edge& edge) { return passed.contains(edge.entry.get()) || found.contains(place_of(edge)); };
    for (const TapeEntry* entry : order_) {
      if (std::ranges::any_of(entry->edges, is_wanted_)) passed.insert(entry);
    }
    for (; !order_.empty(); order_.pop_back()) {
      TapeEntry* entry = order_.back();
      if (!waiting_.contains(entry)) continue;
      std::vector<Tensor> gradients = take_gradients(*entry);
      for (int i = 0; i < std::ssize(gradients); ++i) {
        if (found.contains({entry, i})) found[{entry, i}] = gradients[i];
      }
      if (passed.contains(entry)) pass(*entry, std::move(gradients));
    }
    for (const auto& [leaf, gradient] : leaves_) {
      const TensorState& state = TensorState::of(leaf);
      if (found.contains({&state, 0})) found[{&state, 0}] = after_hooks(state.hooks, gradient);
    }
    std::vector<Tensor> gradients;
    for (const Tensor& input : inputs) gradients.push_back(found[place_of(edge_to(input))]);
    return gradients;
  }

 private:
  /// An entry or a leaf's state, with the number of a result.
  using Place = std::pair<const void*, int>;

  static Place place_of(const Edge& edge) {
    return edge.leaf.defined() ? Place{&TensorState::of(edge.leaf), 0} : Place{edge.entry.get(), edge.result};
  }

  void send(const Edge& edge, const Tensor& gradient) {
    const OpScope scope("accumulate_gradient");
    Tensor& total = edge.entry ? result_total(edge) : leaf_total(edge.leaf);
    total = total.defined() ? taped_map({total, gradient}, edge.dtype, sum_of_two) : gradient;
  }

  Tensor& result_total(const Edge& edge) {
    std::vector<Tensor>& totals = waiting_[edge.entry.get()];
    if (totals.size() <= edge.result) totals.resize(edge.result + 1);
    return totals[edge.result];
  }

  Tensor& leaf_total(const Tensor& leaf) {
    const auto [found, is_new] = leaf_index_.try_emplace(&TensorState::of(leaf), leaves_.size());
    if (is_new) leaves_.emplace_back(leaf, Tensor());
    return leaves_[found->second].second;
  }

  /// Those of the entry's results, which are now complete.
  std::vector<Tensor> take_gradients(const TapeEntry& entry) {
    std::vector<Tensor> gradients = std::move(waiting_.extract(&entry).mapped());
    for (const auto& [result, watchers] : entry.watchers) {
      if (result >= gradients.size() || !gradients[result].defined()) continue;
      gradients[result] = after_hooks(watchers.hooks, gradients[result]);
      if (const auto keeper = watchers.keeper.lock()) add_to_grad(*keeper, gradients[result]);
    }
    return gradients;
  }

  std::vector<Tensor> take_saved(TapeEntry& entry) const {
    if (entry.checkpoint && !entry.is_recomputed) recompute(*entry.checkpoint);
    std::vector<Tensor> tensors;
    tensors.reserve(entry.saved.size());
    for (const TapeEntry::Saved& saved : entry.saved) {
      TAPELINE_CHECK(version_of(saved.tensor) == saved.version,
                     "backward: a tensor of shape {} that '{}' saved was overwritten since",
                     to_string(saved.tensor.shape()), entry.label.name);
      tensors.push_back(taping ? back_on_tape(entry, saved) : saved.tensor);
    }
    if (!retains_ || entry.checkpoint) {
      for (TapeEntry::Saved& saved : entry.saved) saved.tensor = {};
    }
    entry.is_recomputed = false;
    if (!retains_) {
      entry.checkpoint = nullptr;
      entry.watchers.clear();  // A hook may hold its own tensor.
    }
    return tensors;
  }

  void pass(TapeEntry& entry, std::vector<Tensor> incoming) {
    const std::string_view name = entry.label.name;
    TAPELINE_CHECK(entry.rule,
                   "backward: the tape through '{}' was freed by an earlier backward; retain_graph keeps it", name);
    std::vector<bool> needed;
    for (const Edge& edge : entry.edges) needed.push_back(is_wanted_(edge));
    std::vector<Tensor> saved = take_saved(entry);

    std::optional<OpScope> scope(std::in_place, name, true);
    std::vector<Tensor> gradients =
        (retains_ ? entry.rule : std::exchange(entry.rule, {}))(std::move(incoming), std::exchange(saved, {}), needed);
    for (size_t i = 0; i < needed.size(); ++i) {
      if (!needed[i]) continue;
      if (i >= gradients.size() || !gradients[i].defined()) {
        if (entry.label.is_gradient) fail<InputError>("the op '{}' has no second derivative", name);
        fail<InputError>("the op '{}' has no gradient for its input {}", name, i);
      }
      gradients[i] = fitted(gradients[i], entry.edges[i]);
    }
    scope.reset();
    for (size_t i = 0; i < needed.size(); ++i) {
      if (needed[i]) send(entry.edges[i], gradients[i]);
    }
  }

  static Tensor fitted(const Tensor& gradient, const Edge& edge) {
    Tensor result = sum_to(gradient.detach(), edge.shape, edge.dtype);
    if (taping) record_gradient(result, {gradient}, {}, spread_gradient(gradient.shape()));
    return result;
  }

  ScopedValue<bool> on_tape_;
  bool retains_;
  std::vector<Edge> roots_;
  std::vector<TapeEntry*> order_;
  std::function<bool(const Edge&)> is_wanted_ = [](const Edge& edge) { return edge.entry || edge.leaf.defined(); };
  std::unordered_map<const TapeEntry*, std::vector<Tensor>> waiting_;
  std::vector<std::pair<Tensor, Tensor>> leaves_;
  std::unordered_map<const TensorState*, size_t> leaf_index_;
};

}  // namespace

void Tensor::backward(const Tensor& gradient) const { tapeline::backward({*this}, {.grad_outputs = {gradient}}); }

void backward(const std::vector<Tensor>& outputs, const GradOptions& options) {
  Walk("backward", outputs, options).add_to_leaves();
}

std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const GradOptions& options) {
  for (size_t i = 0; i < inputs.size(); ++i)
    TAPELINE_CHECK(inputs[i].requires_grad(), "grad: the input {} does not require a gradient", i);
  std::vector<Tensor> gradients = Walk("grad", outputs, options).gradients_of(inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    TAPELINE_CHECK(gradients[i].defined() || options.allow_unused,
                   "grad: no output depends on the input {}; allow_unused accepts that", i);
  }
  return gradients;
}

HookHandle register_hook(const Tensor& tensor, GradientHook hook) {
  TAPELINE_CHECK(tensor.requires_grad(), "register_hook: this tensor does not require a gradient");
  if (is_recomputing()) return {};  // The first call has registered it.
  TensorState& state = TensorState::of(tensor);
  GradientHooks& hooks = state.origin ? state.origin->watchers[state.result].hooks : state.hooks;
  std::erase_if(hooks, [](const auto& each) { return !*each; });
  return {hooks.emplace_back(std::make_shared<GradientHook>(std::move(hook)))};
}

void HookHandle::remove() const {
  if (const auto registered = hook.lock()) *registered = nullptr;
}

void retain_grad(const Tensor& tensor) {
  TAPELINE_CHECK(tensor.requires_grad(), "retain_grad: this tensor does not require a gradient");
  const TensorState& state = TensorState::of(tensor);
  if (state.origin) state.origin->watchers[state.result].keeper = TensorState::watch(tensor);
}

}  // namespace tapeline
