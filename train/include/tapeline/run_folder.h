// Reading the folders of runs and studies. docs/run-folder.md describes their files.
#pragma once

#include <tapeline/safetensors.h>
#include <tapeline/trainer.h>

#pragma GCC visibility push(default)

namespace tapeline {

/// What fixes a run's bits, beside its config.
struct Provenance {
  std::string data_digest;
  /// Of `model.init_from`, if there is one.
  std::string starting_weights_digest;
  /// In the config's order.
  std::vector<std::string> plugin_digests;
  std::string version;
  int numerics_version = 0;
  /// As `TaskData::format`.
  int data_format = 1;
  /// Of `model.encoder_weights`, if training started from them.
  std::string encoder_weights_digest;
};

/// The steps up to `last_step` followed the schedule of a run of `total_steps`, which a resume then raised.
struct EarlierSchedule {
  int64_t last_step = 0;
  int64_t total_steps = 0;
};

/// The content of run.json, which a checkpoint holds too.
struct RunRecord : RunProgress {
  Provenance provenance;
  /// Whether it was resumed under another numerics version, or on a device with other bits.
  bool mixed_numerics = false;
  std::vector<EarlierSchedule> earlier_schedules;
  int64_t validations_since_best = 0;
  /// Why it diverged.
  std::string error;
  /// Only in run.json.
  std::vector<std::string> val_cases;
};

/// The content of study.json.
struct StudyRecord {
  int64_t folds = 0;
  /// Of the folds' best and latest weights. None until all folds are finished.
  std::optional<ValidationRecord> best;
  std::optional<ValidationRecord> last;
  /// Those of all folds.
  std::vector<std::string> warnings;
};

/// What a run has written about itself.
struct SavedRun {
  RunConfig config;
  RunRecord record;
  /// From a checkpoint: all that a step changes.
  std::optional<TensorFile> state;
  /// The config as tapeline wrote it.
  std::string config_text;
};

/// The files of a run, and how they are read.
struct RunFolder {
  explicit RunFolder(const std::filesystem::path& path);

  bool holds_run() const;
  /// The best weights, else the latest. Throws InputError if there are none.
  std::filesystem::path preferred_model() const;

  /// From run.json and config.yaml. These throw InputError for a missing or damaged file.
  SavedRun read(const std::vector<std::string>& overrides = {}) const;
  RunRecord read_record() const;
  SavedRun read_checkpoint() const;
  void write_checkpoint(const RunConfig& settings, const RunRecord& progress, const NamedTensors& state) const;
  /// Copies those of the files that exist into a new folder under earlier/, and gives it; or nothing if none exists.
  std::optional<std::filesystem::path> keep_copies(const std::vector<std::filesystem::path>& files) const;

  std::filesystem::path path, config, record, metrics, model, best, checkpoint, report, start;
};

/// The files of a cross-validation, beside a run folder for each fold.
struct StudyFolder {
  explicit StudyFolder(const std::filesystem::path& path);

  bool holds_study() const;
  /// Throws InputError for a missing or damaged file.
  StudyRecord read_record() const;
  RunFolder fold(int64_t index) const;

  std::filesystem::path path, config, record, scores, table, report;
};

/// The folds of a study, or else the folder itself.
std::vector<RunFolder> runs_in(const std::filesystem::path& folder);

/// Whether the validation score had a part in which weights a run's model file holds.
bool validation_chose(const std::filesystem::path& model_file, const SavedRun& run);

}  // namespace tapeline

#pragma GCC visibility pop
