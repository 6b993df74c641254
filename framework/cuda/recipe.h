#pragma once

#include "framework/cuda/gpu.h"

namespace tapeline::cuda {

/// Where a view starts. Unlike Bindings::address, it knows the views of a workspace.
void* address_of(const View& view, const Bindings& bindings);

/// What one step puts on the stream: generated kernels, uploads and library calls, over one workspace in the arena.
class Recipe : public Launcher {
 public:
  using Action = std::function<void(const Bindings&)>;

  explicit Recipe(Gpu& gpu) : gpu_(gpu) {}

  Gpu& gpu() const { return gpu_; }
  void add(Action action) { actions_.push_back(std::move(action)); }
  /// Room in the workspace for a dense layout, aligned to 256 bytes.
  View reserve(Layout layout);
  View reserve(int64_t count, DType dtype) { return reserve(Layout::dense({count}, dtype)); }
  /// Constants, which are uploaded to the workspace in each run.
  View upload(std::vector<std::byte> bytes);

  /// For libraries, which take bare memory: an operand in a dense layout of its shape. That is the operand's own
  /// memory where it can be, and else a kernel copies between the two, through whatever was fused in.
  View stage_input(const KernelOperand& operand, const Layout& layout);
  /// `add_writer` adds the action that fills the view.
  void stage_output(const KernelOperand& operand, const Layout& layout,
                    const std::function<void(const View&)>& add_writer);

  int64_t workspace_bytes() const override { return workspace_bytes_; }
  void run(const Bindings& bindings) override {
    for (const Action& action : actions_) action(bindings);
  }

 private:
  Gpu& gpu_;
  std::vector<Action> actions_;
  int64_t workspace_bytes_ = 0;
};

/// A built-in kernel.
using RecipeWriter = void (*)(Recipe&, const Step&);

void add_program(Recipe& recipe, const Program& program);

}  // namespace tapeline::cuda
