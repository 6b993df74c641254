#pragma once

#include <fstream>
#include <functional>

#include "train/run/record.h"

/// The two files that a trainer keeps open: the folder's lock, and metrics.jsonl.
namespace tapeline {

/// Owns a file descriptor. It is never that of a standard stream, whose text would land in the file.
class OpenFile {
 public:
  /// Creates the file if need be. Throws SystemError.
  explicit OpenFile(std::filesystem::path path);
  ~OpenFile();
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

 protected:
  void cut_to(int64_t bytes);
  /// A failure leaves no part of the text behind.
  void append_text(std::string_view text);

  std::filesystem::path path_;
  int descriptor_;
  int64_t bytes_ = 0;
};

/// Keeps other trainers out of a folder, by a lock that the system drops when the process dies. The file also names
/// its holder, for file systems whose locks are missing, stale or local to a host.
class FolderLock : OpenFile {
 public:
  /// Throws InputError if another holds it.
  explicit FolderLock(const std::filesystem::path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  /// Throws SystemError if another trainer got in all the same. The later one keeps the folder.
  void require_held() const;

 private:
  std::string read_holder() const;

  std::string holder_;
};

/// Appends to metrics.jsonl.
class MetricsLog : OpenFile {
 public:
  /// Cuts off what came after the checkpoint of `record`, and gives each intact line before to `visit`. Damaged lines
  /// between those stay as they are.
  MetricsLog(const std::filesystem::path& path, const RunRecord& record,
             const std::function<void(const LogEntry&)>& visit);
  void append(const LogEntry& entry) { append_text(to_line(entry)); }
  void sync() const;
};

/// Reads the intact lines of metrics.jsonl.
class MetricsReader {
 public:
  explicit MetricsReader(const std::filesystem::path& path) : stream_(path, std::ios::binary) {}
  std::optional<LogEntry> next();
  std::optional<StepRecord> next_step();
  /// Up to the end of the last line that was read, without its line break.
  int64_t bytes() const { return bytes_; }

 private:
  std::ifstream stream_;
  int64_t bytes_ = -1;
};

}  // namespace tapeline
