#include <tapeline/check.h>
#include <tapeline/trainer.h>

#include <cmath>
#include <cstring>

#include "train/loop/memory_plan.h"
#include "train/loop/validation.h"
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
    reason = "it was resumed under another numerics version or on a device with other bits";
  } else if (recorded != numerics_version()) {
    reason = fmt::format("it was trained under numerics version {} (tapeline {}), and this is {}", recorded,
                         saved.record.provenance.version, numerics_version());
  }
  if (!reason.empty()) fail<InputError>("cannot verify {}: {}", run.string(), reason);
}

/// The run's own settings. With portable bits the CPU stands in for a missing GPU, unless one was asked for.
Config config_to_repeat(const RunFolder& folder, Config config, const VerifyOptions& options, Monitor& monitor) {
  const Config recorded = folder.read().config;
  if (bits_of(config) != bits_of(recorded)) {
    monitor.warning(fmt::format("the run has the bits of {}, which {} follows only to rounding; see portable_bits",
                                bits_of(recorded), config.device));
  }
  const auto names_device = [](const std::string& setting) { return setting.starts_with("device="); };
  if (!config.portable_bits || std::ranges::any_of(options.overrides, names_device)) return config;
  try {
    const EngineSettings without_libraries(fusion(), true, true);
    require_device(Device::parse(config.device));
  } catch (const InputError&) {
    monitor.note(
        fmt::format("Verifying on the CPU: {} is not available, and the run has portable_bits", config.device));
    config.device = "cpu";
  }
  return config;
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

/// A file of the run, which must hold the tensors of one of the steps from `first` to `last`.
struct SavedTensors {
  fs::path file;
  int64_t first, last;
  TensorFile contents = load_safetensors(file);
  bool is_matched = false;
};

/// A run that was killed, or is still going, may have saved after it wrote run.json. One that diverged names the step
/// that failed, and not the last one saved.
std::vector<SavedTensors> saved_tensors(const RunFolder& folder, const RunRecord& record, int64_t logged_steps) {
  const bool is_open = record.status == RunStatus::Running;
  const int64_t first = record.status == RunStatus::Diverged ? 1 : record.step,
                best = record.best ? record.best->step : 0;
  std::vector<SavedTensors> files;
  for (const fs::path& file : {folder.model, folder.checkpoint}) {
    if (fs::exists(file)) files.push_back({file, first, is_open ? logged_steps : record.step});
  }
  if (fs::exists(folder.best)) files.push_back({folder.best, best, is_open ? logged_steps : best});
  return files;
}

/// What is wrong with the file, or nothing.
std::string judge(const SavedTensors& saved, const RunFolder& folder, const Job& job) {
  if (!saved.is_matched) {
    return fmt::format("{} does not hold the weights of {}", saved.file.string(),
                       saved.first == saved.last && saved.last > 0 ? fmt::format("step {}", saved.last) : "this run");
  }
  if (saved.file == folder.checkpoint) return "";
  const ModelDescription found = load_model(saved.file).description;
  const ModelDescription& own = job.description();
  if (found.type == own.type && found.options == own.options && found.data.to_text() == own.data.to_text()) return "";
  return saved.file.string() + " describes another model, or other data, than the run's";
}

/// What differs between a step and its line in the log, or in run.json's claims about it.
std::string judge(const StepRecord& repeated, const StepRecord& logged, const RunRecord& record, const Job& job,
                  const Learner& learner) {
  if (repeated.fingerprint != logged.fingerprint || (repeated.loss != logged.loss && std::isfinite(repeated.loss))) {
    return fmt::format("step {} gave the fingerprint {} (loss {}), but the run recorded {} (loss {})", repeated.step,
                       repeated.fingerprint, repeated.loss, logged.fingerprint, logged.loss);
  }
  if (repeated.step == record.step && repeated.fingerprint != record.fingerprint) {
    return fmt::format("step {} gave the fingerprint {}, but run.json has {}", repeated.step, repeated.fingerprint,
                       record.fingerprint);
  }
  if (!record.best || record.best->step != repeated.step) return "";
  const double score = run_validation(job, learner, Monitor::silent()).evaluation.score;
  if (score == record.best->score) return "";
  return fmt::format("step {} scores {} in validation, but run.json has {}", repeated.step, score, record.best->score);
}

}  // namespace

Verification verify_run(const fs::path& run, const VerifyOptions& options, Monitor& monitor) {
  if (options.steps.value_or(1) < 1) fail<InputError>("--steps must be at least 1, not {}", *options.steps);
  const RunFolder folder(run);
  const SavedRun saved = folder.read(options.overrides);
  require_verifiable(saved, run);
  const int64_t logged_steps = count_logged_steps(folder, saved.record);
  const int64_t steps = std::min(logged_steps, options.steps.value_or(INT64_MAX));
  std::vector<SavedTensors> files = saved_tensors(folder, saved.record, logged_steps);
  if (saved.record.best && !fs::exists(folder.best)) monitor.warning(folder.best.string() + " is missing");

  const int64_t bytes_at_start = resident_bytes();
  const Job job(config_to_repeat(folder, saved.config, options, monitor), monitor, saved.record.provenance.data_format);
  const bool has_own_start = fs::exists(folder.start);
  Provenance current = job.provenance();
  if (has_own_start) {
    current.starting_weights_digest = saved.record.provenance.starting_weights_digest;
    current.encoder_weights_digest = saved.record.provenance.encoder_weights_digest;
  }
  if (const auto inputs = input_differences(saved.record.provenance, current); !inputs.empty()) {
    fail<InputError>("cannot verify {}, because these differ from its record:\n{}", run.string(), describe(inputs));
  }
  const ProcessGroup alone;
  plan_memory(job, alone, monitor, bytes_at_start);
  Learner learner(job, alone);
  has_own_start ? learner.load_starting_weights(folder.start) : learner.load_starting_weights(monitor);
  learner.prefetch(0, steps);

  MetricsReader log(folder.metrics);
  for (int64_t step = 1; step <= steps; ++step) {
    const StepRecord recorded = log.next_step().value_or(StepRecord{});
    const StepRecord repeated = learner.step(job.learning_rate(step, saved.record.earlier_schedules));
    if (std::string difference = judge(repeated, recorded, saved.record, job, learner); !difference.empty())
      return {step - 1, std::move(difference), step};
    for (SavedTensors& file : files) {
      if (file.is_matched || step < file.first || step > file.last) continue;
      const NamedTensors own = file.file == folder.checkpoint ? learner.state() : learner.published_weights();
      file.is_matched = compare_tensors({own}, file.contents).empty();
    }
    monitor.stepped(repeated, steps);
  }
  for (const SavedTensors& file : files) {
    if (std::string difference = file.last <= steps ? judge(file, folder, job) : ""; !difference.empty())
      return {steps, std::move(difference)};
  }
  return {steps};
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
