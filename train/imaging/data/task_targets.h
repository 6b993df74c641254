// The part of a task that a Dataset needs: how target files become what a model learns.
#pragma once

#include "train/imaging/config/task_rules.h"
#include "train/imaging/data/survey.h"

namespace tapeline {

class TaskTargets : public TaskRules {
 public:
  explicit TaskTargets(TaskRules rules) : TaskRules(std::move(rules)) {}
  virtual ~TaskTargets() = default;

  /// Settles how the target files are to be read, before the survey.
  virtual void preview(const std::vector<Surveyed>& /*cases*/, const Config& /*config*/, DataSpec& /*spec*/,
                       Findings& /*findings*/) const {}
  /// Notes what `fit` needs to know of one case.
  virtual void survey(const RawCase& raw, const DataSpec& spec, Surveyed& found) const = 0;
  /// Chooses `spec.classes`, if the model learns labels, or else `spec.target`.
  virtual void fit(const std::vector<Surveyed>& cases, const Config& config, DataSpec& spec,
                   Findings& findings) const = 0;
  /// Fills in the example's `labels`, or else its `targets`, on the file's grid and in its units.
  virtual void encode(Image target, const DataSpec& spec, Example& example) const = 0;
  /// Finishes a training example's targets, once they are on the model's grid.
  virtual void prepare(Example& /*example*/) const {}
};

}  // namespace tapeline
