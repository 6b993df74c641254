#pragma once

#include <tapeline/ema.h>
#include <tapeline/grad_scaler.h>
#include <tapeline/ops.h>

#include <tapeline/capture.h>
#include "train/distributed/accumulator.h"
#include "train/imaging/data/loader.h"
#include "train/loop/job.h"
#include "train/loop/parameter_groups.h"

namespace tapeline {

int loader_threads();

/// A step that its device may still be computing.
struct StartedStep {
  /// Waits for this step, and on a device that runs ahead, for no later one.
  StepRecord read() const;

  int64_t step;
  double lr;
  Tensor summary;
  Fingerprint fingerprint;
};

/// All that a training step changes, and the step itself. The job and the group must outlive it.
class Learner {
 public:
  Learner(const Job& job, const ProcessGroup& group);

  /// From `model.init_from` or `model.encoder_weights`, if one is set.
  void load_starting_weights(Monitor& monitor);
  /// From the copy that a run keeps.
  void load_starting_weights(const std::filesystem::path& copy);
  /// Weights, running statistics, optimizer, scaler and EMA. They share the learner's storage.
  const NamedTensors& state() const { return state_; }
  void load_state(const TensorFile& checkpoint);

  Model& model() const { return *model_; }
  int64_t parameter_count() const { return count_values(model_->parameters()); }
  int64_t trained_count() const { return count_values(parameters_.trained); }
  /// What validation and the model files use: the EMA, if there is one.
  NamedTensors published_weights() const;

  /// Starts loading the batches of the steps after `done`, up to `last`.
  void prefetch(int64_t done, int64_t last);
  /// The next of those steps, as one plan.
  StartedStep start_step(double lr);
  StepRecord step(double lr) { return start_step(lr).read(); }
  /// Whether the device is kept busy by starting a step before the last is read. No step after a diverged one changes
  /// the weights then.
  bool runs_ahead() const { return halted_.defined(); }
  /// Plans a step of that shape, and changes nothing. Throws InputError if the model, the losses and the patch do not
  /// go together.
  DryRun dry_step(const Shape& patch, int64_t micro_batch_size, int64_t micro_batches);
  /// Plans all that the trainer does for one of the job's steps, in the middle of a run. The learner is spent then.
  DryRun rehearse_step();

  /// Whether the step was skipped, and skipping further steps cannot help.
  bool has_diverged(const StepRecord& record) const;
  /// Repeats the step, which changed nothing, and says which op's output was first not finite.
  std::string explain_divergence(const StepRecord& record);

 private:
  /// A step's ops, and the tensors that they leave.
  struct Recorded {
    Replay replay;
    Tensor summary;
    std::optional<Fingerprint> fingerprint;
  };

  void restart_average();
  StartedStep start_step(double lr, const std::function<void(Recorded&)>& record);
  PassResult dry_pass(const Shape& patch, int64_t micro_batch_size);
  void record_step(Recorded& recorded, const std::function<PassResult()>& pass);
  /// The images, the targets, and for regression what is scored.
  std::vector<Tensor> upload(const Batch& batch) const;
  PassResult pass(const Batch& batch);
  /// `input` has the targets; `first` is the first sample's position in the stream.
  PassResult pass(const Tensor& images, LossInput input, int64_t first);
  /// Gives the loss, the loss scale and whether all was finite, stacked so that one read brings them all.
  Tensor record_update(const PassResult& total);
  GradientCheck check(const Tensor& loss) const;

  const Job* job_;
  const ProcessGroup* group_;
  int64_t micro_batches_;
  int64_t micro_batch_size_;
  std::unique_ptr<Model> model_;
  ParameterGroups parameters_;
  std::unique_ptr<Optimizer> optimizer_;
  GradScaler scaler_;
  std::optional<Ema> ema_;
  NamedTensors state_;
  /// Whether a step has diverged.
  Tensor halted_;
  Accumulator accumulator_;
  Sampler sampler_;
  std::optional<Loader> loader_;
  int64_t steps_done_ = 0;
  bool replays_;
  /// They take turns, so that a step's results stay as they are while the next one runs.
  std::array<Recorded, 2> recorded_;
};

}  // namespace tapeline
