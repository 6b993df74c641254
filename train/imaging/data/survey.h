#pragma once

#include <atomic>
#include <functional>

#include "train/imaging/data/data_spec.h"
#include "train/imaging/data/thumbnail.h"

/// What one reading of every file shows, and what follows from it.
namespace tapeline {

/// Enough to decide on classes and scaling without the pixels.
struct Surveyed {
  CaseFiles files;
  bool training = true;
  Shape size;
  int64_t channels = 0;
  uint64_t digest = 0;
  uint64_t image_digest = 0;
  bool grey = false;  ///< Whether R=G=B everywhere.
  SampleType type = SampleType::UInt8;
  int64_t target_channels = 0;
  SampleType target_type = SampleType::UInt8;
  std::string target_format;

  std::optional<float> target_nodata;
  MaskCensus mask;

  Thumbnail thumbnail;
  Pose pose;
  int64_t scored_pixels = 0;
  /// Of the image and the target, as they are read.
  int64_t bytes = 0;
  std::vector<ChannelStatistics> image_statistics;

  // For regression.
  std::vector<ChannelStatistics> target_statistics;

  // For instances.
  /// The pixels of each object, and how many connected parts the objects have in all.
  std::vector<int64_t> object_sizes;
  int64_t object_parts = 0;
};

/// One channel's, where a grey image has three equal ones.
inline const ChannelStatistics& channel(const std::vector<ChannelStatistics>& all, size_t c) {
  return all[std::min(c, all.size() - 1)];
}

/// How many cases may be read at once, each of which is then in memory whole.
struct Readers {
  int threads = 1;
  int64_t max_bytes = 0;

  int count(int64_t case_bytes) const;
};

/// Calls `work` for each index, on as many threads as `threads` says. It may fall meanwhile, to no less than 1.
void for_each_in_parallel(size_t count, const std::atomic<int>& threads, const std::function<void(size_t)>& work);

/// Reads the pairs on several threads. Those that cannot be read are left out, and become problems.
std::vector<Surveyed> survey(std::vector<Surveyed> pairs, const DataSpec& spec, const TaskTargets& task,
                             const Readers& readers, Findings& findings);

int64_t choose_channels(const std::vector<Surveyed>& pairs, const Config& config, Findings& findings);
/// The number of channels that most files have, where grey among RGB is RGB.
int64_t usual_channels(const std::map<int64_t, int64_t>& files_with);

}  // namespace tapeline
