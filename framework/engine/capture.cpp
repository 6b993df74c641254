// Capture, and the two captures that report on a thread's plans: Trace and dry_run.

#include <tapeline/capture.h>
#include <tapeline/check.h>
#include <tapeline/random.h>

#include <map>

#include "framework/engine/engine.h"
#include "framework/fusion/passes.h"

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

void add_kernels(TraceReport& report, const Executable& executable) {
  const TraceReport own = executable.describe();
  report.kernels.insert(report.kernels.end(), own.kernels.begin(), own.kernels.end());
  report.arena_bytes = std::max(report.arena_bytes, own.arena_bytes);
}

class Tracer : public Capture {
 public:
  Tracer(Trace::Mode mode, TraceReport& report)
      : Capture(mode == Trace::Mode::FindNonFinite ? Mode::Unfused : Mode::Running), mode_(mode), report_(report) {}

  void run_graph(Executable& executable, const Run& run) override {
    add_kernels(report_, executable);
    if (mode_ != Trace::Mode::PlanOnly)
      executable.run({run.graph, run.buffers, run.parameters, run.failures, &report_, mode_});
  }

 private:
  Trace::Mode mode_;
  TraceReport& report_;
};

class DryRunner : public Capture {
 public:
  DryRunner() : Capture(Mode::Dry) {}

  void uploaded() override { ++report.cost.submissions; }
  void values_read(bool waits) override { report.cost += {.submissions = 1, .waits = waits ? 1 : 0}; }

  void run_graph(Executable& executable, const Run& run) override {
    add_kernels(report, executable);
    report.cost += executable.cost();
    if (!run.parameters.empty()) uploaded();
    int64_t bytes = 0;
    for (const int buffer : run.graph.results()) bytes += run.graph.buffers[buffer].bytes;
    report.result_bytes = std::max(report.result_bytes, bytes);
    report.live_bytes = std::max(report.live_bytes, peak_of_live_results(run.graph));
    report.least_bytes += least_bytes_moved(run.graph);
  }

  DryRun report;
};

}  // namespace

void Capture::watch(const std::function<void()>& function) {
  TAPELINE_CHECK(mode_ == Mode::Dry || !in_dry_run(), "a capture that runs ops cannot start inside a dry one");
  if (mode_ != Mode::Dry) evaluate();
  watch_from_here(function);
}

void Capture::watch_from_here(const std::function<void()>& function) {
  const bool is_dry = mode_ == Mode::Dry;
  const auto owner = is_dry ? std::make_shared<GraphOwner>() : GraphOwner::current();
  std::optional<RandomScope> random;
  if (is_dry) random.emplace(current_random_stream());
  std::exception_ptr failure;
  {
    const ScopedValue own_graphs(GraphOwner::current(), owner);
    const ScopedValue innermost(current_capture, this);
    try {
      function();
      evaluate();
    } catch (...) {
      failure = std::current_exception();
      evaluate_quietly();
    }
  }
  for (const auto& result : owner->planned) result->failure = std::make_exception_ptr(Error("it was only a dry run"));
  if (failure) std::rethrow_exception(failure);
}

void Capture::run_graph(Executable& executable, const Run& run) {
  if (mode_ != Mode::Dry) executable.run(run);
}

bool Capture::is_computed(const Tensor& tensor) {
  return tensor.numel() == 0 || TensorState::of(tensor).storage->buffer->memory != nullptr;
}

Trace::Trace(Mode mode) : capture_(std::make_unique<Tracer>(mode, report_)) {
  TAPELINE_CHECK(current_capture == nullptr, "only one Trace can exist on a thread at a time");
  evaluate();
  current_capture = capture_.get();
}

Trace::~Trace() {
  evaluate_quietly();
  current_capture = nullptr;
}

const TraceReport& Trace::report() {
  evaluate();
  return report_;
}

DryRun dry_run(const std::function<void()>& record) {
  DryRunner runner;
  runner.watch(record);
  return std::move(runner.report);
}

bool in_dry_run() { return current_capture != nullptr && current_capture->mode() == Capture::Mode::Dry; }

Tensor dry_upload(const Shape& shape, DType dtype, const Device& device) {
  TAPELINE_CHECK(in_dry_run(), "dry_upload: it is only for a dry run");
  current_capture->uploaded();
  return allocate_tensor(Layout::dense(shape, dtype), Engine::of(device));
}

}  // namespace tapeline
