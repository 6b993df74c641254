#include "train/run/study_folder.h"

#include <fmt/core.h>
#include <tapeline/files.h>

namespace tapeline {

namespace fs = std::filesystem;

StudyFolder::StudyFolder(const fs::path& path)
    : path(path),
      config(path / "config.yaml"),
      record(path / "study.json"),
      scores(path / "scores.json"),
      table(path / "scores.csv"),
      report(path / "report.html") {}

bool StudyFolder::holds_study() const { return fs::exists(record); }
StudyRecord StudyFolder::read_record() const { return parse_study_record(read_file(record), record); }
RunFolder StudyFolder::fold(int64_t index) const { return RunFolder(path / fmt::format("fold{}", index)); }

std::vector<RunFolder> runs_in(const fs::path& folder) {
  const StudyFolder study(folder);
  if (!study.holds_study()) return {RunFolder(folder)};
  std::vector<RunFolder> folds;
  for (int64_t index = 0, count = study.read_record().folds; index < count; ++index) folds.push_back(study.fold(index));
  return folds;
}

bool validation_chose(const fs::path& model_file, const SavedRun& run) {
  const RunRecord& record = run.record;
  if (!record.best || !record.last) return false;
  if (record.status == RunStatus::Finished && record.step < run.config.train.steps) return true;  // By patience.
  return model_file.filename() == RunFolder("").best &&
         (record.best->step != record.last->step || !record.earlier_schedules.empty() ||
          record.last->step > run.config.train.validate_every);
}

}  // namespace tapeline
