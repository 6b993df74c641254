#pragma once

#include <tapeline/op.h>

#include <set>

#include "framework/planner/backend.h"

namespace tapeline {

/// The device type "outside", which the library does not know. It hands its work to the CPU.
class OutsideBackend : public Backend {
 public:
  static Device device() {
    if (!device_types().has("outside")) {
      device_types().add("outside", {[] {
                                       return DeviceStatus{"outside", 1};
                                     },
                                     [](int) { return std::make_unique<OutsideBackend>(); }});
    }
    return {"outside"};
  }

  /// The ops whose kernels it has prepared.
  static inline std::set<std::string> kernels;

  void* allocate(int64_t bytes) override { return cpu_->allocate(bytes); }
  void release(void* memory) override { cpu_->release(memory); }
  void upload(void* target, std::span<const std::byte> source) override { cpu_->upload(target, source); }
  void download(std::span<std::byte> target, const void* source) override { cpu_->download(target, source); }
  void fill(void* target, int64_t bytes, std::byte value) override { cpu_->fill(target, bytes, value); }
  bool streams(const Op& op) const override { return cpu_->streams(op); }
  void begin_plan(std::span<const double> parameters) override { cpu_->begin_plan(parameters); }

  std::unique_ptr<Launcher> prepare(const Step& step) override {
    if (step.op == nullptr) return cpu_->prepare(step);
    kernels.insert(step.op->name());
    return streams(*step.op) ? cpu_->prepare(step) : prepare_opaque_kernel(step, "outside", nullptr);
  }

 private:
  std::unique_ptr<Backend> cpu_ = device_types().at("cpu").open(0);
};

}  // namespace tapeline
