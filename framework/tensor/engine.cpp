#include "framework/tensor/engine.h"

#include <tapeline/check.h>

#include <utility>

#include "framework/cpu/task_log.h"
#include "framework/tensor/op_scope.h"

namespace tapeline {
namespace {

/// A program that never reads a value still runs, in pieces of this many nodes.
constexpr size_t kMaxPendingNodes = 1 << 15;

std::mutex engines_mutex;
/// Whether this thread has recorded an op on shared memory since `evaluate_shared`.
thread_local bool touched_shared_memory = false;

/// Never destroyed, because static tensors may outlive any order of destruction.
std::vector<Engine*>& open_engines() {
  static auto* engines = new std::vector<Engine*>;
  return *engines;
}

void require_values(const Buffer& buffer) try {
  if (buffer.failure) std::rethrow_exception(buffer.failure);
} catch (const std::exception& cause) {
  fail("this tensor has no values, because the run that was to compute them failed: {}", cause.what());
}

}  // namespace

std::shared_ptr<Author>& Author::current() {
  thread_local auto author = std::make_shared<Author>();
  return author;
}

Engine& Engine::of(const Device& device) {
  const std::scoped_lock lock(engines_mutex);
  for (Engine* engine : open_engines()) {
    if (engine->device() == device) return *engine;
  }
  if (!device_types().has(device.type)) {
    fail<InputError>("this build of tapeline has no back end for the device '{}'", device.type);
  }
  const DeviceType& type = device_types().at(device.type);
  const DeviceStatus status = type.status();
  if (device.index < 0 || device.index >= status.count) {
    fail<InputError>("the device {} is not available: {}", to_string(device), status.description);
  }
  return *open_engines().emplace_back(new Engine(device, type.open(device.index)));
}

void require_device(const Device& device) { Engine::of(device); }

std::vector<DeviceStatus> device_statuses() {
  std::vector<DeviceStatus> statuses;
  for (const auto& entry : device_types().entries()) statuses.push_back(entry.second.status());
  return statuses;
}

void evaluate() {
  std::unique_lock lock(engines_mutex);
  const std::vector<Engine*> engines = open_engines();
  lock.unlock();
  std::exception_ptr first;
  for (Engine* engine : engines) {
    if (const std::exception_ptr failure = engine->evaluate(); !first) first = failure;
  }
  if (first) std::rethrow_exception(first);
}

void evaluate_shared() {
  if (std::exchange(touched_shared_memory, false)) evaluate();
}

void before_fork() {
  engines_mutex.lock();
  for (Engine* engine : open_engines()) engine->mutex_.lock();
}

void after_fork(bool is_child) {
  for (Engine* engine : open_engines()) {
    // A recursive mutex knows its owner by a thread id, which is another in the child.
    is_child ? void(std::construct_at(&engine->mutex_)) : engine->mutex_.unlock();
  }
  engines_mutex.unlock();
  if (is_child) cpu::forget_threads();
}

bool Engine::Pending::precedes(const Buffer& buffer, bool writes) const {
  const auto use = uses.find(&buffer);
  return use != uses.end() && (writes || use->second.writes) && !circumstances.inspect;
}

std::exception_ptr Engine::run_if(const std::function<bool(const Pending&)>& chosen) {
  TAPELINE_CHECK(!running_, "a kernel may not call ops or read Tensors");
  std::exception_ptr own_failure;
  pending_.remove_if([&](Pending& pending) {
    if (!chosen(pending)) return false;
    if (const std::exception_ptr failure = run(pending); pending.is_mine()) own_failure = failure;
    return true;
  });
  return own_failure;
}

Engine::Pending& Engine::own_pending() {
  const Settings settings = Settings::current();
  run_if([&](const Pending& pending) {
    return pending.is_mine() && (pending.settings != settings || pending.graph.nodes.size() >= kMaxPendingNodes);
  });
  const auto own = std::ranges::find_if(pending_, &Pending::is_mine);
  return own != pending_.end() ? *own : pending_.emplace_back(Pending{Author::current(), *Author::current(), settings});
}

Engine::Recorder::Recorder(Engine& engine) : engine_(engine), lock_(engine.mutex_), pending_(engine.own_pending()) {}

View Engine::Recorder::view(const Tensor& tensor, const Layout& layout, bool writes) {
  const std::shared_ptr<Buffer>& buffer = TensorState::of(tensor).storage->buffer;
  TAPELINE_CHECK(&buffer->engine == &engine_, "{}: its tensors are on two devices, {} and {}", OpScope::label().name,
                 to_string(engine_.device()), to_string(tensor.device()));
  const bool is_dry = pending_.circumstances.inspect != nullptr;
  if (!is_dry)
    engine_.run_if([&](const Pending& other) { return &other != &pending_ && other.precedes(*buffer, writes); });
  // Overwriting all of a failed tensor mends it.
  if (buffer->failure && writes && !is_dry && layout.covers(buffer->bytes)) buffer->failure = nullptr;
  require_values(*buffer);
  touched_shared_memory = touched_shared_memory || buffer->sharers > 0;
  const auto [use, is_new] = pending_.uses.try_emplace(buffer.get(), Pending::Use{int(pending_.buffers.size())});
  if (is_new) pending_.buffers.push_back(buffer);
  use->second.writes = use->second.writes || writes;
  return {use->second.slot, layout};
}

Expr Engine::Recorder::parameter(double value) {
  pending_.parameters.push_back(value);
  return ExprNode::source(Primitive::Parameter, static_cast<int>(pending_.parameters.size()) - 1);
}

// The graphs of threads that have ended run too, since they would keep their tensors alive for ever.
std::exception_ptr Engine::evaluate() {
  const std::scoped_lock lock(mutex_);
  return run_if([](const Pending& pending) { return pending.is_mine() || pending.author.expired(); });
}

std::exception_ptr Engine::run(Pending& pending) {
  Graph& graph = pending.graph;
  if (graph.nodes.empty()) return nullptr;
  ++runs_;
  for (const auto& buffer : pending.buffers) buffer->last_run = runs_;
  // A graph that is replayed has them already.
  for (const auto& buffer : std::span(pending.buffers).subspan(graph.buffers.size()))
    graph.buffers.push_back({buffer->bytes, !buffer->memory && !buffer->held});
  Failures failures(graph.nodes.size());
  running_ = true;
  try {
    compile_and_run(pending, failures);
  } catch (...) {
    failures.assign(graph.nodes.size(), std::current_exception());
  }
  running_ = false;

  const auto first = std::ranges::find_if(failures, [](const auto& failure) { return failure != nullptr; });
  if (first == failures.end()) return nullptr;
  if (pending.circumstances.inspect) return *first;
  const Failures of_buffers = graph.spread(failures);
  for (size_t slot = 0; slot < of_buffers.size(); ++slot) pending.buffers[slot]->failure = of_buffers[slot];
  return *first;
}

void Engine::compile_and_run(Pending& pending, Failures& failures) {
  const auto& [trace, mode, inspect, cost, keeps_uploads] = pending.circumstances;
  const Settings& wanted = pending.settings;
  const bool fused = wanted.fused && (trace == nullptr || mode != Trace::Mode::FindNonFinite);
  const EngineSettings settings({fused, wanted.emulate_precision_casts}, wanted.deterministic, wanted.portable_bits);
  if (!pending.executable) pending.executable = executable_for(pending.graph);
  Executable& executable = *pending.executable;
  if (trace != nullptr) {
    const TraceReport report = executable.describe();
    trace->kernels.insert(trace->kernels.end(), report.kernels.begin(), report.kernels.end());
    trace->arena_bytes = std::max(trace->arena_bytes, report.arena_bytes);
    if (inspect) inspect(pending.graph, pending.buffers);
    if (cost != nullptr) (*cost += executable.cost()).submissions += pending.parameters.empty() ? 0 : 1;
    if (mode == Trace::Mode::PlanOnly) return;
  }
  std::vector<std::unique_ptr<DeviceMemory>*> buffers;
  for (const auto& buffer : pending.buffers) buffers.push_back(&buffer->memory);
  executable.run({pending.graph, buffers, pending.parameters, failures, trace, mode});
}

std::shared_ptr<Executable> Engine::executable_for(const Graph& graph) {
  CachedPlan wanted{graph.structure(), Settings::current(), instruction_set()};
  const auto cached = std::ranges::find_if(plans_, [&](const CachedPlan& plan) {
    return plan.settings == wanted.settings && plan.instruction_set == wanted.instruction_set &&
           plan.structure == wanted.structure;
  });
  if (cached != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, cached);
  } else {
    wanted.executable = backend_->compile(graph, fusion());
    if (plans_.size() == kMaxCachedPlans) plans_.pop_back();
    plans_.push_front(std::move(wanted));
  }
  return plans_.front().executable;
}

