#include "framework/planner/executor.h"

#include <chrono>
#include <cmath>
#include <cstring>

#include "framework/graph/settings.h"

namespace tapeline {
namespace {

std::atomic<int64_t> plan_count = 0;

template <class Stored>
Stored element(const std::vector<std::byte>& bytes, int64_t offset) {
  Stored value;
  std::memcpy(&value, bytes.data() + offset * sizeof(Stored), sizeof(Stored));
  return value;
}

double floating_element(const std::vector<std::byte>& bytes, int64_t offset, DType dtype) {
  if (dtype == DType::Float16) return numeric::from_float16(element<uint16_t>(bytes, offset));
  if (dtype == DType::BFloat16) return numeric::from_bfloat16(element<uint16_t>(bytes, offset));
  return dtype == DType::Float32 ? element<float>(bytes, offset) : element<double>(bytes, offset);
}

}  // namespace

int64_t Executor::plans_made() { return plan_count; }

void Executor::run(Graph graph, std::vector<void*> addresses, std::span<const double> parameters) {
  const StandardFloatScope float_scope;
  TraceReport* trace = settings().trace;
  const auto traces = [&](Trace::Mode mode) { return trace != nullptr && settings().trace_mode == mode; };
  const std::vector<BufferInfo> buffers = graph.buffers;
  const Plan& plan =
      find_or_make_plan(std::move(graph), traces(Trace::Mode::FindNonFinite) ? FusionOptions{false} : fusion());
  if (trace != nullptr) {
    trace->arena_bytes = std::max(trace->arena_bytes, plan.arena_bytes);
    for (const Step& step : plan.steps) trace->kernels.push_back(step.report);
  }
  if (traces(Trace::Mode::PlanOnly)) return;

  reserve_arena(plan.arena_bytes);
  for (size_t buffer = 0; buffer < addresses.size(); ++buffer) {
    if (plan.block_of[buffer] >= 0) addresses[buffer] = arena_ + plan.blocks[plan.block_of[buffer]].offset;
  }
  const bool poison = settings().poison_arena;
  if (poison) backend_.fill(arena_, plan.arena_bytes, std::byte{0xFF});
  backend_.begin_plan(parameters);
  for (int index = 0; index < plan.steps.size(); ++index) {
    const Step& step = plan.steps[index];
    const Bindings bindings{addresses, parameters, arena_ + plan.blocks[index].offset};
    const auto start = std::chrono::steady_clock::now();
    plan.launchers[index]->run(bindings);
    if (traces(Trace::Mode::Profile)) {
      backend_.synchronize();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      trace->kernels[trace->kernels.size() - plan.steps.size() + index].seconds = taken.count();
    }
    if (traces(Trace::Mode::FindNonFinite) && !trace->first_non_finite && wrote_non_finite(step, buffers, bindings)) {
      trace->first_non_finite = step.report.ops.back();
    }
    if (poison) poison_blocks_that_end(plan, index);
  }
}

Executor::Plan& Executor::find_or_make_plan(Graph graph, FusionOptions options) {
  const auto hash = graph.structure_hash();
  const uint64_t switches =
      (options.enabled ? 1U : 0U) | (options.emulate_precision_casts ? 2U : 0U) | (deterministic() ? 4U : 0U);
  Plan plan{{hash[0], hash[1], switches}};
  const auto cached = std::ranges::find(plans_, plan.key, &Plan::key);
  if (cached != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, cached);
    return plans_.front();
  }

  remove_dead_nodes(graph);
  if (options.enabled) {
    push_casts_into_parts(graph);
    inline_maps(graph, options.emulate_precision_casts);
  }
  plan.steps = schedule(graph, options.enabled);
  for (const Step& step : plan.steps) plan.launchers.push_back(backend_.prepare(step));
  plan_memory(plan, graph);
  ++plan_count;
  if (plans_.size() == kMaxCachedPlans) plans_.pop_back();
  return plans_.emplace_front(std::move(plan));
}

void Executor::plan_memory(Plan& plan, const Graph& graph) {
  const int step_count = static_cast<int>(plan.steps.size());
  for (int step = 0; step < step_count; ++step) {
    plan.blocks.push_back({plan.launchers[step]->workspace_bytes(), step, step});
  }
  plan.block_of.assign(graph.buffers.size(), -1);
  for (int step = 0; step < step_count; ++step) {
    for (const auto* views : {&plan.steps[step].writes, &plan.steps[step].reads}) {
      for (const View& view : *views) {
        if (!graph.buffers[view.buffer].temporary) continue;
        int& block = plan.block_of[view.buffer];
        if (block < 0) {
          block = static_cast<int>(plan.blocks.size());
          plan.blocks.push_back({graph.buffers[view.buffer].bytes, step});
        }
        plan.blocks[block].last_step = step;
      }
    }
  }
  plan.arena_bytes = place_blocks(plan.blocks);
}

void Executor::reserve_arena(int64_t bytes) {
  if (bytes <= arena_bytes_) return;
  if (arena_ != nullptr) backend_.release(arena_);
  arena_ = nullptr;
  arena_bytes_ = 0;
  pool_.trim();
  arena_ = static_cast<std::byte*>(backend_.allocate(bytes));
  arena_bytes_ = bytes;
}

// All bits set is a NaN in every floating-point dtype.
void Executor::poison_blocks_that_end(const Plan& plan, int step) {
  for (const ArenaBlock& block : plan.blocks) {
    if (block.last_step == step) backend_.fill(arena_ + block.offset, block.bytes, std::byte{0xFF});
  }
}

bool Executor::wrote_non_finite(const Step& step, const std::vector<BufferInfo>& buffers, const Bindings& bindings) {
  for (const View& view : step.writes) {
    const Layout& layout = view.layout;
    if (!is_floating(layout.dtype)) continue;
    std::vector<std::byte> bytes(buffers[view.buffer].bytes);
    backend_.download(bytes, bindings.buffers[view.buffer]);
    for (int64_t index = 0, count = layout.shape.product(); index < count; ++index) {
      if (!std::isfinite(floating_element(bytes, layout.offset_of(index), layout.dtype))) return true;
    }
  }
  return false;
}

}  // namespace tapeline
