#include <cstring>

#include "framework/cpu/program_launcher.h"
#include "framework/cpu/stream.h"
#include "framework/tensor/kernels.h"

namespace tapeline::cpu {
namespace {

class StreamLauncher : public Launcher {
 public:
  StreamLauncher(const Step& step, StreamKernel kernel) : step_(step), kernel_(kernel) {
    for (const KernelOperand& input : step.inputs)
      inputs_.push_back({input, TiledProgram(input.program), input.plain()});
    for (const KernelOperand& output : step.outputs)
      outputs_.push_back({output, TiledProgram(output.program), output.plain()});
  }

  void run(const Bindings& bindings) override { kernel_({inputs_, outputs_, step_.attributes, bindings}); }

 private:
  const Step& step_;
  StreamKernel kernel_;
  std::vector<StreamOperand> inputs_;
  std::vector<StreamOperand> outputs_;
};

class CpuRuntime : public Runtime {
 public:
  void* allocate(int64_t bytes) override { return allocate_aligned(bytes); }
  void release(void* memory) override { std::free(memory); }
  void upload(void* target, std::span<const std::byte> source) override {
    std::memcpy(target, source.data(), source.size());
  }
  void download(std::span<std::byte> target, const void* source) override {
    std::memcpy(target.data(), source, target.size());
  }
  void fill(void* target, int64_t bytes, std::byte value) override {
    std::fill_n(static_cast<std::byte*>(target), bytes, value);
  }

  bool streams(const Op& op) const override { return StreamKernels::of<StreamKernel>(op, "cpu") != nullptr; }

  std::unique_ptr<Launcher> prepare(const Step& step) override {
    if (step.op == nullptr) return prepare_program(step.program);
    const auto* kernel = StreamKernels::of<StreamKernel>(*step.op, "cpu");
    return kernel != nullptr ? std::make_unique<StreamLauncher>(step, *kernel) : prepare_opaque_kernel(step, nullptr);
  }
};

DeviceStatus cpu_status() { return {"cpu", 1, instruction_set() + ", " + std::to_string(thread_count()) + " threads"}; }

[[maybe_unused]] const DeviceType& kCpu = device_types().add(
    "cpu", {cpu_status, [](int /*index*/) { return planned_backend(std::make_unique<CpuRuntime>()); }});

}  // namespace

}  // namespace tapeline::cpu
