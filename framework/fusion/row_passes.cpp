// Softmax and layer norm make several passes over each row, and no row needs another. Such steps become one, which
// takes a few rows at a time through all passes while they are in the cache.

#include "framework/fusion/passes.h"

namespace tapeline {
namespace {

/// Fewer values stay in the cache anyway, and fewer rows would leave threads idle.
constexpr int64_t kLeastValues = 1 << 16, kLeastRows = 256;

/// Whether the positions of each row meet only the same row of the buffer.
bool stays_in_rows(const Graph& graph, const View& view, int64_t rows) {
  const Layout& layout = view.layout;
  const int64_t elements = graph.buffers[view.buffer].bytes / size_of(layout.dtype);
  const std::optional<Layout> split = layout.reshaped({rows, layout.shape.product() / rows});
  return split && elements % rows == 0 && split->strides[0] == elements / rows && split->strides[1] >= 0 &&
         split->offset + (split->shape[1] - 1) * split->strides[1] < elements / rows;
}

bool can_join(const Graph& graph, std::span<const FusedStep> steps, int64_t rows) {
  std::vector<int> written;
  for (const FusedStep& step : steps) {
    const Program& program = step.program;
    const ReductionShape& shape = program.reduction_shape;
    if (step.op != nullptr || !step.later_passes.empty() || program.count % rows != 0 ||
        (!program.reductions.empty() && (shape.inner != 1 || shape.outer % rows != 0))) {
      return false;
    }
    for (const View& view : step.writes) written.push_back(view.buffer);
  }
  const auto is_safe = [&](const View& view) {
    return std::ranges::count(written, view.buffer) == 0 || stays_in_rows(graph, view, rows);
  };
  return std::ranges::all_of(steps, [&](const FusedStep& step) {
    return std::ranges::all_of(step.reads, is_safe) && std::ranges::all_of(step.writes, is_safe);
  });
}

void append(FusedStep& step, const FusedStep& later) {
  step.later_passes.push_back(later.program);
  step.reads.insert(step.reads.end(), later.reads.begin(), later.reads.end());
  step.writes.insert(step.writes.end(), later.writes.begin(), later.writes.end());
  step.report.ops.insert(step.report.ops.end(), later.report.ops.begin(), later.report.ops.end());
  step.report.bytes_read += later.report.bytes_read;
  step.report.bytes_written += later.report.bytes_written;
}

}  // namespace

void join_row_passes(const Graph& graph, std::vector<FusedStep>& steps) {
  for (size_t seed = 0; seed < steps.size(); ++seed) {
    const Program& program = steps[seed].program;
    const int64_t rows = program.reduction_shape.outer;
    if (program.reductions.empty() || program.count < kLeastValues || rows < kLeastRows) continue;
    size_t first = seed, end = seed + 1;
    const auto suits = [&](size_t from, size_t to) {
      return can_join(graph, std::span(steps).subspan(from, to - from), rows);
    };
    while (end < steps.size() && suits(first, end + 1)) ++end;
    while (first > 0 && suits(first - 1, end)) --first;
    if (end - first == 1) continue;
    steps[first].rows = rows;
    for (size_t later = first + 1; later < end; ++later) append(steps[first], steps[later]);
    steps.erase(steps.begin() + first + 1, steps.begin() + end);
    seed = first;
  }
}

}  // namespace tapeline
