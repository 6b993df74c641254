// Puts nodes into steps. A map or a reduction joins an earlier step where their dependencies allow and memory traffic
// is saved; for a kernel's step, that means running on the kernel's values as it stores them.

#include <unordered_set>

#include "framework/fusion/passes.h"
#include "framework/fusion/program_builder.h"

namespace tapeline {
namespace {

/// A node this small costs less than a launch, so it may join any step of its size.
constexpr int64_t kTinyCount = 2048;
/// How many steps back a node looks for one that it can join without depending on it.
constexpr int kSearchWindow = 48;

struct Group {
  std::vector<int> nodes;
  const Node* kernel = nullptr;
  /// One for each of the kernel's outputs, or else just one.
  std::vector<ProgramBuilder> programs;
  bool is_closed = false;
};

class Scheduler {
 public:
  explicit Scheduler(const Graph& graph)
      : graph_(graph),
        last_write_(graph.buffers.size(), -1),
        last_read_(graph.buffers.size(), -1),
        reader_counts_(graph.buffers.size()) {
    for (const Node& node : graph.nodes) {
      for (const Term& term : node.inputs) {
        for (const View& load : term.loads) reader_counts_[load.buffer] += node.removed ? 0 : 1;
      }
    }
  }

  void place(int index, bool merge) {
    const Node& node = graph_.nodes[index];
    int group = merge && node.kind != Node::Kind::Kernel ? join(node) : -1;
    if (group < 0) group = open_group(node);
    groups_[group].nodes.push_back(index);
    for (const Term& term : node.inputs) {
      for (const View& load : term.loads) last_read_[load.buffer] = std::max(last_read_[load.buffer], group);
    }
    for (const View& output : node.outputs) last_write_[output.buffer] = std::max(last_write_[output.buffer], group);
  }

  /// Backwards, so that each step knows which of its results a later one reads.
  std::vector<FusedStep> finish() {
    std::vector<bool> needed;
    for (const BufferInfo& buffer : graph_.buffers) needed.push_back(!buffer.temporary);
    std::vector<FusedStep> steps(groups_.size());
    for (size_t index = groups_.size(); index-- > 0;) {
      steps[index] = make_step(groups_[index], needed);
      for (const View& view : steps[index].reads) needed[view.buffer] = true;
    }
    return steps;
  }

 private:
  static Shape iteration_order(const Node& node) {
    return node.kind == Node::Kind::Map ? node.outputs[0].layout.memory_order()
                                        : natural_order(node.inputs[0].shape.size());
  }

  /// Such a node stays alone, so that a kernel that reads the whole can take it in.
  bool is_large_part(const Node& node) const {
    const View& output = node.outputs[0];
    const BufferInfo& buffer = graph_.buffers[output.buffer];
    return buffer.temporary && !output.layout.covers(buffer.bytes) && output.layout.shape.product() > kTinyCount;
  }

  int open_group(const Node& node) {
    Group& group = groups_.emplace_back();
    if (node.kind == Node::Kind::Kernel) {
      group.kernel = &node;
      for (const View& output : node.outputs) {
        group.programs.emplace_back(output.layout.shape.product(), node.wide).store_incoming(output, node.streams);
      }
    } else {
      group.programs.emplace_back(node.inputs[0].shape.product(), node.wide).add(node, iteration_order(node));
      group.is_closed = is_large_part(node);
    }
    return static_cast<int>(groups_.size()) - 1;
  }

  /// Gives the group that took the node, or -1.
  int join(const Node& node) {
    int earliest = -1;
    for (const View& load : node.inputs[0].loads) earliest = std::max(earliest, last_write_[load.buffer]);
    const int target = node.outputs[0].buffer;
    if (!node.fresh) earliest = std::max({earliest, last_write_[target], last_read_[target]});

    const int end = static_cast<int>(groups_.size());
    if (earliest >= 0 && (join_kernel(groups_[earliest], node) || join_program(groups_[earliest], node)))
      return earliest;
    for (int index = end - 1; index > std::max(earliest, end - kSearchWindow); --index) {
      // Each parameter's update gets a step of its own. One that was cut in two by a full step would need two waves.
      if (!node.fresh && !groups_[index].programs[0].shares_memory_with(node, iteration_order(node))) continue;
      if (join_program(groups_[index], node)) return index;
    }
    return -1;
  }

  bool join_program(Group& group, const Node& node) const {
    if (group.kernel != nullptr || group.is_closed || is_large_part(node)) return false;
    ProgramBuilder& builder = group.programs[0];
    const Shape order = iteration_order(node);
    if (!builder.accepts(node, order)) return false;
    if (builder.program().count > kTinyCount && !builder.shares_memory_with(node, order)) return false;
    builder.add(node, order);
    return true;
  }

