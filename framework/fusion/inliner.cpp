// Decides which pointwise results are never stored, and copies their formulas into their readers.

#include <cstdlib>

#include "framework/fusion/passes.h"

namespace tapeline {
namespace {

/// Beyond these, a value with several readers is stored instead of computed by each.
constexpr int kMaxRecomputedCost = 48;
constexpr int kMaxRecomputedLoads = 2;

struct Use {
  int node;
  Layout layout;
};

struct BufferUses {
  std::vector<int> writers;
  std::vector<Use> readers;
};

std::vector<BufferUses> find_uses(const Graph& graph) {
  std::vector<BufferUses> uses(graph.buffers.size());
  for (int index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    if (node.removed) continue;
    for (const Term& term : node.inputs) {
      for (const View& load : term.loads) uses[load.buffer].readers.push_back({index, load.layout});
    }
    for (const View& output : node.outputs) uses[output.buffer].writers.push_back(index);
  }
  return uses;
}

bool covers_buffer(const Graph& graph, const View& view) {
  return view.layout.covers(graph.buffers[view.buffer].bytes);
}

/// Turns the indices of a view into those of the dense tensor that it looks at.
class Reindexing {
 public:
  /// None where one dimension of the view runs across several of the tensor.
  static std::optional<Reindexing> between(const Layout& dense, const Layout& view) {
    Reindexing result;
    result.shape_ = view.shape;
    result.source_ = result.step_ = Shape::filled(view.rank(), 0);
    for (int dim = 0; dim < dense.rank(); ++dim) {
      result.start_.push_back(view.offset / dense.strides[dim] % dense.shape[dim]);
    }
    Shape lowest = result.start_;
    Shape highest = result.start_;
    for (int dim = 0; dim < view.rank(); ++dim) {
      const int64_t stride = std::abs(view.strides[dim]);
      if (view.shape[dim] == 1 || stride == 0) continue;
      int source = 0;
      while (source < dense.rank() &&
             (stride % dense.strides[source] != 0 || stride / dense.strides[source] >= dense.shape[source])) {
        ++source;
      }
      if (source == dense.rank()) return std::nullopt;
      result.source_[dim] = source;
      result.step_[dim] = view.strides[dim] / dense.strides[source];
      (result.step_[dim] < 0 ? lowest : highest)[source] += (view.shape[dim] - 1) * result.step_[dim];
      if (lowest[source] < 0 || highest[source] >= dense.shape[source]) return std::nullopt;
    }
    return result;
  }

  /// A view that was indexed like the dense tensor, indexed like the view.
  View operator()(const View& load) const {
    Layout layout{shape_, shape_, load.layout.offset, load.layout.dtype};
    for (int dim = 0; dim < start_.size(); ++dim) layout.offset += start_[dim] * load.layout.strides[dim];
    for (int dim = 0; dim < shape_.size(); ++dim) layout.strides[dim] = step_[dim] * load.layout.strides[source_[dim]];
    return {load.buffer, layout};
  }

 private:
  Shape shape_, start_, source_, step_;
};

class Inliner {
 public:
  Inliner(Graph& graph, bool emulate, bool stages)
      : graph_(graph),
        emulate_(emulate),
        stages_(stages),
        uses_(find_uses(graph)),
        inlined_from_(graph.buffers.size(), -1) {
    for (const Node& node : graph.nodes) {
      size_t instructions = 0;
      size_t loads = 0;
      for (const Term& term : node.inputs) {
        instructions += term.formula.code().size();
        loads += term.loads.size();
      }
      sizes_.push_back({instructions, loads});
    }
  }

  void run() {
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      Node& node = graph_.nodes[index];
      if (node.removed) continue;
      for (Term& term : node.inputs) substitute(term);
      if (node.kind != Node::Kind::Map || !can_inline(index) || !should_inline(index)) continue;
      node.removed = !would_be_staged_again(node);
      if (node.removed) inlined_from_[node.outputs[0].buffer] = index;
      for (const Use& use : readers(node)) {
        sizes_[use.node].instructions += node.inputs[0].formula.code().size();
        sizes_[use.node].loads += node.inputs[0].loads.size();
      }
    }
  }

 private:
  struct Size {
    size_t instructions;
    size_t loads;
  };

  const std::vector<Use>& readers(const Node& node) const { return uses_[node.outputs[0].buffer].readers; }

