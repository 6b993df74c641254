// Training, cross-validating, verifying and comparing runs, as the commands do.
#pragma once

#include <tapeline/config.h>
#include <tapeline/monitor.h>

#include <any>
#include <array>

#pragma GCC visibility push(default)

namespace tapeline {

struct TrainOptions {
  /// The run folder. Without it, a new one under runs/.
  std::filesystem::path out;
  /// Continues the run in `out` from its checkpoint, or from step 0 where there is none.
  bool resume = false;
  /// Ends with a checkpoint after this step. The schedule stays that of the whole run.
  std::optional<int64_t> stop_after;
  /// While training, SIGINT and SIGTERM finish the step and save. So do SIGHUP, SIGUSR1, SIGUSR2 and SIGXCPU, unless
  /// the program ignores or handles them.
  bool handle_signals = true;
  /// Resumes although the plugins are other builds than the run's.
  bool accept_plugins = false;
};

enum class RunStatus {
  Running,   ///< or killed
  Stopped,   ///< by a signal or `stop_after`
  Finished,  ///< all steps are done, or patience ran out
  Diverged,
};

/// As "finished".
std::string to_string(RunStatus status);

struct ValidationRecord : Scores {
  int64_t step = 0;
};

struct RunProgress {
  RunStatus status = RunStatus::Running;
  int64_t step = 0;
  std::string fingerprint;
  std::optional<ValidationRecord> best;
  std::optional<ValidationRecord> last;
  /// What a reader of its scores should know.
  std::vector<std::string> warnings;
};

/// Among several processes only the first writes, and only its result is complete.
struct TrainResult : RunProgress {
  std::filesystem::path folder;
  /// The signal that stopped the run, or 0.
  int signal = 0;
  /// This process's rank under `mpirun`.
  int rank = 0;
};

/// Trains as `tapeline train` does, under `mpirun` too. Throws InputError for a wrong config, data set or folder,
/// DivergenceError where values are no longer finite, and SystemError for a failing disk or process.
TrainResult train(const RunConfig& config, const TrainOptions& options = {}, Monitor& monitor = Monitor::silent());

struct StudyResult {
  std::filesystem::path folder;
  /// A signal ends the list early.
  std::vector<TrainResult> folds;
  /// Over all folds, of their best weights. None until all are finished, and on all ranks but 0.
  std::optional<Scores> scores;
  /// What else the task made of them. For the imaging tasks it converts to an `Evaluation` of each case.
  struct {
    std::any value;
    template <class T>
    operator T() const {
      const T* held = std::any_cast<T>(&value);
      return held != nullptr ? *held : T();
    }
  } evaluation;
};

/// Cross-validates as `tapeline train --folds` does. It always continues what `options.out` holds, and `stop_after`
/// counts in each fold.
StudyResult train_folds(const RunConfig& config, int64_t folds, const TrainOptions& options = {},
                        Monitor& monitor = Monitor::silent());

struct VerifyOptions {
  /// How many steps to repeat. Without it, all.
  std::optional<int64_t> steps;
  /// `key.path=value`, on top of the run's config: for data that has moved, say.
  std::vector<std::string> overrides;
};

struct Verification {
  /// How many steps gave the recorded fingerprint.
  int64_t equal_steps = 0;
  /// The first thing that did not repeat, in words; empty if all did.
  std::string difference;
  std::optional<int64_t> first_differing_step;
};

/// Trains a run or each fold of a study again, writing nothing, and judges every file and figure. Throws InputError
/// where it cannot: other data or starting weights, another numerics version, or a nondeterministic run.
Verification verify_run(const std::filesystem::path& run, const VerifyOptions& options = {},
                        Monitor& monitor = Monitor::silent());

struct TensorDifference {
  std::string name;
  /// None where one side lacks the tensor or has another shape.
  std::optional<double> largest;
};

struct RunDifference {
  /// Whether both have the same steps, fingerprints, weights and scores.
  bool identical = false;
  std::array<int64_t, 2> steps{};
  /// Also the step that only one run reached.
  std::optional<int64_t> first_differing_step;
  /// Of model.safetensors, or else of the first other file whose tensors differ.
  std::vector<TensorDifference> tensors;
  std::vector<ConfigDifference> config;
  /// The digests of data, plugins and starting weights, and the versions.
  std::vector<ConfigDifference> provenance;
  /// The files and figures that differ although all fingerprints are equal, in words.
  std::vector<std::string> contents;
};

/// Of two runs, or of two studies fold by fold.
RunDifference diff_runs(const std::filesystem::path& first, const std::filesystem::path& second);

}  // namespace tapeline

#pragma GCC visibility pop
