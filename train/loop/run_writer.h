// The writing side of a run.
#pragma once

#include "train/loop/learner.h"
#include "train/loop/stop_signals.h"
#include "train/run/open_files.h"
#include "train/run/report.h"

namespace tapeline {

/// Enters a validation as the last, and if it is that, as the best. Gives whether it is.
bool rank_validation(RunRecord& record, int64_t step, const Validation& validation);

/// Keeps a run's folder: what a resume may change, and when to validate and save.
///
/// The checkpoint is the one commit. Metrics and the report may be ahead of it, and are cut back or rewritten; the
/// model files and run.json follow it, and a resume writes them again. So a kill at any point loses nothing but steps.
class RunWriter {
 public:
  /// Locks and reads the run that is in the folder, or refuses it. It writes nothing.
  RunWriter(const TrainOptions& options, ForwardingMonitor& monitor);

  /// The config of the run in the folder, if there is one.
  const RunConfig* earlier_config() const { return previous_ ? &previous_->config : nullptr; }
  std::optional<StoredRun> stored_run() const {
    return previous_ ? std::optional(read_stored_run(*folder_, previous_->record)) : std::nullopt;
  }
  /// Refuses a job that differs from the run's, and brings the learner to the checkpoint or the starting weights. It
  /// writes nothing. Both must outlive the calls below.
  void restore(const Job& job, Learner& learner);
  /// Begins to write. One of the `signals`, which may be null, cuts a validation short.
  void start(int processes, const StopSignals* signals);

  /// Whether add_step needs the learner to be still at that step.
  static bool saves_after(const TrainConfig& train, int64_t step);
  /// Logs the step, and validates and saves where that is due.
  void add_step(const StepRecord& step);
  bool is_done() const;
  /// Saves what is not saved, and writes the status last.
  void close();
  /// Notes the status, keeps the checkpoint as it is, and gives the error's message.
  std::string record_divergence(int64_t step, const std::string& cause);

  const RunRecord& record() const { return record_; }
  const std::filesystem::path& path() const { return folder_->path; }

 private:
  void read_previous();
  void adopt_previous();
  void claim_new_folder();
  void open_log();
  void keep_replaced_files();
  bool is_validation_step() const;
  /// Whether a signal has cut this step's validation short, which the next start then makes up for.
  bool owes_validation() const;
  void validate();
  void add_validation(const Validation& validation);
  void warn_of_poor_result(const Validation& latest);
  void gather_warnings();
  void require_finite_weights();
  void save();
  void publish();
  void write_record();

  ForwardingMonitor* monitor_;
  bool accepts_plugins_;
  std::optional<RunFolder> folder_;
  std::optional<FolderLock> lock_;
  std::optional<SavedRun> previous_;
  bool was_finished_ = false;
  const Job* job_ = nullptr;
  Learner* learner_ = nullptr;
  const StopSignals* signals_ = nullptr;
  Machine machine_;
  RunRecord record_;
  int64_t saved_step_ = 0;
  std::optional<MetricsLog> log_;
  Report report_;
};

}  // namespace tapeline
