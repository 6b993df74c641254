#pragma once

#include <atomic>
#include <mutex>

#include "framework/planner/backend.h"
#include "framework/planner/executor.h"

namespace tapeline {

class Engine;

/// A tensor's memory, which may not exist until the pending graph runs.
struct Buffer {
  Buffer(Engine& owner, int64_t size) : engine(owner), bytes(size) {}
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  Engine& engine;
  const int64_t bytes;
  void* data = nullptr;
  /// Its number in the pending graph, or -1.
  int slot = -1;
  /// Whether a Tensor still refers to it.
  std::atomic<bool> held = true;
  /// The run that was to compute it threw.
  bool lost = false;
};

/// One device's pending graph. Threads share it, under `lock`.
class Engine {
 public:
  /// Opens the device on first use.
  static Engine& of(const Device& device);
  static void evaluate_all();

  const Device& device() const { return device_; }
  Backend& backend() { return *backend_; }
  MemoryPool& pool() { return pool_; }

  /// To be held from the first `view` or `parameter` of a node until it is added.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }
  View view(const std::shared_ptr<Buffer>& buffer, const Layout& layout);
  /// A number that the plan takes as an input.
  Expr parameter(double value);
  void add(Node node);

  void evaluate();
  void upload(Buffer& buffer, std::span<const std::byte> bytes);
  /// Runs the graph first, if that could change the buffer.
  void download(std::span<std::byte> bytes, const Buffer& buffer, int64_t byte_offset);

 private:
  Engine(Device device, std::unique_ptr<Backend> backend);

  Device device_;
  std::unique_ptr<Backend> backend_;
  MemoryPool pool_;
  Executor executor_;
  std::recursive_mutex mutex_;
  std::vector<Node> nodes_;
  std::vector<std::shared_ptr<Buffer>> buffers_;
  std::vector<double> parameters_;
  bool running_ = false;
};

}  // namespace tapeline
