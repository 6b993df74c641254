#pragma once

#include <tapeline/predictor.h>

#include "train/imaging/tasks/task.h"

namespace tapeline {

class EngineSettings;

/// A case as an ensemble's first model takes it.
struct ModelInput {
  Example example;
  /// On its file's grid and in its units. It is empty unless further models or a score need it.
  Image original;
};

/// The model file itself, a run's preferred one, or those of a study's folds, which must all be finished.
std::vector<std::filesystem::path> model_files(const std::filesystem::path& model);

/// One model, or several whose answers are averaged. Each orients, resamples and normalises an image in its own way,
/// so their probabilities or values meet on the file's grid.
class Ensemble {
 public:
  /// Throws InputError unless the models agree on what they take and what their outputs mean.
  Ensemble(const std::vector<std::filesystem::path>& files, const PredictOptions& options);
  ~Ensemble();

  /// The first model's, with the widest of all models' ranges of targets.
  const DataSpec& spec() const { return spec_; }
  /// Both may run beside `run`.
  ModelInput prepare(RawCase raw, const CaseFiles& files, std::vector<std::string>* warnings,
                     bool keep_original = false) const;
  ModelInput read(const CaseFiles& files, std::vector<std::string>* warnings, bool keep_original = false) const;
  /// What `run` leaves of the memory limit.
  int64_t spare_bytes(const ModelInput& input);
  /// Throws InputError if an output is not finite. `complete` must follow.
  ModelOutput run(const ModelInput& input, const CaseFiles& files, const std::function<void(double)>& progress = {});
  /// The task's last step, which takes one thread, and may run beside the next `run`.
  void complete(ModelOutput& output, const ModelInput& input) const;

 private:
  struct Member;

  EngineSettings settings_for(const Member& member) const;

  /// Turns the mean of the models' probabilities into labels, as one model's outputs would be.
  void decide(ModelOutput& mean, const Example& example) const;

  PredictOptions options_;
  std::vector<std::unique_ptr<Member>> members_;
  DataSpec spec_;
};

}  // namespace tapeline
