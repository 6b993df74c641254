#include "train/run/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "framework/base/check.h"
#include "framework/base/files.h"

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
      report(path / "report.html") {}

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
  return {load_config(config, overrides), std::move(progress)};
}

SavedRun RunFolder::read_checkpoint() const {
  try {
    TensorFile file = load_safetensors(checkpoint);
    for (const char* key : {kChecksumKey, kRecordKey, kConfigKey}) {
      if (!file.metadata.contains(key)) fail<InputError>("{}: its metadata lacks {}", checkpoint.string(), key);
    }
    RunRecord progress = parse_record(file.metadata[kRecordKey], checkpoint);
    Config settings = parse_config(file.metadata[kConfigKey], checkpoint);
    return {std::move(settings), std::move(progress), std::move(file)};
  } catch (const InputError& error) {
    fail<InputError>("{}\nThe checkpoint cannot be used. Restore it, or remove it to train again from step 0.",
                     error.what());
  }
}

void RunFolder::write_checkpoint(const Config& settings, const RunRecord& progress, const NamedTensors& state) const {
  save_safetensors(checkpoint, {state, {{kRecordKey, to_text(progress)}, {kConfigKey, to_yaml(settings)}}});
}

OpenFile::OpenFile(fs::path path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to_write(path_, errno);
}

OpenFile::~OpenFile() { ::close(descriptor_); }

FolderLock::FolderLock(const fs::path& folder) : OpenFile(folder / ".lock") {
  // Other failures mean a file system without locks, on which training is still better than none.
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail<InputError>("{} is locked: another process is training in it", folder.string());
  }
}

MetricsLog::MetricsLog(fs::path path, int64_t bytes) : OpenFile(std::move(path)), bytes_(bytes) {
  // EINVAL is for what is no regular file, and has nothing to cut.
  if (::ftruncate(descriptor_, bytes) != 0 && errno != EINVAL) fail_to_write(path_, errno);
}

void MetricsLog::append(const LogEntry& entry) {
  const std::string line = to_line(entry);
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t written = ::write(descriptor_, rest.data(), rest.size());
    if (written < 0) {
      const int error = errno;
      [[maybe_unused]] const int readers_skip_it_anyway = ::ftruncate(descriptor_, bytes_);
      fail_to_write(path_, error);
    }
    rest.remove_prefix(written);
  }
  bytes_ += std::ssize(line);
}

void MetricsLog::sync() const {
  if (::fdatasync(descriptor_) != 0 && errno != EINVAL && errno != ENOTSUP) fail_to_write(path_, errno);
}

std::optional<LogEntry> MetricsReader::next() {
  std::string line;
  if (!std::getline(stream_, line) || stream_.eof()) return std::nullopt;
  std::optional<LogEntry> entry = parse_line(line);
  if (entry) {
    bytes_ += std::ssize(line) + 1;
  } else {
    stream_.close();
  }
  return entry;
}

std::optional<StepRecord> MetricsReader::next_step() {
  while (const std::optional<LogEntry> entry = next()) {
    if (const auto* record = std::get_if<StepRecord>(&*entry)) return *record;
  }
  return std::nullopt;
}

}  // namespace tapeline
