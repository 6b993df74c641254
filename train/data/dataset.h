#pragma once

#include <memory>

#include "train/data/task_targets.h"

namespace tapeline {

enum class Split { Train, Val };

struct DataFile : CaseFiles {
  Shape size;
  bool has_foreground = false;
  uint64_t digest = 0;  ///< Of the decoded image and target.
};

struct DataSummary {
  /// Pixels of each class in the training masks, and those that are ignored.
  std::vector<int64_t> class_pixels;
  int64_t ignored_pixels = 0;
  /// For each axis, over the training images.
  Shape smallest, median, largest;
  /// Memory that all examples would take in the cache.
  int64_t bytes = 0;
  /// 16 hex digits, of both splits' decoded content in order. Folders, names and file formats do not enter it.
  std::string digest;
  std::vector<std::string> warnings;
  std::vector<std::string> notes;
};

/// A config's training and validation files. Threads may share one.
class Dataset {
 public:
  /// Reads every file once. Throws one InputError that lists every problem.
  Dataset(const Config& config, const TaskTargets& task, int threads);
  ~Dataset();

  const DataSpec& spec() const { return spec_; }
  const DataSummary& summary() const { return summary_; }
  const std::vector<DataFile>& files(Split split) const { return files_[static_cast<int>(split)]; }
  /// From the cache, which `data.cache_mib` bounds, or else from disk.
  std::shared_ptr<const Example> example(Split split, int64_t index) const;
  /// What `patch: auto` means for a model that shrinks each axis by `stride` in all.
  Shape auto_patch(int64_t stride) const;

 private:
  class Cache;

  const TaskTargets* task_;
  DataSpec spec_;
  DataSummary summary_;
  std::array<std::vector<DataFile>, 2> files_;
  std::unique_ptr<Cache> cache_;
};

}  // namespace tapeline
