#pragma once

#include <tapeline/graph.h>

namespace tapeline::xla {

/// A graph as one StableHLO function over flat arrays.
struct Module {
  struct Argument {
    /// Or kParameters.
    int buffer;
    DType dtype;
    int64_t count;
  };
  /// The graph's parameters, as an array of float32 or float64.
  static constexpr int kParameters = -1;

  std::string text;
  std::vector<Argument> arguments;
  /// The buffer of each result. One that is also an argument is donated.
  std::vector<int> results;
  /// If there are any, a last result says for each of these nodes whether all its values are finite.
  std::vector<int> checked_nodes;
};

/// Whether the op's kernel nodes can be lowered.
bool has_form(const Op& op);

/// For each node, whether a buffer that outlives the graph depends on it.
std::vector<bool> needed_nodes(const Graph& graph);

/// At least one of its nodes must be needed.
Module lower(const Graph& graph, bool check_finite = false);

}  // namespace tapeline::xla
