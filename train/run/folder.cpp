#include "train/run/folder.h"

#include <tapeline/check.h>
#include <tapeline/files.h>

#include <ctime>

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
  const Config settings = load_config(config, overrides);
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

void RunFolder::write_checkpoint(const Config& settings, const RunRecord& progress, const NamedTensors& state) const {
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

}  // namespace tapeline
