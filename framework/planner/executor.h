#pragma once

#include <list>

#include "framework/planner/memory_planner.h"
#include "framework/planner/memory_pool.h"

namespace tapeline {

/// Plans graphs, keeps the latest plans, and runs them in one arena.
class Executor {
 public:
  static constexpr size_t kMaxCachedPlans = 32;

  Executor(Backend& backend, MemoryPool& pool) : backend_(backend), pool_(pool) {}

  /// `addresses` has one entry for each buffer; those of temporary ones are filled in here.
  void run(Graph graph, std::vector<void*> addresses, std::span<const double> parameters);

  /// Over all devices, since the process began.
  static int64_t plans_made();

 private:
  struct Plan {
    std::array<uint64_t, 3> key;
    std::vector<Step> steps;
    std::vector<std::unique_ptr<Launcher>> launchers;
    /// Each step's workspace, and then the temporary buffers.
    std::vector<ArenaBlock> blocks;
    /// For each buffer its block, or -1.
    std::vector<int> block_of;
    int64_t arena_bytes = 0;
  };

  Plan& find_or_make_plan(Graph graph, FusionOptions options);
  void plan_memory(Plan& plan, const Graph& graph);
  void reserve_arena(int64_t bytes);
  void poison_blocks_that_end(const Plan& plan, int step);
  bool wrote_non_finite(const Step& step, const std::vector<BufferInfo>& buffers, const Bindings& bindings);

  Backend& backend_;
  MemoryPool& pool_;
  /// The most recently used first.
  std::list<Plan> plans_;
  std::byte* arena_ = nullptr;
  int64_t arena_bytes_ = 0;
};

}  // namespace tapeline
