// A view is *transposed* if each next position lies in another cache line, although its neighbours in memory are
// wanted too, as with a weight in PyTorch's order. A program would fetch each of its lines up to 16 times.
//
// Softmax and layer norm pass over their rows several times. A chain does so while the rows are in the cache.

#include "framework/fusion/locality.h"

#include <utility>

namespace tapeline {
namespace {

constexpr int64_t kLeastTransposed = 4096, kLeastChained = 1 << 16, kLongestChainedRow = 4096;
constexpr int kMostPassed = 8;

bool is_transposed(const Layout& layout) {
  const int64_t count = layout.shape.product(), stride = layout.strides.back(), length = layout.shape.back();
  return is_floating(layout.dtype) && !is_wide(layout.dtype) && count >= kLeastTransposed && stride >= 16 &&
         length >= 8 && stride * length <= 4 * count && std::ranges::count(layout.strides, 1) > 0 &&
         !layout.is_broadcast();
}

FusedStep copy_step(const View& from, const View& to) {
  const int64_t count = from.layout.shape.product(), bytes = count * size_of(from.layout.dtype);
  FusedStep step{.program = {.count = count, .loads = {from}}, .reads = {from}, .writes = {to}};
  step.program.stores.push_back({step.program.formula.add(Instruction{Primitive::Load}), to});
  step.report = {{{"transpose", from.layout.dtype, from.layout.shape}}, bytes, bytes};
  return step;
}

using ViewsTest = std::function<bool(const View&, const View&)>;

/// Whether two of the views have one buffer, and pass the test.
bool meet(const std::vector<View>& earlier, const std::vector<View>& later, const ViewsTest& test) {
  return std::ranges::any_of(earlier, [&](const View& a) {
    return std::ranges::any_of(later, [&](const View& b) { return a.buffer == b.buffer && test(a, b); });
  });
}

bool depends(const FusedStep& earlier, const FusedStep& later, const ViewsTest& test) {
  return meet(earlier.writes, later.reads, test) || meet(earlier.writes, later.writes, test) ||
         meet(earlier.reads, later.writes, test);
}

/// Whether the program sums all of many short rows into one, as the gradient of a layer norm's weight does.
bool folds_columns(const Program& program) {
  const ReductionShape& sums = program.reduction_shape;
  return !program.reductions.empty() && sums.outer == 1 && sums.blocks() >= 16 && sums.inner > 1 &&
         sums.inner <= kMostChainedColumns;
}

/// Whether the step can follow the chain row by row, and finds some of its memory in the cache then.
bool continues(const Graph& graph, const FusedStep& chain, const FusedStep& step, int64_t rows) {
  const Program& program = step.program;
  const ReductionShape& sums = program.reduction_shape;
  const bool sums_fit = folds_columns(program) ? sums.length == rows : sums.inner == 1 && sums.outer % rows == 0;
  if (step.op != nullptr || program.wide || is_transposition(program) || program.count % rows != 0 ||
      program.count > rows * kLongestChainedRow || (!program.reductions.empty() && !sums_fit)) {
    return false;
  }
  // Each row of the view then stays within its own equal share of the buffer.
  const auto goes_by_rows = [&](const View& view) {
    const Layout& layout = view.layout;
    return layout.shape[0] % rows == 0 &&
           layout.shape[0] * layout.strides[0] * size_of(layout.dtype) == graph.buffers[view.buffer].bytes;
  };
  const auto is_apart = [&](const View& a, const View& b) { return !(goes_by_rows(a) && goes_by_rows(b)); };
  const auto is_cached = std::not_fn(is_apart);
  return !depends(chain, step, is_apart) &&
         (chain.inputs.empty() || depends(chain, step, is_cached) || meet(chain.reads, step.reads, is_cached));
}

void append(FusedStep& chain, const FusedStep& step, int64_t rows) {
  chain.inputs.push_back({.shape = {rows, step.program.count / rows}, .program = step.program});
  chain.reads.insert(chain.reads.end(), step.reads.begin(), step.reads.end());
  chain.writes.insert(chain.writes.end(), step.writes.begin(), step.writes.end());
  chain.report.ops.insert(chain.report.ops.end(), step.report.ops.begin(), step.report.ops.end());
  chain.report.bytes_read += step.report.bytes_read;
  chain.report.bytes_written += step.report.bytes_written;
}

}  // namespace

bool is_transposition(const Program& program) {
  if (program.formula.code().size() != 1 || program.loads.size() != 1 || program.stores.size() != 1 ||
      !program.reductions.empty()) {
    return false;
  }
  const Layout &from = program.loads[0].layout, &to = program.stores[0].target.layout;
  return from.dtype == to.dtype &&
         ((is_transposed(from) && to.is_contiguous()) || (is_transposed(to) && from.is_contiguous()));
}

void transpose_apart(Graph& graph, std::vector<FusedStep>& steps) {
  for (FusedStep& step : std::exchange(steps, {})) {
    std::vector<FusedStep> afterwards;
    const auto stage = [&](View& view, bool is_load) {
      if (!is_transposed(view.layout)) return;
      const int64_t count = view.layout.shape.product();
      const View dense{static_cast<int>(graph.buffers.size()), Layout::dense({count}, view.layout.dtype)};
      graph.buffers.push_back({count * size_of(view.layout.dtype), true});
      is_load ? steps.push_back(copy_step(view, dense)) : afterwards.push_back(copy_step(dense, view));
      *std::ranges::find(is_load ? step.reads : step.writes, view) = dense;
      view = dense;
    };
    const auto stage_all = [&](Program& program) {
      for (View& view : program.loads) stage(view, true);
      for (Program::Store& store : program.stores) stage(store.target, false);
    };
    if (!is_transposition(step.program)) stage_all(step.program);
    for (KernelOperand& operand : step.inputs) stage_all(operand.program);
    for (KernelOperand& operand : step.outputs) stage_all(operand.program);
    steps.push_back(std::move(step));
    steps.insert(steps.end(), afterwards.begin(), afterwards.end());
  }
}

void chain_rows(const Graph& graph, std::vector<FusedStep>& steps) {
  const auto sums_rows = [](const KernelOperand& link) {
    return !link.program.reductions.empty() && !folds_columns(link.program);
  };
  for (size_t first = 0; first < steps.size(); ++first) {
    const Program& start = steps[first].program;
    if (start.reductions.empty() || start.count < kLeastChained) continue;
    const int64_t rows = folds_columns(start) ? start.reduction_shape.length : start.reduction_shape.outer;
    FusedStep chain;
    // A chain passes over small steps, which then follow it.
    std::vector<FusedStep> passed;
    size_t end = first;
    for (; end < steps.size() && passed.size() < kMostPassed; ++end) {
      const FusedStep& step = steps[end];
      const auto must_precede = [&](const FusedStep& other) {
        return depends(other, step, [](const View&, const View&) { return true; });
      };
      if (continues(graph, chain, step, rows) && std::ranges::none_of(passed, must_precede)) {
        append(chain, step, rows);
      } else if (end > first && step.op == nullptr && step.program.count <= rows) {
        passed.push_back(step);
      } else {
        break;
      }
    }
    if (chain.inputs.size() < 2 || std::ranges::none_of(chain.inputs, sums_rows)) continue;
    steps[first] = std::move(chain);
    steps.erase(std::ranges::move(passed, steps.begin() + first + 1).out, steps.begin() + end);
  }
}

}  // namespace tapeline
