#pragma once

#include <tapeline/autocast.h>
#include <tapeline/dtype.h>
#include <tapeline/shape.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

/// Ops add nodes to their thread's pending graph, which runs when a value is read. A result that no Tensor refers to by
/// then is fused away or lives in a shared arena, so drop the tensors that you will not read. Settings are for the
/// whole process.
namespace tapeline {

/// Runs this thread's pending ops. If a kernel fails, the ops that do not depend on it still run, and its error is
/// thrown.
void evaluate();

struct FusionOptions {
  bool enabled = true;
  /// Keeps each op's rounding to 16 bits inside a fused kernel, so that fused equals unfused bit for bit.
  bool emulate_precision_casts = true;
};

FusionOptions fusion();
void set_fusion(const FusionOptions& options);

/// True by default: ops that do not declare themselves deterministic are refused.
bool deterministic();
void set_deterministic(bool required);

/// False by default. If true, CUDA gives the CPU's very bits: generated kernels take the place of cuDNN and cuBLAS.
bool portable_bits();
void set_portable_bits(bool required);

/// The switches above, as one thread has them.
struct Switches {
  bool fused = true;
  bool emulate_precision_casts = true;
  bool deterministic = true;
  bool portable_bits = false;

  static Switches current();
  bool operator==(const Switches&) const = default;
};

/// Gives this thread switches of its own until the end of the scope, so that a run leaves other threads' work alone.
class EngineSettings {
 public:
  EngineSettings(const FusionOptions& fusion, bool deterministic, bool portable = portable_bits());
  ~EngineSettings();
  EngineSettings(const EngineSettings&) = delete;
  EngineSettings& operator=(const EngineSettings&) = delete;

 private:
  std::optional<Switches> outer_;
};

int thread_count();
/// 0 means the cores that the process may use, which is the default.
void set_thread_count(int count);

/// The instruction sets that this CPU can use, best first. The first is used, unless TAPELINE_ISA names another.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void set_instruction_set(std::string_view name);

/// For debugging: fills arena ranges with NaN when their tensors die. TAPELINE_POISON_ARENA=1 does the same.
void set_poison_arena(bool enabled);

/// Hears how many of a device's new kernels this thread has compiled, from none to all. It may be empty.
std::function<void(int64_t done, int64_t total)>& compile_progress();

std::string version();
/// Raised by every change that moves a bit of a training run.
int numerics_version();

struct OpReport {
  std::string name;
  /// Of its first result.
  DType dtype;
  Shape shape;
  /// Where autocast was on.
  std::optional<CastPolicy> cast_policy;
};

struct KernelReport {
  /// An op that is recomputed appears in each kernel that computes it.
  std::vector<OpReport> ops;
  int64_t bytes_read = 0;
  int64_t bytes_written = 0;
  /// Only from Trace::Mode::Profile.
  double seconds = 0;
};

struct TraceReport {
  std::vector<KernelReport> kernels;
  /// The largest over the plans that ran.
  int64_t arena_bytes = 0;
  /// Only from Trace::Mode::FindNonFinite: the first op with an infinite or NaN result.
  std::optional<OpReport> first_non_finite;
};

/// What can be counted of some work without running it.
struct Cost {
  int64_t kernels = 0;
  int64_t library_calls = 0;
  /// The host's calls that give the device work: copies, launches, or one replay for all of a plan's launches.
  int64_t submissions = 0;
  /// Those of the host's waits for results that leave the device with nothing to do.
  int64_t waits = 0;
  /// Read and written in the device's memory.
  int64_t bytes = 0;

  Cost& operator+=(const Cost& other) {
    kernels += other.kernels;
    library_calls += other.library_calls;
    submissions += other.submissions;
    waits += other.waits;
    bytes += other.bytes;
    return *this;
  }
};

class Capture;

/// Watches the ops that its thread records during its lifetime. A thread can have one at a time.
class Trace {
 public:
  enum class Mode {
    PlanOnly,       ///< plans without running, so all results are meaningless
    Profile,        ///< times each kernel
    FindNonFinite,  ///< runs unfused, and looks at each result
  };

  explicit Trace(Mode mode);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Runs what is pending first.
  const TraceReport& report();

 private:
  TraceReport report_;
  std::unique_ptr<Capture> capture_;
};

}  // namespace tapeline

#pragma GCC visibility pop
