// Cross-validation: an ordinary run for each fold, and scores over all their held-out predictions.
#include <tapeline/files.h>
#include <tapeline/trainer.h>

#include <set>
#include <utility>

#include "train/config/folds.h"
#include "train/distributed/process_group.h"
#include "train/imaging/predict/evaluation.h"
#include "train/imaging/report/comparison.h"
#include "train/imaging/report/score_files.h"
#include "train/loop/job.h"
#include "train/run/study_folder.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// Passes on what the folds tell, but each warning only once.
class StudyMonitor : public Monitor {
 public:
  StudyMonitor(Monitor& outer, std::function<void()> on_first_step)
      : outer_(&outer), on_first_step_(std::move(on_first_step)) {}

  void note(const std::string& text) override { outer_->note(text); }
  void warning(const std::string& text) override {
    if (warnings_.insert(text).second) outer_->warning(text);
  }
  void stepped(const StepRecord& record, int64_t total_steps) override {
    if (on_first_step_) std::exchange(on_first_step_, nullptr)();
    outer_->stepped(record, total_steps);
  }
  void validated(int64_t step, const Scores& scores, bool is_best) override {
    outer_->validated(step, scores, is_best);
  }
  void progressed(double images_done, int64_t total_images) override { outer_->progressed(images_done, total_images); }
  void downloaded(int64_t bytes, int64_t total_bytes) override { outer_->downloaded(bytes, total_bytes); }

 private:
  Monitor* outer_;
  std::function<void()> on_first_step_;
  std::set<std::string> warnings_;
};

void require_own_folder(const StudyFolder& study, int64_t folds) {
  if (study.holds_study()) {
    if (const int64_t before = study.read_record().folds; before != folds)
      fail<InputError>("{} holds a study of {} folds, not {}: choose another folder", study.path.string(), before,
                       folds);
    return;
  }
  if (RunFolder(study.path).holds_run())
    fail<InputError>("{} holds a single run, not a study: choose another folder", study.path.string());
  for (const fs::path& file : {study.record, study.config, study.scores, study.table, study.report}) {
    if (!is_taken(file)) continue;
    fail<InputError>("{} holds a {} that a new study would replace: choose another folder", study.path.string(),
                     file.filename().string());
  }
}

/// Records the study as unfinished. It waits until a fold has accepted the config, so that a wrong one changes nothing.
void begin(const StudyFolder& study, const Config& config, int64_t folds, Monitor& monitor) {
  replace_file(study.record, to_text(StudyRecord{folds}));
  const std::string text = to_yaml(config);
  if (fs::exists(study.config) && read_file(study.config) != text) {
    const std::optional<fs::path> copies = RunFolder(study.path).keep_copies({study.config});
    monitor.note(fmt::format("{} keeps the study's earlier config", copies.value_or("").string()));
  }
  replace_file(study.config, text);
}

Evaluation write_scores(const StudyFolder& study, const Config& config, Monitor& monitor) {
  monitor.note("Scoring the held-out predictions");
  const PredictOptions options{
      .device = Device::parse(config.device), .scores = config.scores, .portable_bits = config.portable_bits};
  RunSummary summary(study.path);
  summary.score_held_out(options, monitor);
  std::vector<fs::path> latest_models;
  for (const RunFolder& fold : summary.runs) latest_models.push_back(fold.model);
  const Evaluation latest =
      summary.chose_checkpoint ? evaluate_held_out(latest_models, options, monitor) : summary.held_out;

  summary.progress.best = ValidationRecord{summary.held_out, summary.progress.step};
  summary.progress.last = ValidationRecord{latest, summary.progress.step};
  replace_file(study.scores, study_scores_text(summary.held_out, latest));
  replace_file(study.table, scores_csv(summary.held_out));
  replace_file(study.report, study_html(summary));
  replace_file(study.record, to_text(StudyRecord{summary.folds, summary.progress.best, summary.progress.last}));
  return std::move(summary.held_out);
}

}  // namespace

StudyResult train_folds(const Config& config, int64_t folds, const TrainOptions& options, Monitor& monitor) {
  if (folds < 2 || folds > kMaxFolds) fail<InputError>("--folds must be from 2 to {}, not {}", kMaxFolds, folds);
  if (options.resume && options.out.empty()) fail<InputError>("--resume needs the study's folder: give it with --out");
  Config settings = config;
  settings.data.val_fold = Fold{folds, 0};
  settings = validated(settings);
  const Launch launch = Launch::from_environment();
  // A process without work would not hear that a fold was stopped.
  if (const int64_t most = micro_batch_count(settings.train); launch.size > most) {
    fail<InputError>(
        "a study needs a micro-batch for each of its {} processes, but has {}: lower train.micro_batch_size",
        launch.size, most);
  }

  const bool writes = launch.rank == 0;
  const StudyFolder study(options.out.empty() && writes ? make_new_run_folder() : options.out);
  if (writes) require_own_folder(study, folds);
  if (writes && std::holds_alternative<Folders>(config.data.val) && !config.data.val_fold)
    monitor.note("the folds divide data.train, so the folders of data.val take no part");
  StudyMonitor told(monitor, [&] {
    begin(study, settings, folds, monitor);
    for (const fs::path& outdated : {study.scores, study.table, study.report}) fs::remove(outdated);
  });
  StudyResult result{study.path};
  for (int64_t index = 0; index < folds; ++index) {
    if (writes) monitor.note(fmt::format("Fold {} ({} of {})", index, index + 1, folds));
    Config own = settings;
    own.data.val_fold = Fold{folds, index};
    TrainOptions resumed = options;
    resumed.out = study.fold(index).path;
    resumed.resume = true;
    if (result.folds.emplace_back(train(own, resumed, told)).signal != 0) return result;
  }
  const auto is_finished = [](const TrainResult& fold) { return fold.status == RunStatus::Finished; };
  if (!writes || !std::ranges::all_of(result.folds, is_finished)) return result;
  begin(study, settings, folds, monitor);
  result.evaluation = write_scores(study, settings, told);
  return result;
}

}  // namespace tapeline
