#pragma once

#include "train/imaging/report/curve.h"
#include "train/imaging/report/gallery.h"
#include "train/run/record.h"

namespace tapeline {

/// Follows a run's log, and makes report.html: one page that loads nothing and runs no script.
class Report {
 public:
  void add(const LogEntry& entry);
  /// `latest` and `gallery` are empty for a run without validation.
  std::string html(const std::string& title, const Config& config, const RunRecord& record, const Evaluation& latest,
                   const Gallery& gallery) const;
  const Curve& loss() const { return loss_; }
  const Curve& score() const { return score_; }

 private:
  Curve loss_, score_, lr_, log_scale_;
  int64_t skipped_steps_ = 0;
};

}  // namespace tapeline
