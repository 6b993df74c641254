// What the trainer knows of a job: its samples, its loss and its validation.
#pragma once

#include <tapeline/autocast.h>
#include <tapeline/config.h>
#include <tapeline/losses.h>
#include <tapeline/model.h>
#include <tapeline/monitor.h>
#include <tapeline/random.h>

#include <any>
#include <span>

namespace tapeline {
class Job;  // Declared here, so that it stays hidden.
}

#pragma GCC visibility push(default)

namespace tapeline {

class Page;

/// One of a sample's tensors, without its values.
struct SampleField {
  std::string name;
  DType dtype = DType::Float32;
  Shape shape;
  /// If set, the last dimension holds channels, and the batch has them second: [H, W, C] becomes [N, C, H, W].
  bool channels_last = false;

  int64_t bytes() const { return shape.product() * size_of(dtype); }
  bool operator==(const SampleField&) const = default;
};

/// Where a task writes one sample. The samples of a micro-batch must have the same fields, in the same order.
class SampleWriter {
 public:
  virtual ~SampleWriter() = default;

  /// Gives the field's row-major values to fill in. They are 0 at first.
  virtual std::span<std::byte> add_bytes(const SampleField& field) = 0;
  template <class T>
  std::span<T> add(const std::string& name, const Shape& shape, bool channels_last = false) {
    const std::span<std::byte> bytes = add_bytes({name, dtype_of<T>(), shape, channels_last});
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
  void add(const std::string& name, const Tensor& values) {
    values.read_bytes(add_bytes({name, values.dtype(), values.shape()}));
  }
};

/// The samples of a micro-batch on the run's device, stacked along a new first dimension.
struct SampleBatch {
  NamedTensors tensors;

  /// Throws Error for a name that the samples lack.
  const Tensor& operator[](std::string_view name) const;
};

/// The model as a loss calls it. It runs under the config's autocast and gives float32, in which the loss computes.
struct AutocastModel {
  Tensor operator()(const Tensor& x, const std::vector<Tensor>& conditions = {}) const;
  /// Switches the config's autocast on, for other calls of the model or a part of the loss that is to run under it.
  AutocastScope autocast() const { return AutocastScope(device.type, precision); }

  Model& model;
  Device device;
  AutocastOptions precision;
};

/// A loss, and its parts by name for the log and the report.
struct Losses {
  Losses() = default;
  Losses(const Tensor& loss) { add("loss", loss); }
  Losses(std::initializer_list<NamedTensors::value_type> parts) {
    for (const auto& [name, value] : parts) add(name, value);
  }
  /// `value` has one element. A term is logged with its weight, and terms of one name add up.
  void add(const std::string& name, const Tensor& value, double weight = 1);
  void add(const Losses& more, double weight = 1);

  Tensor total;
  NamedTensors terms;
};

/// The step that this thread is training or validating, from 1, or else 0. Code that changes over a run asks for it,
/// since a count of its own calls would not survive a resume, and also counts the passes that plan memory.
int64_t training_step();

/// What a task has found in its data.
struct TaskData {
  /// Changes whenever a sample or a validation would, but not when files move. See `digest_of`.
  std::string digest;
  /// What `train.epochs` counts in.
  int64_t samples_per_epoch = 0;
  /// The names of the cases that `validate` scores. Without any, it is never called.
  std::vector<std::string> val_cases;
  /// For the line that starts a run, as "80 images (20 for validation)".
  std::string description;
  /// The version of how the task reads its data. See `StoredRun`.
  int format = 1;
};

/// What a task said when a run began, so that it can go on in the same way.
struct StoredRun {
  int format = 1;
  /// Empty if the run has saved no weights yet.
  std::map<std::string, std::string> metadata;
};

/// 16 hex digits of the bytes, and of an earlier digest that they follow.
std::string digest_of(std::span<const std::byte> bytes, const std::string& before = "");

struct Validation {
  Scores scores;
  /// If the model's outputs were not finite, these weights cannot be the best.
  bool finite = true;
  /// If set, it says why the score cannot rank weights, and the latest count as the best.
  std::string meaningless;

  /// What can be had without a model. The run warns unless its best score beats that by the margin.
  struct Baseline {
    std::string name;  ///< As "a constant guess".
    double score = 0;
    double margin = 0;
  };
  std::optional<Baseline> baseline;
  /// Adds tables and pictures to the report, below its curves. It may be empty.
  std::function<void(Page&)> show;
};

/// Of all folds of a cross-validation together.
struct StudyScores {
  /// With each fold's best weights, and with its latest.
  Scores best;
  Scores last;
  /// The contents of the study's scores.json, scores.csv and report.html, by those names. Each may be left out.
  std::map<std::string, std::string> files;
  /// For `StudyResult::evaluation`.
  std::any evaluation;
};

/// The bytes that a task takes of the host's memory, at the most.
struct TaskMemory {
  /// While it opened its data. They are free again.
  int64_t opening = 0;
  /// What `limit_cache` can lower.
  int64_t cache = 0;
  /// Beside the cache and the batches, while it makes samples.
  int64_t loading = 0;
  int64_t validation = 0;
  /// On the device, of a validation's largest plan.
  int64_t validation_arena = 0;
};

/// A job to train. The trainer adds autocast, gradient scaling, accumulation, the EMA, MPI, replay, logs, fingerprints,
/// checkpoints, resuming, `verify`, folds and the report. A task implements `open`, `sample` and `loss`.
///
/// Making one must be cheap and read nothing, since every reading of a config does so.
class Task {
 public:
  virtual ~Task() = default;

