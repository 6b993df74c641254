#pragma once

#include "framework/graph/backend.h"
#include "framework/planner/plan.h"

// The planner makes a back end of a device that has addresses and launches kernels one by one, as the CPU and CUDA do.
namespace tapeline {

/// What changes between the runs of a plan.
struct Bindings {
  /// The address of each buffer.
  std::span<void* const> buffers;
  std::span<const double> parameters;
  /// The launcher's workspace_bytes() in the arena.
  void* workspace = nullptr;

  void* address(const View& view) const {
    return static_cast<std::byte*>(buffers[view.buffer]) + view.layout.offset * size_of(view.layout.dtype);
  }
};

/// A step, made ready for its device. The step outlives it.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual int64_t workspace_bytes() const { return 0; }
  virtual void run(const Bindings& bindings) = 0;
};

/// Its calls take effect in their order; only `download` and `synchronize` have to wait for them.
class Runtime {
 public:
  virtual ~Runtime() = default;

  /// Aligned to 256 bytes. Throws SystemError where there is not enough.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release(void* memory) = 0;
  virtual void upload(void* target, std::span<const std::byte> source) = 0;
  virtual void download(std::span<std::byte> target, const void* source) = 0;
  virtual void fill(void* target, int64_t bytes, std::byte value) = 0;
  virtual void synchronize() {}

  /// As Backend::streams.
  virtual bool streams(const Op& op) const = 0;
  virtual std::unique_ptr<Launcher> prepare(const Step& step) = 0;
  /// Before the first launch of each run of a plan.
  virtual void begin_plan() {}
};

/// Fuses each graph into steps, and runs them in one arena.
std::unique_ptr<Backend> planned_backend(std::unique_ptr<Runtime> runtime);

}  // namespace tapeline
