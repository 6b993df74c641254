#include "train/loop/run_writer.h"

#include <sys/utsname.h>
#include <tapeline/autograd.h>
#include <tapeline/backend.h>
#include <tapeline/check.h>
#include <tapeline/files.h>

#include <cmath>

#include "train/config/schema.h"
#include "train/loop/starting_weights.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

void refuse_foreign_files(const RunFolder& folder) {
  for (const fs::path& file : {folder.record, folder.checkpoint, folder.config, folder.metrics, folder.model,
                               folder.best, folder.report, folder.start}) {
    if (!is_taken(file)) continue;
    fail<InputError>("{} holds a {} that a new run would replace: choose another folder", folder.path.string(),
                     file.filename().string());
  }
}

std::vector<ConfigDifference> refused_changes(const RunConfig& before, const RunConfig& now) {
  std::map<std::string, config::OnResume> rules;
  for (const config::Setting& setting : config::BoundConfig(now).settings) rules[setting.key] = setting.on_resume;
  const auto is_set = [](const std::string& value) { return value != "unset" && value != "null"; };
  std::vector<ConfigDifference> refused = differences(before, now);
  std::erase_if(refused, [&](const ConfigDifference& difference) {
    if (difference.key == "train.steps") return now.train.steps > before.train.steps;
    const config::OnResume rule = rules[difference.key];
    return rule == config::OnResume::Allowed ||
           (rule == config::OnResume::MayMove && is_set(difference.first) && is_set(difference.second));
  });
  return refused;
}

/// The warnings that judge a run's result start with this, so that a longer run can drop them.
constexpr std::string_view kPoorResult = "training has gained little: ";

bool validates_after(const TrainConfig& train, int64_t step) {
  return step > 0 && (step % *train.validate_every == 0 || step == train.steps);
}

Machine describe_machine(const Device& device, int processes) {
  utsname system{};
  uname(&system);
  // A GPU's bits depend on its model.
  std::string name = to_string(device);
  if (device != Device{}) name += " of " + device_types().at(device.type).status().description;
  return {fmt::format("{} {}", system.sysname, system.machine),
          instruction_set(),
          name,
          thread_count(),
          processes,
          portable_bits()};
}

/// Ends a validation when a signal has come.
struct InterruptingMonitor : ForwardingMonitor {
  struct Interruption {};

  InterruptingMonitor(Monitor& monitor, const StopSignals* stop) : ForwardingMonitor(monitor), signals(stop) {}
  void progressed(double done, int64_t total) override {
    ForwardingMonitor::progressed(done, total);
    if (stop_signal() != 0 || (signals != nullptr && signals->received() != 0)) throw Interruption();
  }

  const StopSignals* signals;
};

}  // namespace

// Of equal scores the later is the best, since its weights have learnt more; but only a better one renews patience.
bool rank_validation(RunRecord& record, int64_t step, const Validation& validation) {
  const ValidationRecord& last = record.last.emplace(ValidationRecord{validation.scores, step});
  // An infinite score is saved as null, and comes back as NaN.
  const bool has_rival = record.best && !std::isnan(record.best->score) && validation.meaningless.empty();
  const double lead = has_rival ? last.lead_over(record.best->score) : 1;
  const bool is_best = validation.finite && !(lead < 0);
  record.validations_since_best = is_best && lead > 0 ? 0 : record.validations_since_best + 1;
  if (is_best) record.best = last;
  return is_best;
}

RunWriter::RunWriter(const TrainOptions& options, ForwardingMonitor& monitor)
    : monitor_(&monitor), accepts_plugins_(options.accept_plugins) {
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
    monitor_->outer().warning(fmt::format("{}; going by the checkpoint alone", error.what()));
  }
}

