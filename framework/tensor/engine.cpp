#include "framework/tensor/engine.h"

#include <utility>

#include "framework/base/check.h"

namespace tapeline {
namespace {

/// A program that never reads a value still runs, in pieces of this many nodes.
constexpr size_t kMaxPendingNodes = 1 << 15;

struct OpenEngines {
  std::mutex mutex;
  std::vector<Engine*> engines;
};

/// Never destroyed, because static tensors may outlive any order of destruction.
OpenEngines& open_engines() {
  static auto* instance = new OpenEngines;
  return *instance;
}

void require_values(const Buffer& buffer) {
  TAPELINE_CHECK(!buffer.lost, "this tensor has no values, because the run that was to compute them failed");
}

}  // namespace

Buffer::~Buffer() {
  if (data != nullptr) engine.pool().give_back(data, bytes);
}

Engine::Engine(Device device, std::unique_ptr<Backend> backend)
    : device_(std::move(device)), backend_(std::move(backend)), pool_(*backend_), executor_(*backend_, pool_) {}

Engine& Engine::of(const Device& device) {
  OpenEngines& open = open_engines();
  const std::scoped_lock lock(open.mutex);
  for (Engine* engine : open.engines) {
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
  return *open.engines.emplace_back(new Engine(device, type.open(device.index)));
}

void Engine::evaluate_all() {
  std::unique_lock lock(open_engines().mutex);
  const std::vector<Engine*> engines = open_engines().engines;
  lock.unlock();
  for (Engine* engine : engines) engine->evaluate();
}

View Engine::view(const std::shared_ptr<Buffer>& buffer, const Layout& layout) {
  TAPELINE_CHECK(!running_, "a kernel may not call ops");
  require_values(*buffer);
  if (buffer->slot < 0) {
    buffer->slot = static_cast<int>(buffers_.size());
    buffers_.push_back(buffer);
  }
  return {buffer->slot, layout};
}

Expr Engine::parameter(double value) {
  parameters_.push_back(value);
  return ExprNode::source(Primitive::Parameter, static_cast<int>(parameters_.size()) - 1);
}

void Engine::add(Node node) {
  nodes_.push_back(std::move(node));
  if (nodes_.size() >= kMaxPendingNodes) evaluate();
}

void Engine::evaluate() {
  const auto held = lock();
  TAPELINE_CHECK(!running_, "a kernel may not read Tensors");
  Graph graph{std::exchange(nodes_, {})};
  const auto buffers = std::exchange(buffers_, {});
  const auto parameters = std::exchange(parameters_, {});
  nodes_.reserve(graph.nodes.size());
  for (const auto& buffer : buffers) {
    buffer->slot = -1;
    graph.buffers.push_back({buffer->bytes, buffer->data == nullptr && !buffer->held});
  }
  if (graph.nodes.empty()) return;

  std::vector<Buffer*> results;
  for (size_t slot = 0; slot < buffers.size(); ++slot) {
    if (buffers[slot]->data == nullptr && !graph.buffers[slot].temporary) results.push_back(buffers[slot].get());
  }
  running_ = true;
  try {
    for (Buffer* result : results) result->data = pool_.take(result->bytes);
    std::vector<void*> addresses;
    addresses.reserve(buffers.size());
    for (const auto& buffer : buffers) addresses.push_back(buffer->data);
    executor_.run(std::move(graph), std::move(addresses), parameters);
  } catch (...) {
    running_ = false;
    for (Buffer* result : results) result->lost = true;
    throw;
  }
  running_ = false;
}

void Engine::upload(Buffer& buffer, std::span<const std::byte> bytes) {
  const auto held = lock();
  buffer.data = pool_.take(buffer.bytes);
  if (!bytes.empty()) backend_->upload(buffer.data, bytes);
}

void Engine::download(std::span<std::byte> bytes, const Buffer& buffer, int64_t byte_offset) {
  const auto held = lock();
  if (buffer.slot >= 0) evaluate();
  require_values(buffer);
  if (!bytes.empty()) backend_->download(bytes, static_cast<const std::byte*>(buffer.data) + byte_offset);
}

}  // namespace tapeline
