#include <tapeline/trainer.h>

#include <cmath>
#include <cstring>

#include "framework/base/check.h"
#include "train/loop/learner.h"
#include "train/run/folder.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

std::vector<TensorDifference> compare_tensors(const TensorFile& first, const TensorFile& second) {
  std::vector<TensorDifference> found;
  for (const auto& [name, tensor] : first.tensors) {
    const Tensor other = second.find(name);
    if (!other.defined() || other.shape() != tensor.shape()) {
      found.push_back({name});
      continue;
    }
    const std::vector<float> a = tensor.to_vector(), b = other.to_vector();
    if (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0) continue;
    double largest = 0;
    for (size_t index = 0; index < a.size(); ++index)
      largest = std::fmax(largest, std::abs(double{a[index]} - b[index]));
    found.push_back({name, largest});
  }
  for (const auto& entry : second.tensors) {
    if (!first.find(entry.first).defined()) found.push_back({entry.first});
  }
  return found;
}

void require_verifiable(const SavedRun& saved, const fs::path& run) {
  const int recorded = saved.record.provenance.numerics_version;
  std::string reason;
  if (!saved.config.deterministic) {
    reason = "it was trained with deterministic: false";
  } else if (saved.record.mixed_numerics) {
    reason = "it was resumed under another numerics version or on another kind of device";
  } else if (recorded != numerics_version()) {
    reason = fmt::format("it was trained under numerics version {} (tapeline {}), and this is {}", recorded,
                         saved.record.provenance.version, numerics_version());
  }
  if (!reason.empty()) fail<InputError>("cannot verify {}: {}", run.string(), reason);
}

/// A log that has lost lines would let a comparison pass on less than the whole run.
int64_t count_logged_steps(const RunFolder& folder, const RunRecord& record) {
  MetricsReader log(folder.metrics);
  int64_t count = 0;
  for (auto step = log.next_step(); step && step->step == count + 1; step = log.next_step()) ++count;
  if (count < std::max<int64_t>(record.step, 1)) {
    fail<InputError>("{}: step {} is missing or damaged", folder.metrics.string(), count + 1);
  }
  return count;
}

}  // namespace

Verification verify_run(const fs::path& run, const VerifyOptions& options, Monitor& monitor) {
  if (options.steps.value_or(1) < 1) fail<InputError>("--steps must be at least 1, not {}", *options.steps);
  const RunFolder folder(run);
  const SavedRun saved = folder.read(options.overrides);
  require_verifiable(saved, run);
  const int64_t steps = std::min(count_logged_steps(folder, saved.record), options.steps.value_or(INT64_MAX));

  const Job job(saved.config, monitor);
  if (const auto inputs = input_differences(saved.record.provenance, job.provenance()); !inputs.empty()) {
    fail<InputError>("cannot verify {}, because these differ from its record:\n{}", run.string(), describe(inputs));
  }
  const ProcessGroup alone;
  Learner learner(job, alone);
  learner.load_starting_weights();
  learner.prefetch(0, steps);

  MetricsReader log(folder.metrics);
  for (int64_t step = 1; step <= steps; ++step) {
    const StepRecord recorded = log.next_step().value_or(StepRecord{});
    const StepRecord repeated = learner.step(job.learning_rate(step, saved.record.earlier_schedules));
    if (repeated.fingerprint != recorded.fingerprint) {
      return {step - 1,
              fmt::format("step {} gave the fingerprint {} (loss {}), but the run recorded {} (loss {})", step,
                          repeated.fingerprint, repeated.loss, recorded.fingerprint, recorded.loss),
              step};
    }
    monitor.stepped(repeated, steps);
  }

  const bool saved_this_step = steps == saved.record.step && (saved.record.status == RunStatus::Finished ||
                                                              saved.record.status == RunStatus::Stopped);
  if (!saved_this_step || !fs::exists(folder.model)) return {steps};
  const auto tensors = compare_tensors({learner.published_weights()}, load_safetensors(folder.model));
  if (tensors.empty()) return {steps};
  return {steps, fmt::format("{} does not hold the weights of step {}: {} differs", folder.model.string(), steps,
                             tensors.front().name)};
}

RunDifference diff_runs(const fs::path& first, const fs::path& second) {
  const RunFolder folder_a(first), folder_b(second);
  const SavedRun a = folder_a.read(), b = folder_b.read();
  RunDifference result;
  result.steps = {count_logged_steps(folder_a, a.record), count_logged_steps(folder_b, b.record)};
  MetricsReader log_a(folder_a.metrics), log_b(folder_b.metrics);
  for (int64_t step = 1; step <= std::max(result.steps[0], result.steps[1]); ++step) {
    const std::optional<StepRecord> x = log_a.next_step(), y = log_b.next_step();
    if (x && y && x->fingerprint == y->fingerprint) continue;
    result.first_differing_step = step;
    break;
  }
  result.identical = !result.first_differing_step;

  if (fs::exists(folder_a.model) && fs::exists(folder_b.model)) {
    result.tensors = compare_tensors(load_safetensors(folder_a.model), load_safetensors(folder_b.model));
  }
  result.config = differences(a.config, b.config);
  const Provenance &x = a.record.provenance, &y = b.record.provenance;
  result.provenance = input_differences(x, y);
  if (x.version != y.version) result.provenance.push_back({"version", x.version, y.version});
  if (x.numerics_version != y.numerics_version) {
    result.provenance.push_back(
        {"numerics version", std::to_string(x.numerics_version), std::to_string(y.numerics_version)});
  }
  return result;
}

}  // namespace tapeline
