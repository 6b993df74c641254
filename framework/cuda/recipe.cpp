#include "framework/cuda/recipe.h"

#include "framework/cuda/kernel.h"

namespace tapeline::cuda {
namespace {

constexpr int kWorkspace = -1;
/// Libraries choose their kernels by alignment, so all that they get has the same.
constexpr int64_t kAlignment = 256;

/// The operand's memory, if nothing is fused in and it has this layout.
const View* own_memory(const Program& program, const Layout& layout) {
  if (program.formula.code().size() != 1 || program.loads.size() + program.stores.size() != 1) return nullptr;
  const View& view = program.loads.empty() ? program.stores[0].target : program.loads[0];
  Layout wanted = layout.collapsed();
  wanted.offset = view.layout.offset;
  return view.layout == wanted && wanted.offset * size_of(wanted.dtype) % kAlignment == 0 ? &view : nullptr;
}

}  // namespace

void* address_of(const View& view, const Bindings& bindings) {
  if (view.buffer != kWorkspace) return bindings.address(view);
  return static_cast<std::byte*>(bindings.workspace) + view.layout.offset * size_of(view.layout.dtype);
}

View Recipe::reserve(Layout layout) {
  layout.offset = workspace_bytes_ / size_of(layout.dtype);
  workspace_bytes_ += round_up(layout.shape.product() * size_of(layout.dtype), kAlignment);
  return {kWorkspace, layout.collapsed()};
}

View Recipe::upload(std::vector<std::byte> bytes) {
  const View view = reserve(std::ssize(bytes), DType::UInt8);
  add([this, view, bytes = std::move(bytes)](const Bindings& bindings) {
    gpu_.upload(address_of(view, bindings), bytes);
  });
  return view;
}

View Recipe::stage_input(const KernelOperand& operand, const Layout& layout) {
  if (const View* own = own_memory(operand.program, layout)) return *own;
  Program program = operand.program;
  program.stores.push_back({program.result, reserve(layout)});
  add_program(*this, program);
  return program.stores.back().target;
}

void Recipe::stage_output(const KernelOperand& operand, const Layout& layout,
                          const std::function<void(const View&)>& add_writer) {
  if (operand.program.stores.empty()) return;
  if (const View* own = own_memory(operand.program, layout)) return add_writer(*own);
  const View staged = reserve(layout);
  add_writer(staged);
  Kernel kernel(*this, "map", operand.program.wide);
  const std::string incoming = "const T incoming = " + kernel.load(staged) + ";\n";
  kernel.launch_over(operand.program.count, incoming + kernel.statements(operand.program));
}

}  // namespace tapeline::cuda