  /// The task's own keys in the `data` section, bound to its members. They are set before `open`, and the run's config
  /// has them as they are after `prepare`.
  virtual option::Table options() { return {}; }
  /// The terms that the config's `loss` has if it is left out. A task without any refuses that section.
  virtual std::vector<LossTerm> default_loss() const { return {}; }

  /// Reads the data, and may fill in `config.model.in_channels` and `out_channels`. Bad data is an InputError.
  virtual TaskData open(RunConfig& config, Monitor& monitor) = 0;
  /// Settles what depends on the model, which is only lent for this call.
  virtual void prepare(Model& /*model*/) {}

  /// Writes the sample at a position in the endless stream. It must depend on nothing but the data, the config and the
  /// position, which all random draws of this call do. Several threads call it at once.
  virtual void sample(int64_t position, SampleWriter& sample) const = 0;
  /// Of one micro-batch. Its random draws come from the run's stream. `step` counts from 1.
  virtual Losses loss(const AutocastModel& network, const SampleBatch& batch, int64_t step) const = 0;
  /// Scores the model, which is in evaluation mode and has the EMA's weights if there is one. Gradients and autocast
  /// are off, and each validation makes the same random draws. `is_last` allows for scores that take long.
  virtual Validation validate(Model& model, Monitor& monitor, bool is_last) const;
  /// What the model file keeps, beside the weights and the model's options.
  virtual std::map<std::string, std::string> metadata() const { return {}; }

  // Few tasks need the rest.

  /// Whether `loss` is replayable, in the words of <tapeline/capture.h>, and does not use the step's number. The
  /// trainer may then stop calling it.
  virtual bool replayable() const { return false; }
  /// Declares keys of any form, in any section that the trainer does not have. By default they are `options` and
  /// `data.val`. `written` is the whole config as it was given, for keys whose form decides which others there are.
  virtual void declare(config::Table& table, const config::YamlNode& written);
  /// Adds a line for each fault that lies between keys. They have been read.
  virtual void check(const TrainerConfig& /*config*/, std::vector<std::string>& /*faults*/) {}
  /// Whether a model file's metadata means the same as `metadata`.
  virtual bool has_metadata(const std::map<std::string, std::string>& found) const;
  /// May change the weights of `model.init_from` before they are loaded. If their outputs meant something else than
  /// this task's, it says what, and the model's head starts afresh.
  virtual std::string adapt_weights(TensorFile& /*source*/, Monitor& /*monitor*/) const { return ""; }
  /// Scores a finished study. By default the trainer takes the mean over its folds. The task is not open.
  virtual std::optional<StudyScores> score_study(const std::filesystem::path& /*folder*/, const RunConfig& /*config*/,
                                                 Monitor& /*monitor*/) const {
    return std::nullopt;
  }

  /// By default those of the first sample.
  virtual std::vector<SampleField> fields() const;
  /// For messages, as "patches of [64, 64]".
  virtual std::string describe_samples() const { return "samples"; }
  /// When this process makes so many samples on so many threads. It runs nothing.
  virtual TaskMemory memory(Model& /*model*/, double /*samples*/, int /*threads*/) const { return {}; }
  virtual void limit_cache(int64_t /*bytes*/) {}
  /// For the advice of a run that does not fit in memory: makes the samples smaller, and gives the `key=value` that
  /// does so, or nothing if they are as small as they can be.
  virtual std::string shrink_samples(Model& /*model*/) { return ""; }

 protected:
  /// The run's, from `open` on.
  const RunConfig& config() const { return *config_; }
  const Device& device() const { return device_; }
  /// Only when a run is resumed or verified.
  const std::optional<StoredRun>& stored_run() const { return stored_run_; }

  /// For each case, whether `data.val` holds it out. That follows from the names alone.
  std::vector<bool> held_out(const std::vector<std::string>& names) const;
  /// Which of `count` cases the sample at a position comes from: each once in an epoch, in a new order each time.
  int64_t case_at(int64_t position, int64_t count) const;

  /// The config's `loss` of a prediction.
  Losses config_losses(const LossInput& input) const;
  /// The same, summed over all the model's `training_outputs` for an input.
  Losses config_losses(const AutocastModel& network, const Tensor& input, const Tensor& target,
                       const Tensor& scored = {}) const;

 private:
  friend class Job;

  HoldOut hold_out_;
  const RunConfig* config_ = nullptr;
  std::vector<Loss> losses_;
  Device device_;
  std::optional<StoredRun> stored_run_;
  AutocastOptions autocast_;
};

using TaskFactory = std::function<std::unique_ptr<Task>()>;

/// What `data.task` can name.
Registry<TaskFactory>& tasks();

/// The task that a config names, with its keys read. It is not open. Throws InputError for a name or key that is wrong.
std::unique_ptr<Task> read_task(const RunConfig& config);
/// The reverse: the task's keys with the values that it now has, for `RunConfig::task_settings`.
config::YamlNode settings_of(Task& task);

/// Which groups of cases are held out, given each one's name and number of cases. A share takes groups while that
/// brings it nearer, at least one and never all. Throws InputError for fewer groups than folds.
std::vector<bool> held_out_groups(const std::vector<std::pair<std::string, int64_t>>& groups, const HoldOut& rule);

/// As `Task::case_at`.
int64_t shuffled_case(uint64_t seed, int64_t position, int64_t count);

}  // namespace tapeline

#pragma GCC visibility pop
