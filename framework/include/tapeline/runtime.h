#pragma once

#include <tapeline/backend.h>

#pragma GCC visibility push(default)

// The planner makes a back end of a device that has addresses and launches kernels one by one, as the CPU and CUDA do.
namespace tapeline {

/// A formula at each position from 0 to `count`. Every view is collapsed, and its row-major order gives the element for
/// a position. All loads of a position come before its stores.
struct Program {
  struct Store {
    int value;
    /// Storing to 16 or 32 bits rounds. Values for integers and bools are already in range.
    View target;
  };
  struct Reduction {
    int value;
    Primitive fold;
    /// Has outer * inner elements.
    View target;
  };

  int64_t count = 0;
  bool wide = false;
  std::vector<View> loads;
  Formula formula;
  std::vector<Store> stores;
  std::vector<Reduction> reductions;
  ReductionShape reduction_shape;
  /// In a kernel's input, the value that the kernel reads. Otherwise -1.
  int result = -1;
};

struct FusedStep;

/// An input of a kernel is a program's `result`; an output is a program's Incoming value. Positions are row-major.
struct KernelOperand {
  Shape shape;
  DType dtype = DType::Float32;
  Program program;
  /// If there are any, the plain input's buffer does not exist. These steps, which each write some of its channels, are
  /// then for the kernel to run as it reads.
  std::vector<FusedStep> producers;
  /// If there are any, the plain output's buffer does not exist. Its channels go to these dense views, one run after
  /// another.
  std::vector<View> parts;

  /// The memory itself, where the program does no more than load or store contiguous elements of `dtype`.
  const View* plain() const;
};

/// One launch: `program`, or if `op` is set, its kernel.
struct FusedStep {
  Program program;
  const Op* op = nullptr;
  /// The kernel's number in the graph.
  int node = -1;
  Attributes attributes;
  std::vector<KernelOperand> inputs;
  std::vector<KernelOperand> outputs;

  std::vector<View> reads;
  std::vector<View> writes;
  KernelReport report;
};

/// What changes between the runs of a plan.
struct Bindings {
  /// The address of each buffer.
  std::span<void* const> buffers;
  /// In the device's memory, like the buffers.
  std::span<const double> parameters;
  /// The launcher's workspace_bytes() in the arena.
  void* workspace = nullptr;
  /// A part of the arena that nothing else uses during the step. It may be empty.
  std::span<std::byte> spare;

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
  virtual Cost cost(const FusedStep& step) const {
    return {.kernels = 1, .bytes = step.report.bytes_read + step.report.bytes_written};
  }
};

/// Two or more steps that do not depend on each other and share no arena memory: programs, and stream kernels that fold
/// one input into a few numbers. The steps and their launchers outlive it.
struct Wave {
  std::vector<const FusedStep*> steps;
  std::vector<Launcher*> launchers;
};

/// Runs a wave's steps in any order, or at the same time.
class WaveLauncher {
 public:
  virtual ~WaveLauncher() = default;
  /// Step i has `bindings[i]`. `launch(i)` runs its own launcher and handles a kernel's failure; any thread may call
  /// it. A step that cannot fail, whatever its inputs hold, may be run in another way instead.
  virtual void run(std::span<const Bindings> bindings, const std::function<void(int64_t)>& launch) = 0;
  /// How many fewer kernels it launches than the steps would one by one.
  virtual int64_t saved_kernels() const { return 0; }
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

  /// Numbers the point after the calls so far, from 1. A device that has done each call when it returns gives 0.
  virtual int64_t mark() { return 0; }
  /// These follow only the calls before a mark, and so can run beside later ones. Calls that come after them do wait.
  virtual void upload_after(int64_t /*mark*/, void* target, std::span<const std::byte> source) {
    upload(target, source);
  }
  virtual void download_after(int64_t /*mark*/, std::span<std::byte> target, const void* source) {
    download(target, source);
  }

  /// Whether it has `capture`, which runs nothing, and gives a function that submits all that `launch` did at once.
  /// That is empty if the device refuses one of the launches.
  virtual bool captures() const { return false; }
  virtual std::function<void()> capture(const std::function<void()>& /*launch*/) { return {}; }

  /// As Backend::streams.
  virtual bool streams(const Op& op) const = 0;
  /// Whether kernels mostly copy a fused input to memory first, as libraries need. What several read is then stored
  /// once.
  virtual bool stages_inputs() const { return false; }
  /// Whether its kernels know KernelOperand::parts and KernelOperand::producers.
  virtual bool takes_operands_in_parts() const { return false; }
  /// Whether kernels can run the step as one of KernelOperand::producers.
  virtual bool can_produce(const FusedStep& /*step*/) const { return false; }
  virtual std::unique_ptr<Launcher> prepare(const FusedStep& step) = 0;
  /// Before the first launch of each run of a plan.
  virtual void begin_plan() {}
  /// Null to have the steps launched one by one, as they always are under a Trace.
  virtual std::unique_ptr<WaveLauncher> prepare_wave(const Wave& /*wave*/) { return nullptr; }
};

/// For a step whose op has one of `OpDefinition::kernels`, which gets `stream`.
std::unique_ptr<Launcher> prepare_opaque_kernel(const FusedStep& step, void* stream);

/// Fuses each graph into steps, and runs them in one arena.
std::unique_ptr<Backend> planned_backend(std::unique_ptr<Runtime> runtime);

}  // namespace tapeline

#pragma GCC visibility pop