  bool drops_rounding(const Node& node) const {
    return !emulate_ && !node.is_copy && is_low_precision(node.inputs[0].dtype);
  }

  /// Whether each of several kernels would copy the value to memory for itself. Storing it must change no bit, so that
  /// devices agree: it keeps its rounding anyway, no map reads it, and it still counts towards its readers' sizes.
  bool would_be_staged_again(const Node& node) const {
    const auto is_kernel = [&](const Use& use) { return graph_.nodes[use.node].kind == Node::Kind::Kernel; };
    return stages_ && !drops_rounding(node) && readers(node).size() > 1 &&
           std::ranges::all_of(readers(node), is_kernel);
  }

  void substitute(Term& term) {
    Term result{term.shape, term.dtype};
    const auto load = [&](const View& view) {
      const int index = static_cast<int>(std::ranges::find(result.loads, view) - result.loads.begin());
      if (index == result.loads.size()) result.loads.push_back(view);
      return result.formula.add({Primitive::Load, {index}});
    };
    result.result = result.formula.splice(term.formula, term.result, [&](int index) {
      const View& view = term.loads[index];
      const int source = inlined_from_[view.buffer];
      if (source < 0) return load(view);
      const Node& producer = graph_.nodes[source];
      const Term& inner = producer.inputs[0];
      const Reindexing reindex = *Reindexing::between(producer.outputs[0].layout, view.layout);
      const int value =
          result.formula.splice(inner.formula, inner.result, [&](int i) { return load(reindex(inner.loads[i])); });
      result.inlined.push_back(source);
      const Instruction& last = result.formula.code()[value];
      const bool exact =
          last.primitive == Primitive::Load && result.loads[last.arguments[0]].layout.dtype == inner.dtype;
      return drops_rounding(producer) || exact ? value : result.formula.add_rounding(value, inner.dtype, producer.wide);
    });
    term = std::move(result);
  }

  bool can_inline(int index) const {
    const Node& node = graph_.nodes[index];
    const View& output = node.outputs[0];
    const Term& term = node.inputs[0];
    if (!graph_.buffers[output.buffer].temporary || uses_[output.buffer].writers.size() != 1 ||
        !covers_buffer(graph_, output)) {
      return false;
    }
    return std::ranges::all_of(readers(node), [&](const Use& use) {
      const Node& reader = graph_.nodes[use.node];
      if (reader.wide != node.wide || (reader.kind == Node::Kind::Kernel && !reader.streams)) return false;
      if (sizes_[use.node].instructions + term.formula.code().size() > kMaxFusedInstructions ||
          sizes_[use.node].loads + term.loads.size() > kMaxFusedViews) {
        return false;
      }
      const auto reindex = Reindexing::between(output.layout, use.layout);
      return reindex && std::ranges::all_of(term.loads, [&](const View& load) {
               return is_unchanged((*reindex)(load), index, use.node);
             });
    });
  }

  /// Whether node `later` would find in `load` what node `now` does. It may itself overwrite just those elements.
  bool is_unchanged(const View& load, int now, int later) const {
    return std::ranges::none_of(uses_[load.buffer].writers, [&](int writer) {
      if (writer != later) return writer > now && writer < later;
      const Node& node = graph_.nodes[later];
      return node.kind != Node::Kind::Map || node.outputs[0].layout.collapsed() != load.layout.collapsed();
    });
  }

  bool should_inline(int index) const {
    const Node& node = graph_.nodes[index];
    const Term& term = node.inputs[0];
    const Layout& output = node.outputs[0].layout;
    const int cost = term.formula.cost();
    int full_loads = 0;
    bool transposes = false;
    for (const View& load : term.loads) {
      if (load.layout.is_broadcast()) continue;
      ++full_loads;
      transposes = transposes || load.layout.memory_order() != output.memory_order();
    }
    // A reader that repeats the elements would repeat the work too.
    const auto repeats = [](const Use& use) { return use.layout.is_broadcast(); };
    if ((cost > 0 || full_loads < term.loads.size()) && std::ranges::any_of(readers(node), repeats)) return false;

    // In another order, each load would be a slow gather.
    const auto reorders = [&](const Use& use) {
      const Node& reader = graph_.nodes[use.node];
      return use.layout.memory_order() != (reader.kind == Node::Kind::Map ? reader.outputs[0].layout.memory_order()
                                                                          : natural_order(use.layout.rank()));
    };
    if (term.loads.size() > 1 && std::ranges::any_of(readers(node), reorders)) return false;

    const Use& first = readers(node).front();
    const bool one_reader = readers(node).size() == 1;
    const bool continues = one_reader && graph_.nodes[first.node].kind == Node::Kind::Map &&
                           covers_buffer(graph_, {node.outputs[0].buffer, first.layout});
    if (!continues && suits_epilogue(node)) return false;
    return one_reader || (full_loads <= kMaxRecomputedLoads && cost <= kMaxRecomputedCost && !transposes);
  }

