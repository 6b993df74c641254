#include "train/loop/run_writer.h"

#include <sys/utsname.h>
#include <tapeline/autograd.h>

#include <ctime>

#include "framework/base/check.h"
#include "framework/base/files.h"
#include "framework/planner/runtime.h"
#include "train/loop/validation.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// As runs/2025-01-31_142501.
fs::path make_new_folder() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> stamp{};
  std::strftime(stamp.data(), stamp.size(), "%Y-%m-%d_%H%M%S", localtime_r(&now, &local));
  create_folder("runs");
  for (int attempt = 1;; ++attempt) {
    fs::path path = fs::path("runs") / (attempt == 1 ? stamp.data() : fmt::format("{}_{}", stamp.data(), attempt));
    if (fs::create_directory(path)) return path;
  }
}

void refuse_foreign_files(const RunFolder& folder) {
  for (const fs::path& file :
       {folder.record, folder.checkpoint, folder.config, folder.metrics, folder.model, folder.best, folder.report}) {
    if (!fs::exists(file)) continue;
    fail<InputError>("{} holds a {} that a new run would replace: choose another folder", folder.path.string(),
                     file.filename().string());
  }
}

bool may_change_on_resume(const ConfigDifference& difference) {
  for (const char* key :
       {"train.validate_every", "train.checkpoint_every", "train.patience", "data.cache_mib", "device"}) {
    if (difference.key == key) return true;
  }
  const auto is_set = [](const std::string& value) { return value != "unset" && value != "null"; };
  return is_path_setting(difference.key) && is_set(difference.first) && is_set(difference.second);
}

Machine describe_machine(const Device& device, int processes) {
  utsname system{};
  uname(&system);
  // A GPU's bits depend on its model.
  std::string name = to_string(device);
  if (device != Device{}) name += " of " + device_types().at(device.type).status().description;
  return {fmt::format("{} {}", system.sysname, system.machine), instruction_set(), name, thread_count(), processes};
}

}  // namespace

RunWriter::RunWriter(const TrainOptions& options, Monitor& monitor) : monitor_(&monitor) {
  if (options.out.empty()) {
    if (options.resume) fail<InputError>("--resume needs the run's folder: give it with --out");
    return;
  }
  const RunFolder& folder = folder_.emplace(options.out);
  if (!folder.holds_run()) {
    refuse_foreign_files(folder);
    return;
  }
  lock_.emplace(folder.path);
  if (!options.resume) {
    fail<InputError>("{} already holds a run: continue it with --resume, or choose another folder",
                     folder.path.string());
  }
  read_previous();
}

void RunWriter::read_previous() {
  if (!fs::exists(folder_->checkpoint)) {
    // A run that was killed between its first two files has no config, and nothing to lose.
    const RunRecord record = folder_->read_record();
    if (record.step > 0 || fs::exists(folder_->config)) previous_ = folder_->read();
    was_finished_ = record.status == RunStatus::Finished;
    return;
  }
  previous_ = folder_->read_checkpoint();
  try {
    was_finished_ = folder_->read_record().status == RunStatus::Finished;
  } catch (const InputError& error) {
    monitor_->warning(fmt::format("{}; going by the checkpoint alone", error.what()));
  }
}

std::optional<uint64_t> RunWriter::drawn_seed() const {
  return previous_ && !previous_->config.deterministic ? previous_->config.seed : std::nullopt;
}

void RunWriter::adopt_previous() {
  const Config& before = previous_->config;
  const Config& now = job_->config();
  record_ = previous_->record;
  Provenance current = job_->provenance();
  if (current.starting_weights_digest.empty() && now.model.init_from == before.model.init_from) {
    current.starting_weights_digest = record_.provenance.starting_weights_digest;
  }
  std::vector<ConfigDifference> refused = differences(before, now);
  std::erase_if(refused, [&](const ConfigDifference& difference) {
    return difference.key == "train.steps" ? now.train.steps > before.train.steps : may_change_on_resume(difference);
  });
  for (ConfigDifference& input : input_differences(record_.provenance, current)) refused.push_back(std::move(input));
  if (!refused.empty()) {
    fail<InputError>("cannot resume {}, because these differ from its run:\n{}", path().string(), describe(refused));
  }
  if (was_finished_ && is_done()) return;

  if (!previous_->state) {
    if (was_finished_)
      fail<InputError>("cannot extend the finished run in {}: its checkpoint is gone", path().string());
    if (record_.step > 0) monitor_->warning(path().string() + " has no checkpoint, so training starts again at step 0");
    record_ = {};
  } else if (record_.provenance.numerics_version != current.numerics_version) {
    monitor_->warning(
        fmt::format("the run was trained under numerics version {} and goes on under {}: its bits will "
                    "differ from an uninterrupted run's, and `verify` cannot judge it",
                    record_.provenance.numerics_version, current.numerics_version));
    record_.mixed_numerics = true;
  } else if (Device::parse(before.device).type != job_->device().type) {
    monitor_->warning(fmt::format(
        "the run moves from {} to {}: its bits will differ from an uninterrupted run's, and `verify` cannot judge it",
        before.device, now.device));
    record_.mixed_numerics = true;
  }
  if (record_.step > 0 && now.train.steps > before.train.steps) {
    record_.earlier_schedules.push_back({record_.step, before.train.steps});
  }
  record_.provenance = current;
  was_finished_ = false;
}

