#pragma once

#include <tapeline/backend.h>

#include <set>

namespace tapeline {

/// The device type "outside", which the library does not know. It needs only the Backend seam, and hands its graphs to
/// the CPU.
class OutsideBackend : public Backend {
 public:
  static Device device() {
    if (!device_types().has("outside")) {
      const auto status = [] { return DeviceStatus{"outside", 1}; };
      device_types().add("outside", {status, [](int) { return std::make_unique<OutsideBackend>(); }});
    }
    return {"outside"};
  }

  /// The ops whose kernels were in the graphs that it compiled, and the number of those graphs.
  static inline std::set<std::string> kernels;
  static inline int64_t compilations = 0;

  std::unique_ptr<DeviceMemory> upload(std::span<const std::byte> bytes) override { return cpu_->upload(bytes); }
  void download(std::span<std::byte> bytes, const DeviceMemory& memory, int64_t byte_offset) override {
    cpu_->download(bytes, memory, byte_offset);
  }
  bool streams(const Op& op) const override { return cpu_->streams(op); }

  std::unique_ptr<Executable> compile(Graph graph, const FusionOptions& options) override {
    ++compilations;
    for (const Node& node : graph.nodes) {
      if (node.op != nullptr) kernels.insert(node.op->name());
    }
    return cpu_->compile(std::move(graph), options);
  }

 private:
  std::unique_ptr<Backend> cpu_ = device_types().at("cpu").open(0);
};

}  // namespace tapeline