void Engine::upload(Buffer& buffer, std::span<const std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  buffer.memory = backend_->upload(bytes);
  if (Cost* cost = Author::current()->cost)
    cost->submissions += bytes.empty() || Author::current()->keeps_uploads ? 0 : 1;
}

void Engine::settle(const Buffer& buffer) {
  const std::scoped_lock lock(mutex_);
  const auto own_failure = run_if([&](const Pending& pending) { return pending.precedes(buffer, true); });
  if (own_failure && buffer.failure) std::rethrow_exception(buffer.failure);
  require_values(buffer);
}

void Engine::download(std::span<std::byte> bytes, const Buffer& buffer, int64_t byte_offset) {
  const std::scoped_lock lock(mutex_);
  for (Pending& pending : pending_) pending.is_unseen = pending.is_unseen && !pending.is_mine();
  const auto own_failure = run_if([&](const Pending& pending) { return pending.precedes(buffer, false); });
  if (own_failure && buffer.failure) std::rethrow_exception(buffer.failure);
  require_values(buffer);
  if (Cost* cost = Author::current()->cost) {
    ++cost->submissions;
    // A dry run leaves its graph pending, where a real one would run it now.
    const bool is_pending = std::ranges::any_of(pending_, [&](const Pending& each) {
      return each.is_mine() && each.uses.contains(&buffer) && each.uses.at(&buffer).writes;
    });
    const bool is_latest = (buffer.last_run == runs_ || !runs_ahead()) && std::exchange(awaited_, runs_) != runs_;
    if (device_ != Device{} && (is_pending || is_latest)) ++cost->waits;
  }
  if (!buffer.memory) {  // It was only planned.
    std::ranges::fill(bytes, std::byte{0});
  } else if (!bytes.empty()) {
    backend_->download(bytes, *buffer.memory, byte_offset);
  }
}

}  // namespace tapeline