void RunWriter::adopt_previous() {
  const RunConfig before = validated(previous_->config);  // Its plugins' tables are known by now.
  const RunConfig& now = job_->config();
  record_ = previous_->record;
  Provenance current = job_->provenance();
  // What the run started from may since have changed or gone, unless the run has nothing else to go on from.
  const bool has_own_weights = previous_->state || fs::exists(folder_->start);
  const auto keep_digest = [&](std::string Provenance::*digest, fs::path ModelConfig::*file) {
    if (now.model.*file == before.model.*file && (has_own_weights || (current.*digest).empty()))
      current.*digest = record_.provenance.*digest;
  };
  keep_digest(&Provenance::starting_weights_digest, &ModelConfig::init_from);
  keep_digest(&Provenance::encoder_weights_digest, &ModelConfig::encoder_weights);
  std::vector<ConfigDifference> refused = refused_changes(before, now);
  for (ConfigDifference& input : input_differences(record_.provenance, current)) refused.push_back(std::move(input));
  if (!refused.empty()) {
    fail<InputError>("cannot resume {}, because these differ from its run:\n{}", path().string(), describe(refused));
  }
  if (was_finished_ && is_done()) return;
  if (current.plugin_digests != record_.provenance.plugin_digests && !accepts_plugins_) {
    fail<InputError>(
        "cannot resume {}, because its plugins are other builds than those that it was trained with. If they compute "
        "the same, which `tapeline verify` can show, add --accept-plugins",
        path().string());
  }
  std::erase_if(record_.warnings, [](const std::string& text) { return text.starts_with(kPoorResult); });

  if (!previous_->state) {
    if (was_finished_)
      fail<InputError>("cannot extend the finished run in {}: its checkpoint is gone", path().string());
    if (record_.step > 0)
      monitor_->outer().warning(path().string() + " has no checkpoint, so training starts again at step 0");
    record_ = {};
  } else if (record_.provenance.numerics_version != current.numerics_version) {
    monitor_->warning(
        fmt::format("the run was trained under numerics version {} and goes on under {}: its bits will "
                    "differ from an uninterrupted run's, and `verify` cannot judge it",
                    record_.provenance.numerics_version, current.numerics_version));
    record_.mixed_numerics = true;
  } else if (bits_of(before) != bits_of(now)) {
    const auto name = [](const RunConfig& c) { return c.device + (c.portable_bits ? " with portable_bits" : ""); };
    monitor_->warning(fmt::format(
        "the run moves from {} to {}: its bits will differ from an uninterrupted run's, and `verify` cannot judge it",
        name(before), name(now)));
    record_.mixed_numerics = true;
  }
  if (record_.step > 0 && now.train.steps > before.train.steps) {
    record_.earlier_schedules.push_back({record_.step, before.train.steps});
  }
  record_.provenance = current;
  was_finished_ = false;
}

void RunWriter::claim_new_folder() {
  if (!folder_) folder_.emplace(make_new_run_folder());
  create_folder(path());
  lock_.emplace(path());
  refuse_foreign_files(*folder_);  // Another trainer may have come and gone while the data was read.
}

void RunWriter::restore(const Job& job, Learner& learner) {
  job_ = &job;
  learner_ = &learner;
  record_.provenance = job.provenance();
  if (previous_) adopt_previous();
  if (was_finished_) return;
  if (previous_ && previous_->state) {
    constexpr int64_t kMostTries = 64;
    if (job.config().deterministic && learner.has_hidden_state(std::min(record_.step, kMostTries))) {
      const std::string cause = fmt::format(
          "{} cannot be resumed exactly: its model or loss keeps a count or random numbers of its own, which no "
          "checkpoint "
          "holds. Let it ask training_step(), and draw from the run's stream",
          path().string());
      if (!accepts_plugins_) fail<InputError>("{}. To go on all the same, add --accept-plugins", cause);
      monitor_->warning(cause);
    }
    learner.load_state(*previous_->state);
    monitor_->note(fmt::format("Resuming after step {}", record_.step));
  } else if (previous_ && fs::exists(folder_->start)) {
    learner.load_starting_weights(folder_->start);
  } else {
    learner.load_starting_weights(*monitor_);
  }
}

void RunWriter::start(int processes, const StopSignals* signals) {
  const Job& job = *job_;
  signals_ = signals;
  machine_ = describe_machine(job.device(), processes);
  if (was_finished_) {
    record_.status = RunStatus::Finished;
    monitor_->note(path().string() + " is finished already");
    return;
  }
  if (!lock_) claim_new_folder();
  keep_replaced_files();
  previous_.reset();
  record_.val_cases = job.data().val_cases;
  saved_step_ = record_.step;
  record_.status = RunStatus::Running;
  if (record_.step == 0 && !record_.last) {
    for (const fs::path& outdated : {folder_->model, folder_->best, folder_->report}) fs::remove(outdated);
    write_record();
    if (has_starting_weights(job.config().model)) {
      save_model(folder_->start, job.description(), learner_->model().state_dict());
    } else {
      fs::remove(folder_->start);
    }
  } else {
    publish();
  }
  replace_file(folder_->config, to_yaml(job.config()));
  open_log();
  if (record_.best && !fs::exists(folder_->best)) {
    monitor_->warning(
        fmt::format("{} is gone, and with it the weights of step {}", folder_->best.string(), record_.best->step));
  }
  if (!owes_validation()) return;
  validate();
  save();
}

void RunWriter::keep_replaced_files() {
  std::vector<fs::path> files;
  if (record_.step == 0 && !record_.last) files = {folder_->model, folder_->best, folder_->report};
  if (record_.step == 0 && previous_ && previous_->record.step > 0) files.push_back(folder_->metrics);
  if (previous_ && fs::exists(folder_->config)) {
    const std::string text = read_file(folder_->config);
    if (text != previous_->config_text && text != to_yaml(job_->config())) files.push_back(folder_->config);
  }
  if (const std::optional<fs::path> copies = folder_->keep_copies(files)) {
    monitor_->note(fmt::format("{} keeps the files that this start replaces", copies->string()));
  }
}