  /// Whether a kernel can compute the node as it stores, and then needs no more memory than for its own result.
  bool suits_epilogue(const Node& node) const {
    const Term& term = node.inputs[0];
    return std::ranges::any_of(term.loads, [&](const View& load) {
      const BufferUses& uses = uses_[load.buffer];
      if (!graph_.buffers[load.buffer].temporary || uses.writers.size() != 1 || !is_only_read_by(node, load.buffer)) {
        return false;
      }
      const int kernel = uses.writers[0];
      const auto is_ready = [&](const View& other) {
        return std::ranges::none_of(uses_[other.buffer].writers,
                                    [&](int writer) { return writer > kernel && &graph_.nodes[writer] < &node; });
      };
      return graph_.nodes[kernel].streams && covers_buffer(graph_, load) &&
             size_of(term.dtype) <= size_of(load.layout.dtype) && std::ranges::all_of(term.loads, is_ready);
    });
  }

  bool is_only_read_by(const Node& node, int buffer) const {
    return std::ranges::all_of(uses_[buffer].readers, [&](const Use& use) {
      const Node& reader = graph_.nodes[use.node];
      return &reader == &node || (reader.removed && is_only_read_by(node, reader.outputs[0].buffer));
    });
  }

  Graph& graph_;
  bool emulate_;
  bool stages_;
  std::vector<BufferUses> uses_;
  std::vector<int> inlined_from_;
  /// Upper bounds on each node's size once its inputs are inlined.
  std::vector<Size> sizes_;
};

}  // namespace

void remove_dead_nodes(Graph& graph) {
  std::vector<bool> needed;
  for (const BufferInfo& buffer : graph.buffers) needed.push_back(!buffer.temporary);
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    Node& node = graph.nodes[index];
    node.removed = std::ranges::none_of(node.outputs, [&](const View& output) { return needed[output.buffer]; });
    if (node.removed) continue;
    for (const Term& term : node.inputs) {
      for (const View& load : term.loads) needed[load.buffer] = true;
    }
  }
}

// `cat` copies its parts into slices of one buffer. If that is only cast, the parts go straight to the cast's result.
void push_casts_into_parts(Graph& graph) {
  const std::vector<BufferUses> uses = find_uses(graph);
  for (size_t buffer = 0; buffer < uses.size(); ++buffer) {
    const std::vector<int>& writers = uses[buffer].writers;
    const std::vector<Use>& readers = uses[buffer].readers;
    if (!graph.buffers[buffer].temporary || writers.size() < 2 || readers.size() != 1) continue;
    Node& cast = graph.nodes[readers[0].node];
    const View target = cast.outputs[0];
    const Layout& source = readers[0].layout;
    const auto is_exact_part = [&](int writer) {
      const Node& part = graph.nodes[writer];
      if (!part.is_copy || !part.fresh || part.removed || part.wide || writer > readers[0].node) return false;
      const DType from = part.inputs[0].loads[0].layout.dtype;
      return is_floating(from) && promote(from, source.dtype) == source.dtype;
    };
    if (!cast.is_copy || !cast.fresh || cast.wide || uses[target.buffer].writers.size() != 1 ||
        source.strides != target.layout.strides || !covers_buffer(graph, target) ||
        !covers_buffer(graph, {static_cast<int>(buffer), source}) || !std::ranges::all_of(writers, is_exact_part)) {
      continue;
    }
    for (const int writer : writers) {
      Node& part = graph.nodes[writer];
      part.outputs[0].buffer = target.buffer;
      part.outputs[0].layout.dtype = part.inputs[0].dtype = target.layout.dtype;
    }
    cast.removed = true;
  }
}

void inline_maps(Graph& graph, bool emulate_precision_casts, bool stages_inputs) {
  Inliner(graph, emulate_precision_casts, stages_inputs).run();
}

}  // namespace tapeline