void RunWriter::claim_new_folder() {
  if (!folder_) folder_.emplace(make_new_folder());
  create_folder(path());
  lock_.emplace(path());
  refuse_foreign_files(*folder_);  // Another trainer may have come and gone while the data was read.
}

void RunWriter::start(const Job& job, Learner& learner, int processes) {
  job_ = &job;
  learner_ = &learner;
  machine_ = describe_machine(job.device(), processes);
  record_.provenance = job.provenance();
  if (previous_) adopt_previous();
  if (was_finished_) {
    record_.status = RunStatus::Finished;
    monitor_->note(path().string() + " is finished already");
    return;
  }
  if (previous_ && previous_->state) {
    learner.load_state(*previous_->state);
    monitor_->note(fmt::format("Resuming after step {}", record_.step));
  } else {
    learner.load_starting_weights();
  }
  previous_.reset();

  if (!lock_) claim_new_folder();
  saved_step_ = record_.step;
  record_.status = RunStatus::Running;
  if (record_.step == 0) {
    for (const fs::path& outdated : {folder_->model, folder_->best, folder_->report}) fs::remove(outdated);
    write_record();
  } else {
    publish();
  }
  replace_file(folder_->config, to_yaml(job.config()));
  open_log();
}

void RunWriter::open_log() {
  MetricsReader reader(folder_->metrics);
  int64_t bytes = 0, last_step = 0;
  while (const std::optional<LogEntry> entry = record_.step > 0 ? reader.next() : std::nullopt) {
    const int64_t step = std::visit([](const auto& record) { return record.step; }, *entry);
    if (step > record_.step) break;
    report_.add(*entry);
    bytes = reader.bytes();
    last_step = step;
  }
  if (last_step < record_.step) {
    monitor_->warning(
        fmt::format("{} has lost steps {} to {}", folder_->metrics.string(), last_step + 1, record_.step));
  }
  log_.emplace(folder_->metrics, bytes);
}

bool RunWriter::is_done() const {
  const TrainConfig& train = job_->config().train;
  return record_.step >= train.steps || (train.patience && record_.validations_since_best >= *train.patience);
}

void RunWriter::add_step(const StepRecord& step) {
  const TrainConfig& train = job_->config().train;
  log_->append(step);
  report_.add(step);
  record_.step = step.step;
  record_.fingerprint = step.fingerprint;
  monitor_->stepped(step, train.steps);

  const bool validates = step.step % *train.validate_every == 0 || step.step == train.steps;
  if (validates) validate();
  // A validation's outcome is committed at once, so that best.safetensors is never ahead of the checkpoint.
  if (validates || step.step % train.checkpoint_every == 0) save();
}

void RunWriter::validate() {
  require_finite_weights();
  Validation validation;
  if (!job_->dataset().files(Split::Val).empty()) {
    validation = run_validation(*job_, *learner_, *monitor_);
    const ValidationRecord& last = record_.last.emplace(ValidationRecord{validation.evaluation, record_.step});
    const bool is_best = validation.finite && (!record_.best || last.score > record_.best->score);
    if (is_best) record_.best = last;
    record_.validations_since_best = is_best ? 0 : record_.validations_since_best + 1;
    log_->append(last);
    report_.add(last);
    monitor_->validated(record_.step, last, is_best);
  }
  const std::string title = fs::weakly_canonical(fs::absolute(folder_->report)).parent_path().filename().string();
  replace_file(folder_->report,
               report_.html(title, job_->config(), record_, validation.evaluation, validation.gallery));
}

// Finite gradients can still move a weight out of range, and that state must not replace a good checkpoint.
void RunWriter::require_finite_weights() {
  const NoGradScope no_grad;
  const NamedTensors weights = learner_->model().state_dict();
  std::vector<Tensor> counts;
  for (const auto& entry : weights) counts.push_back(sum(logical_not(isfinite(entry.second)).to(DType::Float32)));
  const std::vector<float> found = stack(counts).to_vector();
  for (size_t index = 0; index < weights.size(); ++index) {
    if (found[index] == 0) continue;
    throw DivergenceError(record_divergence(
        record_.step, fmt::format("the update made {} not finite. Try a lower optimizer.lr.", weights[index].first)));
  }
}

void RunWriter::save() {
  require_finite_weights();
  log_->sync();
  folder_->write_checkpoint(job_->config(), record_, learner_->state());
  saved_step_ = record_.step;
  publish();
}

void RunWriter::publish() {
  const NamedTensors weights = learner_->published_weights();
  save_model(folder_->model, job_->description(), weights);
  if (record_.best && record_.best->step == record_.step) save_model(folder_->best, job_->description(), weights);
  write_record();
}

void RunWriter::write_record() const { replace_file(folder_->record, to_text(record_, machine_)); }

void RunWriter::close() {
  if (was_finished_) return;
  if (saved_step_ != record_.step) save();
  if (is_done() && record_.step < job_->config().train.steps) {
    monitor_->note(fmt::format("Stopping early: no better score since step {}", record_.best ? record_.best->step : 0));
  }
  record_.status = is_done() ? RunStatus::Finished : RunStatus::Stopped;
  write_record();
}

std::string RunWriter::record_divergence(int64_t step, const std::string& cause) {
  record_.status = RunStatus::Diverged;
  record_.error = fmt::format("training diverged at step {}: {}", step, cause);
  if (saved_step_ > 0) record_.error += fmt::format(" The checkpoint of step {} is kept.", saved_step_);
  write_record();
  return record_.error;
}

}  // namespace tapeline
