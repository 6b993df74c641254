// The gradient of a cat is read in slices of its channels, some at once and some much later. So a kernel stores each
// slice in a buffer of its own, which is dense to read and is freed when its readers are done.

#include <map>

#include "framework/fusion/passes.h"

namespace tapeline {
namespace {

/// Narrower slices would be copied value by value.
constexpr int64_t kMinPartChannels = 8;

/// The buffer's views in all of a step's programs.
void collect_loads(FusedStep& step, int buffer, std::vector<View*>& views) {
  const auto collect = [&](std::vector<View>& loads) {
    for (View& view : loads) {
      if (view.buffer == buffer) views.push_back(&view);
    }
  };
  collect(step.reads);
  collect(step.program.loads);
  for (KernelOperand& operand : step.inputs) collect(operand.program.loads);
  for (KernelOperand& operand : step.outputs) collect(operand.program.loads);
}

void split(Graph& graph, FusedStep& writer, KernelOperand& output, const std::vector<View*>& loads) {
  const int64_t channels = output.shape.back(), pixels = output.shape.product() / channels;
  const Layout whole = Layout::dense({pixels, channels}, output.dtype);
  std::map<int64_t, int64_t> widths;
  for (const View* load : loads) {
    const int64_t first = load->layout.offset, width = load->layout.shape.product() / pixels;
    if (width < kMinPartChannels || first + width > channels || widths.emplace(first, width).first->second != width ||
        load->layout != whole.sliced(1, first, width).collapsed()) {
      return;
    }
  }
  int64_t end = 0;
  for (const auto& [first, width] : widths) end = first == end ? end + width : -1;
  if (end != channels || widths.size() < 2) return;

  std::erase(writer.writes, *output.plain());
  std::map<int64_t, View> parts;
  for (const auto& [first, width] : widths) {
    parts[first] = {static_cast<int>(graph.buffers.size()), Layout::dense({pixels * width}, output.dtype)};
    graph.buffers.push_back({pixels * width * size_of(output.dtype), true});
    output.parts.push_back(parts[first]);
    writer.writes.push_back(parts[first]);
  }
  for (View* load : loads) *load = parts[load->layout.offset];
}

}  // namespace

void store_channels_apart(Graph& graph, std::vector<FusedStep>& steps) {
  std::vector<std::vector<FusedStep*>> readers(graph.buffers.size());
  std::vector<int> writers(graph.buffers.size());
  for (FusedStep& step : steps) {
    for (const View& view : step.reads) {
      if (readers[view.buffer].empty() || readers[view.buffer].back() != &step) readers[view.buffer].push_back(&step);
    }
    for (const View& view : step.writes) ++writers[view.buffer];
  }
  for (FusedStep& step : steps) {
    for (KernelOperand& output : step.outputs) {
      const View* view = output.plain();
      if (view == nullptr || !graph.nodes[step.node].streams || output.program.wide || !is_floating(output.dtype) ||
          output.shape.size() < 2 || !graph.buffers[view->buffer].temporary || writers[view->buffer] > 1 ||
          !view->layout.covers(graph.buffers[view->buffer].bytes)) {
        continue;
      }
      std::vector<View*> loads;
      for (FusedStep* reader : readers[view->buffer]) collect_loads(*reader, view->buffer, loads);
      split(graph, step, output, loads);
    }
  }
}

}  // namespace tapeline