  bool join_kernel(Group& group, const Node& node) const {
    if (group.kernel == nullptr || !group.kernel->streams || node.kind != Node::Kind::Map) return false;
    for (ProgramBuilder& builder : group.programs) {
      for (const View& load : node.inputs[0].loads) {
        const Shape order = load.layout.memory_order();
        const auto& stores = builder.program().stores;
        // Only a result that can then go unstored is worth slowing the kernel for.
        if (!graph_.buffers[load.buffer].temporary ||
            std::ranges::count(stores, flattened(load, order), &Program::Store::target) == 0 ||
            reader_counts_[load.buffer] > 1 || !builder.accepts(node, order) || touches_rest(group, builder, node)) {
          continue;
        }
        builder.add(node, order);
        return true;
      }
    }
    return false;
  }

  /// Whether the node conflicts with the kernel's inputs or its other outputs, whose positions are not its own.
  static bool touches_rest(const Group& group, const ProgramBuilder& own, const Node& node) {
    const auto is_target = [&](const View& view) { return !node.fresh && view.buffer == node.outputs[0].buffer; };
    for (const Term& term : group.kernel->inputs) {
      if (std::ranges::any_of(term.loads, is_target)) return true;
    }
    for (const ProgramBuilder& other : group.programs) {
      if (&other == &own) continue;
      if (std::ranges::any_of(other.program().loads, is_target)) return true;
      for (const Program::Store& store : other.program().stores) {
        const bool is_source = std::ranges::count(node.inputs[0].loads, store.target.buffer, &View::buffer) > 0;
        if (is_source || is_target(store.target)) return true;
      }
    }
    return false;
  }

  FusedStep make_step(Group& group, std::vector<bool>& needed) const {
    FusedStep step;
    const auto note_traffic = [&](const Program& program) {
      step.reads.insert(step.reads.end(), program.loads.begin(), program.loads.end());
      for (const Program::Store& store : program.stores) step.writes.push_back(store.target);
      for (const Program::Reduction& reduction : program.reductions) step.writes.push_back(reduction.target);
    };
    if (const Node* kernel = group.kernel) {
      step.op = kernel->op;
      step.node = group.nodes[0];
      step.attributes = kernel->attributes;
      for (const Term& term : kernel->inputs) {
        ProgramBuilder builder(term.shape.product(), kernel->wide);
        builder.set_result(term);
        step.inputs.push_back({term.shape, term.dtype, std::move(builder).finish(needed)});
        note_traffic(step.inputs.back().program);
      }
      for (size_t i = 0; i < kernel->outputs.size(); ++i) {
        const View& output = kernel->outputs[i];
        if (!kernel->streams) needed[output.buffer] = true;
        step.outputs.push_back({output.layout.shape, output.layout.dtype, std::move(group.programs[i]).finish(needed)});
        note_traffic(step.outputs.back().program);
      }
    } else {
      step.program = std::move(group.programs[0]).finish(needed);
      note_traffic(step.program);
    }
    const auto bytes = [](const View& view) { return view.layout.distinct_count() * size_of(view.layout.dtype); };
    for (const View& view : step.reads) step.report.bytes_read += bytes(view);
    for (const View& view : step.writes) step.report.bytes_written += bytes(view);
    step.report.ops = describe(group);
    return step;
  }

  /// One entry for each call, from its last node.
  std::vector<OpReport> describe(const Group& group) const {
    std::vector<int> members = group.nodes;
    std::unordered_set<int> seen;
    for (size_t i = 0; i < members.size(); ++i) {
      for (const Term& term : graph_.nodes[members[i]].inputs) {
        std::ranges::copy_if(term.inlined, std::back_inserter(members),
                             [&](int node) { return seen.insert(node).second; });
      }
    }
    std::ranges::sort(members);
    std::vector<OpReport> ops;
    for (size_t i = 0; i < members.size(); ++i) {
      const Node& node = graph_.nodes[members[i]];
      if (i + 1 < members.size() && graph_.nodes[members[i + 1]].label.call == node.label.call) continue;
      const Layout& result = node.outputs[0].layout;
      ops.push_back(
          {node.label.text(), result.dtype, result.permuted(result.memory_order()).shape, node.label.cast_policy});
    }
    return ops;
  }

  const Graph& graph_;
  std::vector<Group> groups_;
  std::vector<int> last_write_;
  std::vector<int> last_read_;
  std::vector<int> reader_counts_;
};

}  // namespace

std::vector<FusedStep> schedule(const Graph& graph, bool merge) {
  Scheduler scheduler(graph);
  for (int index = 0; index < graph.nodes.size(); ++index) {
    if (!graph.nodes[index].removed) scheduler.place(index, merge);
  }
  return scheduler.finish();
}

}  // namespace tapeline
