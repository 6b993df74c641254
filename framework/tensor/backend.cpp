#include "framework/planner/backend.h"

#include <tapeline/op.h>

#include <charconv>

#include "framework/base/check.h"
#include "framework/tensor/engine.h"

namespace tapeline {
namespace {

class OpaqueLauncher : public Launcher {
 public:
  OpaqueLauncher(const Step& step, const std::string& device_type, void* stream)
      : step_(step), kernel_(step.op->definition().kernels.at(device_type)), stream_(stream) {}

  void run(const Bindings& bindings) override {
    const auto bind = [&](const std::vector<KernelOperand>& operands) {
      std::vector<TensorData> tensors;
      tensors.reserve(operands.size());
      for (const KernelOperand& operand : operands) {
        tensors.push_back({bindings.address(*operand.plain()), operand.shape, operand.dtype});
      }
      return tensors;
    };
    kernel_({bind(step_.inputs), bind(step_.outputs), step_.options, stream_});
  }

 private:
  const Step& step_;
  std::function<void(const KernelCall&)> kernel_;
  void* stream_;
};

}  // namespace

Registry<DeviceType>& device_types() {
  static Registry<DeviceType> registry("device type");
  return registry;
}

std::unique_ptr<Launcher> prepare_opaque_kernel(const Step& step, const std::string& device_type, void* stream) {
  return std::make_unique<OpaqueLauncher>(step, device_type, stream);
}

Device Device::parse(std::string_view text) {
  const size_t colon = text.find(':');
  Device device{std::string(text.substr(0, colon))};
  if (colon == std::string_view::npos) return device;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data() + colon + 1, end, device.index);
  if (parsed.ec != std::errc() || parsed.ptr != end || device.index < 0) {
    fail<InputError>("'{}' is not a device: write cpu, cuda or cuda:N", text);
  }
  return device;
}

std::string to_string(const Device& device) {
  return device == Device{} ? device.type : fmt::format("{}:{}", device.type, device.index);
}

std::vector<DeviceStatus> device_statuses() {
  std::vector<DeviceStatus> statuses;
  for (const auto& entry : device_types().entries()) statuses.push_back(entry.second.status());
  return statuses;
}

void require_device(const Device& device) { Engine::of(device); }

}  // namespace tapeline
