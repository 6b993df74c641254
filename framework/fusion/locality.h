#pragma once

#include <tapeline/runtime.h>

// The last two passes, which arrange a CPU's steps for its caches. Neither changes a bit.
namespace tapeline {

/// Makes each transposed load or store a step of its own, which copies the view from or to a dense buffer.
void transpose_apart(Graph& graph, std::vector<FusedStep>& steps);
/// Whether the program is nothing but such a copy.
bool is_transposition(const Program& program);

/// A chain may sum its rows into one if they are no longer than this.
inline constexpr int64_t kMostChainedColumns = 512;

/// Joins consecutive programs that work row by row into a *chain*, which runs them all on a few rows at a time. That is
/// a step without an op, whose `inputs` are the programs, each with the shape [rows, its positions in a row].
void chain_rows(const Graph& graph, std::vector<FusedStep>& steps);

}  // namespace tapeline
