#include "train/run/open_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <tuple>

namespace tapeline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHolderStart = "tapeline process ";

std::string on_this_host() {
  utsname system{};
  uname(&system);
  return fmt::format(" on {}\n", system.nodename);
}

/// Only a process of this host can be known to have ended.
bool has_ended(const std::string& holder) {
  if (holder.find(on_this_host()) == std::string::npos) return false;
  const auto process = static_cast<pid_t>(std::strtol(holder.c_str() + kHolderStart.size(), nullptr, 10));
  // A restarted container gives out the same number again.
  return process == ::getpid() || (process > 0 && ::kill(process, 0) != 0 && errno == ESRCH);
}

}  // namespace

OpenFile::OpenFile(fs::path path) : path_(std::move(path)) {
  const int opened = ::open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  descriptor_ = opened < 0 ? opened : ::fcntl(opened, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  const int error = errno;
  if (opened >= 0) ::close(opened);
  if (descriptor_ < 0) fail_to_write(path_, error);
}

OpenFile::~OpenFile() { ::close(descriptor_); }

void OpenFile::cut_to(int64_t bytes) {
  // EINVAL is for what is no regular file, and has nothing to cut.
  if (::ftruncate(descriptor_, bytes) != 0 && errno != EINVAL) fail_to_write(path_, errno);
  bytes_ = bytes;
}

void OpenFile::append_text(std::string_view text) {
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t written = ::write(descriptor_, rest.data(), rest.size());
    if (written < 0) {
      const int error = errno;
      cut_to(bytes_);
      fail_to_write(path_, error);
    }
    rest.remove_prefix(written);
  }
  bytes_ += std::ssize(text);
}

FolderLock::FolderLock(const fs::path& folder) : OpenFile(folder / ".lock") {
  const int error = ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
  const std::string other = read_holder();
  const bool is_named = other.starts_with(kHolderStart);
  // A crash can leave zeros.
  if (!is_named && other.find_first_not_of('\0') != std::string::npos) {
    fail<InputError>("{} was not written by tapeline: move it, or choose another folder", path_.string());
  }
  if (error == EWOULDBLOCK || (error != 0 && is_named && !has_ended(other))) {
    fail<InputError>("{} is locked: another process is training in it{}. If that one has ended, remove {}",
                     folder.string(), is_named ? " (" + other.substr(0, other.find('\n')) + ")" : "", path_.string());
  }
  holder_ = fmt::format("{}{}{}{}\n", kHolderStart, ::getpid(), on_this_host(),
                        std::chrono::system_clock::now().time_since_epoch().count());
  cut_to(0);
  append_text(holder_);
  ::fdatasync(descriptor_);  // So that other hosts see it.
}

FolderLock::~FolderLock() {
  if (read_holder() == holder_) std::ignore = ::ftruncate(descriptor_, 0);
}

std::string FolderLock::read_holder() const {
  std::string text(256, '\0');
  text.resize(std::max<ssize_t>(0, ::pread(descriptor_, text.data(), text.size(), 0)));
  return text;
}

void FolderLock::require_held() const {
  struct stat own {};
  struct stat named {};
  if (::stat(path_.c_str(), &named) != 0) return;  // It was removed, and nobody has made another.
  if (::fstat(descriptor_, &own) == 0 && own.st_ino == named.st_ino && read_holder() == holder_) return;
  fail<SystemError>("another process has begun to train in {}, so this one stops without writing more",
                    path_.parent_path().string());
}

MetricsLog::MetricsLog(const fs::path& path, const RunRecord& record, const std::function<void(const LogEntry&)>& visit)
    : OpenFile(path) {
  MetricsReader reader(path);
  int64_t kept = 0;
  bool has_reached_checkpoint = record.step == 0;
  while (const std::optional<LogEntry> entry = record.step > 0 || record.last ? reader.next() : std::nullopt) {
    const auto* line = std::get_if<StepRecord>(&*entry);
    const int64_t step = std::visit([](const auto& either) { return either.step; }, *entry);
    const int64_t latest = line != nullptr ? record.step : record.last ? record.last->step : 0;
    if (has_reached_checkpoint && (line != nullptr || step > latest)) break;
    if (step < (line != nullptr ? 1 : 0) || step > latest)
      continue;  // Its number may be damaged, so the lines after it still count.
    has_reached_checkpoint |= line != nullptr && step == record.step && line->fingerprint == record.fingerprint;
    visit(*entry);
    kept = reader.bytes();
  }
  cut_to(kept);
  if (kept > 0) append_text("\n");
}

void MetricsLog::sync() const {
  if (::fdatasync(descriptor_) != 0 && errno != EINVAL && errno != ENOTSUP) fail_to_write(path_, errno);
}

std::optional<LogEntry> MetricsReader::next() {
  for (std::string line; std::getline(stream_, line);) {
    bytes_ += std::ssize(line) + 1;
    if (std::optional<LogEntry> entry = parse_line(line)) return entry;
  }
  return std::nullopt;
}

std::optional<StepRecord> MetricsReader::next_step() {
  while (const std::optional<LogEntry> entry = next()) {
    if (const auto* record = std::get_if<StepRecord>(&*entry)) return *record;
  }
  return std::nullopt;
}

}  // namespace tapeline
