// Two ways to look at a thread's plans: Trace and dry_run.

#include <tapeline/check.h>
#include <tapeline/random.h>

#include <map>

#include "framework/planner/plan.h"
#include "framework/tensor/dry_run.h"
#include "framework/tensor/engine.h"

namespace tapeline {
namespace {

/// The tensors of a failed run say so when they are read.
void evaluate_quietly() try { evaluate(); } catch (const std::exception&) {
}

int64_t peak_of_live_results(const Graph& graph) {
  struct Life {
    int64_t first_call = -1;
    int64_t last_call = -1;
  };
  std::vector<Life> lives(graph.buffers.size());
  for (const Node& node : graph.nodes) {
    for (const Term& term : node.inputs) {
      for (const View& load : term.loads) lives[load.buffer].last_call = node.label.call;
    }
    for (const View& output : node.outputs) {
      if (node.fresh) lives[output.buffer].first_call = node.label.call;
    }
  }
  std::map<int64_t, int64_t> changes;
  for (size_t buffer = 0; buffer < lives.size(); ++buffer) {
    const int64_t last_call = graph.buffers[buffer].temporary ? lives[buffer].last_call : INT64_MAX - 1;
    if (lives[buffer].first_call < 0 || last_call <= lives[buffer].first_call) continue;
    changes[lives[buffer].first_call] += graph.buffers[buffer].bytes;
    changes[last_call + 1] -= graph.buffers[buffer].bytes;
  }
  int64_t live = 0, peak = 0;
  for (const auto& change : changes) peak = std::max(peak, live += change.second);
  return peak;
}

int64_t least_bytes_moved(Graph graph) {
  struct Traffic {
    int64_t read_by_kernels = 0, written_by_kernels = 0, read_at_start = 0, written = 0;
  };
  const auto bytes_of = [](const View& view) { return view.layout.distinct_count() * size_of(view.layout.dtype); };
  remove_dead_nodes(graph);
  std::vector<Traffic> traffic(graph.buffers.size());
  for (const Node& node : graph.nodes) {
    if (node.removed) continue;
    const bool is_kernel = node.kind == Node::Kind::Kernel;
    for (const Term& term : node.inputs) {
      for (const View& load : term.loads) {
        Traffic& own = traffic[load.buffer];
        if (is_kernel) own.read_by_kernels += bytes_of(load);
        if (own.written == 0) own.read_at_start = std::max(own.read_at_start, bytes_of(load));
      }
    }
    for (const View& output : node.outputs) {
      if (is_kernel) traffic[output.buffer].written_by_kernels += bytes_of(output);
      traffic[output.buffer].written += bytes_of(output);
    }
  }
  int64_t total = 0;
  for (size_t buffer = 0; buffer < traffic.size(); ++buffer) {
    const Traffic& own = traffic[buffer];
    const int64_t left = graph.buffers[buffer].temporary ? 0 : std::min(own.written, graph.buffers[buffer].bytes);
    total += std::max(own.read_by_kernels, own.read_at_start) + std::max(own.written_by_kernels, left);
  }
  return total;
}

}  // namespace

Trace::Trace(Mode mode) {
  TAPELINE_CHECK(Author::current()->trace == nullptr, "only one Trace can exist on a thread at a time");
  evaluate();
  *Author::current() = {&report_, mode};
}

Trace::~Trace() {
  evaluate_quietly();
  Author::current()->trace = nullptr;
}

const TraceReport& Trace::report() {
  evaluate();
  return report_;
}

DryRun dry_run(const std::function<void()>& record) {
  DryRun report;
  std::vector<std::shared_ptr<Buffer>> results;
  const auto inspect = [&](const Graph& graph, const std::vector<std::shared_ptr<Buffer>>& buffers) {
    std::vector<bool> is_new(buffers.size());
    for (const Node& node : graph.nodes) {
      for (const View& output : node.outputs) is_new[output.buffer] = is_new[output.buffer] || node.fresh;
    }
    int64_t bytes = 0;
    for (size_t slot = 0; slot < buffers.size(); ++slot) {
      if (is_new[slot] && !graph.buffers[slot].temporary) bytes += results.emplace_back(buffers[slot])->bytes;
    }
    report.result_bytes = std::max(report.result_bytes, bytes);
    report.live_bytes = std::max(report.live_bytes, peak_of_live_results(graph));
    report.least_bytes += least_bytes_moved(graph);
  };

  const RandomScope random(current_random_stream());
  auto outer = std::exchange(Author::current(),
                             std::make_shared<Author>(Author{&report, Trace::Mode::PlanOnly, inspect, &report.cost}));
  std::exception_ptr failure;
  try {
    record();
    evaluate();
  } catch (...) {
    failure = std::current_exception();
    evaluate_quietly();
  }
  Author::current() = std::move(outer);
  for (const auto& result : results) result->failure = std::make_exception_ptr(Error("it was only a dry run"));
  if (failure) std::rethrow_exception(failure);
  return report;
}

Tensor dry_upload(const Shape& shape, DType dtype, const Device& device) {
  ++Author::current()->cost->submissions;
  return allocate_tensor(Layout::dense(shape, dtype), Engine::of(device));
}

}  // namespace tapeline
