// Each light step moves to the earliest wave that its dependencies and the memory allow. A heavy kernel is a wave of
// its own that nothing moves across, so steps stay near the values that they read, and like steps stay together.

#include "framework/fusion/passes.h"

namespace tapeline {
namespace {

constexpr int64_t kLeastBudget = int64_t{1} << 20;

/// A program, or a built-in kernel that folds one input into a few numbers. Other kernels need scratch memory that the
/// plan does not see, and a user's may not expect to be called on two threads.
bool is_light(const Graph& graph, const FusedStep& step) {
  constexpr int64_t kFewBytes = 64;
  if (step.op == nullptr) return true;
  return graph.nodes[step.node].streams && step.inputs.size() == 1 && step.report.bytes_written <= kFewBytes;
}

/// Some bytes of a buffer that include a view's, and the wave that writes them.
struct Written {
  Written(const Layout& layout, int when) : wave(when) {
    if (!layout.is_contiguous()) return;
    begin = layout.offset * size_of(layout.dtype);
    end = begin + layout.shape.product() * size_of(layout.dtype);
  }

  int wave;
  int64_t begin = 0;
  int64_t end = INT64_MAX;
};

class WaveFormer {
 public:
  WaveFormer(const Graph& graph, const std::vector<FusedStep>& steps, const std::vector<int64_t>& workspace_bytes)
      : graph_(graph), steps_(steps), workspace_bytes_(workspace_bytes), uses_(graph.buffers.size()) {
    for (int step = 0; step < steps.size(); ++step) {
      for (const View& view : steps[step].writes) note_step(view.buffer, step);
      for (const View& view : steps[step].reads) note_step(view.buffer, step);
    }
    std::vector<int64_t> born(steps.size()), dying(steps.size());
    for (size_t buffer = 0; buffer < uses_.size(); ++buffer) {
      if (uses_[buffer].last_step < 0) continue;
      born[uses_[buffer].first_step] += arena_bytes(buffer);
      dying[uses_[buffer].last_step] += arena_bytes(buffer);
    }
    int64_t live = 0;
    for (size_t step = 0; step < steps.size(); ++step) {
      live_before_.push_back(live);
      budget_ = std::max(budget_, live + born[step] + workspace_bytes[step]);
      live += born[step] - dying[step];
    }
  }

  std::vector<std::vector<int>> run() && {
    int first_open = 0;
    for (int step = 0; step < steps_.size(); ++step) {
      const int end = static_cast<int>(waves_.size());
      const bool light = is_light(graph_, steps_[step]);
      place(step, light ? first_with_room(step, std::max(first_open, first_free(steps_[step]))) : end);
      if (!light) first_open = end + 1;
    }
    return std::move(waves_);
  }

 private:
  struct Uses {
    int first_step = INT32_MAX;
    int last_step = -1;
    // These three are waves.
    int first_write = INT32_MAX;
    int last_write = -1;
    int last_read = -1;
    std::vector<Written> parts;
  };

  void note_step(int buffer, int step) {
    uses_[buffer].first_step = std::min(uses_[buffer].first_step, step);
    uses_[buffer].last_step = step;
  }

  int64_t arena_bytes(size_t buffer) const {
    return graph_.buffers[buffer].temporary ? graph_.buffers[buffer].bytes : 0;
  }

  /// The wave after all that the step has to follow. The parts of a `stack` need not follow each other.
  int first_free(const FusedStep& step) const {
    int last = -1;
    for (const View& view : step.reads) last = std::max(last, uses_[view.buffer].last_write);
    for (const View& view : step.writes) {
      last = std::max(last, uses_[view.buffer].last_read);
      const Written own(view.layout, 0);
      for (const Written& part : uses_[view.buffer].parts) {
        if (part.begin < own.end && own.begin < part.end) last = std::max(last, part.wave);
      }
    }
    return last + 1;
  }

  /// The bytes of the step's results that do not yet live in a wave.
  int64_t new_bytes(const FusedStep& step, int wave) const {
    int64_t bytes = 0;
    for (auto view = step.writes.begin(); view != step.writes.end(); ++view) {
      const bool is_counted = std::ranges::count(step.writes.begin(), view, view->buffer, &View::buffer) > 0;
      if (!is_counted && uses_[view->buffer].first_write > wave) bytes += arena_bytes(view->buffer);
    }
    return bytes;
  }

  int first_with_room(int step, int earliest) const {
    int wave = static_cast<int>(waves_.size());
    while (wave > earliest && live_[wave - 1] + new_bytes(steps_[step], wave - 1) + workspace_bytes_[step] <= budget_)
      --wave;
    return wave;
  }

  void place(int step, int wave) {
    if (wave == waves_.size()) {
      waves_.emplace_back();
      live_.push_back(live_before_[step]);
    }
    waves_[wave].push_back(step);
    live_[wave] += workspace_bytes_[step];
    for (int later = wave; later < waves_.size(); ++later) live_[later] += new_bytes(steps_[step], later);
    for (const View& view : steps_[step].reads)
      uses_[view.buffer].last_read = std::max(uses_[view.buffer].last_read, wave);
    for (const View& view : steps_[step].writes) {
      Uses& uses = uses_[view.buffer];
      uses.first_write = std::min(uses.first_write, wave);
      uses.last_write = std::max(uses.last_write, wave);
      uses.parts.emplace_back(view.layout, wave);
    }
  }

  const Graph& graph_;
  const std::vector<FusedStep>& steps_;
  const std::vector<int64_t>& workspace_bytes_;
  std::vector<Uses> uses_;
  /// The arena's bytes in use before each step, in the steps' own order.
  std::vector<int64_t> live_before_;
  int64_t budget_ = kLeastBudget;
  std::vector<std::vector<int>> waves_;
  /// An upper bound on the arena's bytes in use during each wave.
  std::vector<int64_t> live_;
};

}  // namespace

std::vector<std::vector<int>> form_waves(const Graph& graph, const std::vector<FusedStep>& steps,
                                         const std::vector<int64_t>& workspace_bytes) {
  return WaveFormer(graph, steps, workspace_bytes).run();
}

}  // namespace tapeline
