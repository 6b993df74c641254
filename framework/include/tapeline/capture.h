#pragma once

#include <tapeline/execution.h>
#include <tapeline/op.h>

#include <functional>
#include <memory>
#include <vector>

#pragma GCC visibility push(default)

// One way to watch what a thread does with tensors, and what is built on it: dry runs and replay. `Trace` and the ONNX
// exporter are captures too.
namespace tapeline {

class Executable;
struct Run;

/// A subclass overrides the events that it wants to hear of. Where captures nest, only the innermost hears.
class Capture {
 public:
  enum class Mode {
    Running,  ///< ops run as usual
    Unfused,  ///< each op is a kernel of its own
    /// Ops are planned, and none runs. Tensors from before keep their values, work that was pending stays pending, and
    /// the random stream is put back. New results read as zeros inside, and throw afterwards.
    Dry,
  };

  explicit Capture(Mode mode) : mode_(mode) {}
  virtual ~Capture() = default;
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  Mode mode() const { return mode_; }
  /// Calls `function` under this capture, and then `evaluate`.
  void watch(const std::function<void()>& function);

  // The calls that the code makes, before they become nodes of fixed sizes.

  /// A call whose arguments have been checked. If this gives results, they take the place of the call's own.
  virtual std::vector<Tensor> op_called(const Op& /*op*/, const std::vector<Operand>& /*inputs*/,
                                        const Options& /*options*/) {
    return {};
  }
  /// Whether a composition must make all its results by such calls, even where it has a quicker way.
  virtual bool needs_every_call() const { return false; }
  /// A view, cast or new tensor, which no op makes. `source` may be undefined.
  virtual void tensor_made(const char* /*how*/, const Tensor& /*source*/, const Tensor& /*result*/,
                           const Options& /*options*/) {}
  /// `copy` has the values of `source`, in whatever layout.
  virtual void tensor_copied(const Tensor& /*source*/, const Tensor& /*copy*/) {}
  /// By a write in place, which `name` names.
  virtual void tensor_overwritten(std::string_view /*name*/) {}

  // What reaches a device.

  virtual void uploaded() {}
  /// `waits` says whether the device is left with nothing to do meanwhile.
  virtual void values_read(bool /*waits*/) {}
  /// A graph has its plan, and runs it unless the mode is Dry. <tapeline/backend.h> has both types.
  virtual void run_graph(Executable& executable, const Run& run);

 protected:
  /// Whether the tensor has its values already. What ops give in a dry capture never does.
  static bool is_computed(const Tensor& tensor);

 private:
  friend class Replay;
  /// Leaves what is pending as it is.
  void watch_from_here(const std::function<void()>& function);

  Mode mode_;
};

/// Where `evaluate` cuts the ops into several graphs, each size is the largest over them.
struct DryRun : TraceReport {
  /// Of the new tensors that something still refers to when their graph ends. They lie outside the arena.
  int64_t result_bytes = 0;
  /// The peak of the results that pass from one op to another, if each lived from its call to its last reader's. It
  /// follows from the calls alone, whatever the planner makes of them.
  int64_t live_bytes = 0;
  /// Of all its graphs, uploads and downloads together.
  Cost cost;
  /// What `cost.bytes` would be if all formulas and reductions were fused for free: each other op reads its operands
  /// and writes its results, and a graph reads what it starts from and writes what it leaves.
  int64_t least_bytes = 0;
};

/// Plans the ops that `record` calls, in a dry capture.
DryRun dry_run(const std::function<void()>& record);

/// Whether this thread is in a dry capture.
bool in_dry_run();

/// In a dry run, stands for a tensor that is uploaded. It takes no memory.
Tensor dry_upload(const Shape& shape, DType dtype, const Device& device);

/// Runs a function's ops again without calling the function, which saves recording and hashing them.
///
/// The ops that are pending when `run` is called become one plan with the function's. Their code was called, so it may
/// do anything. They are only compared with those of the recording, and if they differ in more than numbers and
/// tensors, the function is called again.
///
/// The function itself must be *replayable*. Its ops depend only on its inputs' layouts. All else that changes between
/// calls is written in place, or comes through `varying_number` or `varying_upload`, as random draws do. It keeps none
/// of its inputs, and no tape. The tensors that it leaves behind get new values in each replay.
class Replay {
 public:
  using Function = std::function<void(std::vector<Tensor> inputs)>;

  Replay();
  ~Replay();

  /// Calls `function` and runs its ops, or runs those of the last call with these `inputs` in place of that call's.
  /// All but the first may be undefined. Move them in, since one that nothing else refers to can be fused away.
  /// A function that reads a value or evaluates is called each time, as any is under another capture.
  void run(std::vector<Tensor> inputs, const Function& function);

  class [[gnu::visibility("hidden")]] Recording;

 private:
  std::unique_ptr<Recording> recording_;
};

/// Makes the function that a Replay is recording on this thread, if any, be called again the next time.
void prevent_replay();

/// A tensor without dimensions that holds `source()`, which each replay calls again.
Tensor varying_number(const std::function<double()>& source, DType dtype, const Device& device);
/// Gives `upload()`, which each replay calls again, in the order of these calls, for a new tensor of the same layout.
Tensor varying_upload(const std::function<Tensor()>& upload);

}  // namespace tapeline

#pragma GCC visibility pop
