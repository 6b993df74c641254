// What a long call tells of its progress.
#pragma once

#include <tapeline/registry.h>

#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

using NamedNumbers = std::vector<std::pair<std::string, double>>;

/// One line of a run's metrics.jsonl.
struct StepRecord {
  /// From 1.
  int64_t step = 0;
  /// Unscaled, before the update.
  double loss = 0;
  double lr = 0;
  double loss_scale = 1;
  /// Whether the loss or a gradient was not finite, so that nothing was updated.
  bool skipped = false;
  /// Of the weights, running statistics, optimizer, scaler and EMA after the step.
  std::string fingerprint;
  /// The parts of the loss, each with its weight.
  NamedNumbers terms;
};

/// The outcome of a validation.
struct Scores {
  /// The name of the score that decides which weights are the best, such as "dice".
  std::string metric;
  double score = 0;
  bool lower_is_better = false;
  NamedNumbers others;
  /// A JSON object with further members for the log, none of them a number. It may be empty.
  std::string details;

  /// By how much `score` beats another. It is negative if it is worse.
  double lead_over(double other) const { return lower_is_better ? other - score : score - other; }
};

/// How a score is shown.
struct Metric {
  std::string name;
  std::string unit;
  int decimals = 4;

  /// As "Dice" or "PSNR (dB)".
  std::string heading() const { return unit.empty() ? name : name + " (" + unit + ")"; }
};

/// By `Scores::metric`. A score that is not here is shown by that name.
Registry<Metric>& metrics();
Metric find_metric(const std::string& key);
/// As "Dice 0.9132" or "PSNR 31.20 dB".
std::string describe_score(const std::string& metric, double score);

/// Hears what a long call is doing, on the calling thread. The library itself prints nothing.
class Monitor {
 public:
  virtual ~Monitor() = default;
  /// One that ignores everything.
  static Monitor& silent();

  virtual void note(const std::string& /*text*/) {}
  virtual void warning(const std::string& /*text*/) {}
  virtual void stepped(const StepRecord& /*record*/, int64_t /*total_steps*/) {}
  virtual void validated(int64_t /*step*/, const Scores& /*scores*/, bool /*is_best*/) {}
  /// Of a prediction or evaluation. A case that runs in parts gives fractions.
  virtual void progressed(double /*cases_done*/, int64_t /*total_cases*/) {}
  /// Of pretrained weights that are not in the cache yet.
  virtual void downloaded(int64_t /*bytes_done*/, int64_t /*total_bytes*/) {}
  /// Asked after each step, and during validations. A signal's number stops the run as that signal would.
  virtual int stop_signal() { return 0; }
};

inline Monitor& Monitor::silent() {
  static Monitor monitor;
  return monitor;
}

}  // namespace tapeline

#pragma GCC visibility pop