void RunWriter::open_log() {
  int64_t steps = 0;
  log_.emplace(folder_->metrics, record_, [&](const LogEntry& entry) {
    report_.add(entry);
    steps += std::holds_alternative<StepRecord>(entry) ? 1 : 0;
  });
  if (steps >= record_.step) return;
  monitor_->warning(fmt::format("{} has no intact line for {} of the first {} steps", folder_->metrics.string(),
                                record_.step - steps, record_.step));
}

// Weights that were trained before may be better than all that come of them.
bool RunWriter::is_validation_step() const {
  const ModelConfig& model = job_->config().model;
  if (record_.step == 0) return !model.init_from.empty() && model.init_parts.empty();
  return validates_after(job_->config().train, record_.step);
}

// A validation's outcome is committed at once, so that best.safetensors is never ahead of the checkpoint.
bool RunWriter::saves_after(const TrainConfig& train, int64_t step) {
  return validates_after(train, step) || step % train.checkpoint_every == 0;
}

bool RunWriter::owes_validation() const {
  return is_validation_step() && !job_->data().val_cases.empty() &&
         (!record_.last || record_.last->step != record_.step);
}

bool RunWriter::is_done() const {
  const TrainConfig& train = job_->config().train;
  if (owes_validation()) return false;
  return record_.step >= train.steps || (train.patience && record_.validations_since_best >= *train.patience);
}

void RunWriter::add_step(const StepRecord& step) {
  const TrainConfig& train = job_->config().train;
  lock_->require_held();
  log_->append(step);
  report_.add(step);
  record_.step = step.step;
  record_.fingerprint = step.fingerprint;
  monitor_->stepped(step, train.steps);

  if (is_validation_step()) validate();
  if (saves_after(train, step.step)) save();
}

void RunWriter::validate() {
  require_finite_weights();
  Validation validation;
  if (!job_->data().val_cases.empty()) {
    // Only the last report needs the slow scores.
    const TrainConfig& train = job_->config().train;
    const bool may_be_last =
        record_.step == train.steps || (train.patience && record_.validations_since_best + 1 >= *train.patience);
    try {
      InterruptingMonitor monitor(*monitor_, signals_);
      validation = learner_->validate(record_.step, monitor, may_be_last);
    } catch (const InterruptingMonitor::Interruption&) {
      return;
    }
    add_validation(validation);
    if (is_done()) warn_of_poor_result(validation);
  }
  gather_warnings();
  replace_file(folder_->report, report_.html(title_of(path()), job_->config(), record_, validation.show));
}

void RunWriter::add_validation(const Validation& validation) {
  if (!validation.finite) monitor_->warning("the model's output is not finite for some validation cases");
  if (!validation.meaningless.empty())
    monitor_->warning(validation.meaningless + ", so the latest weights count as the best");
  const bool is_best = rank_validation(record_, record_.step, validation);
  lock_->require_held();
  log_->append(*record_.last);
  report_.add(*record_.last);
  monitor_->validated(record_.step, *record_.last, is_best);
}

void RunWriter::warn_of_poor_result(const Validation& latest) {
  if (!record_.best || !latest.meaningless.empty()) return;
  const ValidationRecord& best = *record_.best;
  const auto describe = [&](double score) { return describe_score(best.metric, score); };
  if (best.step == 0) {
    monitor_->warning(
        fmt::format("{}the starting weights score {} and the latest {}, so best.safetensors holds the starting "
                    "weights. Try more steps or a lower optimizer.lr, and keep the old cases in data.train",
                    kPoorResult, describe(best.score), describe(latest.scores.score)));
  }
  if (latest.baseline && best.lead_over(latest.baseline->score) < latest.baseline->margin) {
    monitor_->warning(
        fmt::format("{}the best weights score {}, and {} scores {}. Try more steps, and check the targets", kPoorResult,
                    describe(best.score), latest.baseline->name, describe(latest.baseline->score)));
  }
}

void RunWriter::gather_warnings() {
  for (const std::string& text : monitor_->warnings) {
    if (std::ranges::count(record_.warnings, text) == 0) record_.warnings.push_back(text);
  }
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
  lock_->require_held();
  log_->sync();
  gather_warnings();
  folder_->write_checkpoint(job_->config(), record_, learner_->state());
  saved_step_ = record_.step;
  publish();
}

void RunWriter::publish() {
  const NamedTensors weights = learner_->published_weights();
  SavedModel saved = job_->description();
  saved.fitted = fitted_at(record_.step, record_);
  save_model(folder_->model, saved, weights);
  if (record_.best && record_.best->step == record_.step) save_model(folder_->best, saved, weights);
  write_record();
}

void RunWriter::write_record() {
  gather_warnings();
  lock_->require_held();
  replace_file(folder_->record, to_text(record_, machine_));
}

void RunWriter::close() {
  if (was_finished_) return;
  if (saved_step_ != record_.step) save();
  if (is_done() && record_.step < job_->config().train.steps) {
    monitor_->note(
        fmt::format("Stopping early: no better score in the last {} validations", record_.validations_since_best));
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
