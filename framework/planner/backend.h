#pragma once

#include <tapeline/device.h>
#include <tapeline/registry.h>

#include <functional>
#include <memory>
#include <span>

#include "framework/planner/plan.h"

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

/// One device. Its calls take effect in their order; only `download` and `synchronize` have to wait for them.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Aligned to 256 bytes. Throws SystemError where there is not enough.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release(void* memory) = 0;
  virtual void upload(void* target, std::span<const std::byte> source) = 0;
  virtual void download(std::span<std::byte> target, const void* source) = 0;
  virtual void fill(void* target, int64_t bytes, std::byte value) = 0;
  virtual void synchronize() {}

  /// Whether the device has a kernel for the op that reads and writes through fused expressions.
  virtual bool streams(const Op& op) const = 0;
  virtual std::unique_ptr<Launcher> prepare(const Step& step) = 0;
  /// Before the first launch of each run of a plan.
  virtual void begin_plan(std::span<const double> /*parameters*/) {}
};

struct DeviceType {
  /// Does not throw.
  std::function<DeviceStatus()> status;
  std::function<std::unique_ptr<Backend>(int index)> open;
};

/// Back ends add themselves as the library loads.
Registry<DeviceType>& device_types();

/// Calls the kernel that the step's op brings for a device type, as custom ops do.
std::unique_ptr<Launcher> prepare_opaque_kernel(const Step& step, const std::string& device_type, void* stream);

}  // namespace tapeline
