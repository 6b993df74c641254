#pragma once

#include <tapeline/runtime.h>

// Fusion: the passes that turn a graph into the steps that a Runtime launches.
namespace tapeline {

// In their order. With fusion off, only the first and `schedule` run.
void remove_dead_nodes(Graph& graph);
void push_casts_into_parts(Graph& graph);
void inline_maps(Graph& graph, bool emulate_precision_casts, bool stages_inputs = false);
std::vector<FusedStep> schedule(const Graph& graph, bool merge);
void store_channels_apart(Graph& graph, std::vector<FusedStep>& steps);
void move_producers_into_readers(const Graph& graph, std::vector<FusedStep>& steps,
                                 const std::function<bool(const FusedStep&)>& can_produce);

/// Sorts the steps' indices into waves, which run in their order. The steps of a wave do not depend on each other, and
/// may run at the same time. Together they never hold more memory than the steps would in their own order, or 1 MiB.
std::vector<std::vector<int>> form_waves(const Graph& graph, const std::vector<FusedStep>& steps,
                                         const std::vector<int64_t>& workspace_bytes);

/// Limits on what fusion builds, so that its values stay in the L1 cache.
inline constexpr size_t kMaxFusedInstructions = 160;
inline constexpr size_t kMaxFusedViews = 28;

}  // namespace tapeline
