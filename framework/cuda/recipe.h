#pragma once

#include <deque>

#include "framework/cuda/launch.h"

namespace tapeline::cuda {

/// Where a view starts. Unlike Bindings::address, it knows the views of a workspace.
void* address_of(const View& view, const Bindings& bindings);
/// What reading or writing it once moves.
inline int64_t bytes_of(const View& view) { return view.layout.distinct_count() * size_of(view.layout.dtype); }

/// What one step puts on the stream: generated kernels and library calls, over one workspace in the arena.
class Recipe : public Launcher {
 public:
  using Action = std::function<void(const Bindings&)>;

  explicit Recipe(Gpu& gpu) : gpu_(gpu) {}

  Gpu& gpu() const { return gpu_; }
  /// An action may be captured in a graph, so it only launches, and what it launches depends on addresses alone.
  void add(Action action, const Cost& cost = {}) {
    actions_.push_back(std::move(action));
    cost_ += cost;
  }
  void add_launch(Launch launch, int64_t bytes_moved);
  std::deque<Launch>& launches() { return launches_; }
  /// Whether it does nothing but launches that can share their grids.
  bool shares_grids() const {
    return launches_.size() == actions_.size() && std::ranges::all_of(launches_, &Launch::shares_grid);
  }
  /// Room in the workspace for a dense layout, aligned to 256 bytes.
  View reserve(Layout layout);
  View reserve(int64_t count, DType dtype) { return reserve(Layout::dense({count}, dtype)); }
  /// Constants, which stay on the device for as long as the recipe lasts.
  View upload(std::span<const std::byte> bytes);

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
  Cost cost(const FusedStep& /*step*/) const override { return cost_; }

 private:
  Gpu& gpu_;
  std::vector<Action> actions_;
  std::deque<Launch> launches_;
  std::vector<std::shared_ptr<void>> constants_;
  int64_t workspace_bytes_ = 0;
  Cost cost_;
};

/// A built-in kernel.
using RecipeWriter = void (*)(Recipe&, const FusedStep&);

void add_program(Recipe& recipe, const Program& program);

}  // namespace tapeline::cuda
