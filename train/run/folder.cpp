// Reading and writing the files of runs and studies.
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <xxhash.h>

#include <ctime>

#include "train/run/record.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRecordKey = "tapeline.run";
constexpr const char* kConfigKey = "tapeline.config";

}  // namespace

RunFolder::RunFolder(const fs::path& path)
    : path(path),
      config(path / "config.yaml"),
      record(path / "run.json"),
      metrics(path / "metrics.jsonl"),
      model(path / "model.safetensors"),
      best(path / "best.safetensors"),
      checkpoint(path / "checkpoint.safetensors"),
      report(path / "report.html"),
      start(path / "starting_weights.safetensors") {}

bool RunFolder::holds_run() const { return fs::exists(record) || fs::exists(checkpoint); }

fs::path RunFolder::preferred_model() const {
  if (fs::exists(best)) return best;
  if (fs::exists(model)) return model;
  fail<InputError>("{}: holds neither best.safetensors nor model.safetensors", path.string());
}

RunRecord RunFolder::read_record() const {
  if (!fs::exists(record)) fail<InputError>("{}: is not a run folder, since it has no run.json", path.string());
  return parse_record(read_file(record), record);
}

SavedRun RunFolder::read(const std::vector<std::string>& overrides) const {
  RunRecord progress = read_record();
  const RunConfig settings = load_config(config, overrides);
  return {settings, std::move(progress), std::nullopt, to_yaml(settings)};
}

SavedRun RunFolder::read_checkpoint() const {
  try {
    TensorFile file = load_safetensors(checkpoint);
    for (const char* key : {kChecksumKey, kRecordKey, kConfigKey}) {
      if (!file.metadata.contains(key)) fail<InputError>("{}: its metadata lacks {}", checkpoint.string(), key);
    }
    RunRecord progress = parse_record(file.metadata[kRecordKey], checkpoint);
    const std::string text = file.metadata[kConfigKey];
    return {parse_config(text, checkpoint), std::move(progress), std::move(file), text};
  } catch (const InputError& error) {
    fail<InputError>("{}\nThe checkpoint cannot be used. Restore it, or remove it to train again from step 0.",
                     error.what());
  }
}

void RunFolder::write_checkpoint(const RunConfig& settings, const RunRecord& progress,
                                 const NamedTensors& state) const {
  save_safetensors(checkpoint, {state, {{kRecordKey, to_text(progress)}, {kConfigKey, to_yaml(settings)}}});
}

std::optional<fs::path> RunFolder::keep_copies(const std::vector<fs::path>& files) const {
  if (std::ranges::none_of(files, [](const fs::path& file) { return fs::exists(file); })) return std::nullopt;
  int number = 1;
  while (is_taken(path / "earlier" / std::to_string(number))) ++number;
  fs::path copies = path / "earlier" / std::to_string(number);
  create_folder(copies);
  for (const fs::path& file : files) {
    if (!fs::exists(file)) continue;
    replace_file_with(copies / file.filename(), [&](const fs::path& copy) { fs::copy_file(file, copy); });
  }
  return copies;
}

fs::path make_new_run_folder() {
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

std::string file_digest(const fs::path& file) {
  const std::string bytes = read_file(file);
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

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
