// A kernel's input that is put together from parts, or enlarged, costs more to store and load than to compute again.
// So the steps that write it move into the kernels that read it.

#include "framework/fusion/passes.h"

namespace tapeline {
namespace {

/// A convolution and its gradient.
constexpr size_t kMaxReaders = 2;

bool touches(const std::vector<View>& views, int buffer) {
  return std::ranges::count(views, buffer, &View::buffer) > 0;
}

/// The one input through which a step reads the buffer, if it reads it whole and plainly.
KernelOperand* reading_operand(const Graph& graph, FusedStep& step, int buffer) {
  if (step.op == nullptr || !graph.nodes[step.node].streams ||
      std::ranges::count(step.reads, buffer, &View::buffer) > 1)
    return nullptr;
  const auto operand = std::ranges::find_if(step.inputs, [&](const KernelOperand& input) {
    const View* view = input.plain();
    return view != nullptr && view->buffer == buffer && view->layout.covers(graph.buffers[buffer].bytes) &&
           input.shape.size() > 1 && is_floating(input.dtype) && !input.program.wide;
  });
  return operand == step.inputs.end() ? nullptr : &*operand;
}

/// Whether the step does nothing but write some channels of all of the operand's pixels, in their order.
bool writes_channels(const FusedStep& step, const KernelOperand& operand) {
  const Program& program = step.op != nullptr ? step.outputs[0].program : step.program;
  if (step.writes.size() != 1 || program.stores.size() != 1 || program.wide) return false;
  const Layout& target = step.writes[0].layout;
  const int64_t channels = operand.shape.back(), pixels = operand.shape.product() / channels;
  const int64_t own = program.count / pixels;
  if (own == 0 || target.offset + own > channels || (step.op != nullptr && step.outputs[0].shape.back() != own))
    return false;
  return target == Layout::dense({pixels, channels}, operand.dtype).sliced(1, target.offset, own).collapsed();
}

void attach(FusedStep& reader, KernelOperand& operand, const FusedStep& producer) {
  operand.producers.push_back(producer);
  reader.reads.insert(reader.reads.end(), producer.reads.begin(), producer.reads.end());
  reader.report.bytes_read += producer.report.bytes_read - producer.report.bytes_written;
  reader.report.ops.insert(reader.report.ops.begin(), producer.report.ops.begin(), producer.report.ops.end());
}

}  // namespace

void move_producers_into_readers(const Graph& graph, std::vector<FusedStep>& steps,
                                 const std::function<bool(const FusedStep&)>& can_produce) {
  std::vector<std::vector<int>> writers(graph.buffers.size()), readers(graph.buffers.size());
  for (int index = 0; index < steps.size(); ++index) {
    for (const View& view : steps[index].writes) writers[view.buffer].push_back(index);
    for (const View& view : steps[index].reads) readers[view.buffer].push_back(index);
  }
  for (int buffer = 0; buffer < graph.buffers.size(); ++buffer) {
    const std::vector<int>&parts = writers[buffer], &users = readers[buffer];
    if (!graph.buffers[buffer].temporary || parts.empty() || users.empty() || users.size() > kMaxReaders ||
        parts.back() >= users.front() || (parts.size() == 1 && steps[parts[0]].op == nullptr)) {
      continue;
    }
    const auto can_move = [&](int part, int user) {
      const KernelOperand* operand = reading_operand(graph, steps[user], buffer);
      const auto changes_input = [&](const FusedStep& later) {
        return std::ranges::any_of(steps[part].reads,
                                   [&](const View& view) { return touches(later.writes, view.buffer); });
      };
      return operand != nullptr && can_produce(steps[part]) && writes_channels(steps[part], *operand) &&
             std::none_of(steps.begin() + part + 1, steps.begin() + user + 1, changes_input);
    };
    const auto suits = [&](int user) {
      return std::ranges::all_of(parts, [&](int part) { return can_move(part, user); });
    };
    if (!std::ranges::all_of(users, suits)) continue;
    for (const int user : users) {
      KernelOperand& operand = *reading_operand(graph, steps[user], buffer);
      std::erase_if(steps[user].reads, [&](const View& view) { return view.buffer == buffer; });
      for (const int part : parts) attach(steps[user], operand, steps[part]);
    }
    for (const int part : parts) steps[part] = {};
  }
  std::erase_if(steps, [](const FusedStep& step) { return step.report.ops.empty(); });
}

}  // namespace tapeline
