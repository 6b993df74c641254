#pragma once

#include "train/data/data_spec.h"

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
  /// Of the image's values.
  float largest_magnitude = 0;
  bool grey = false;  ///< Whether R=G=B everywhere.
  SampleType target_type = SampleType::UInt8;
  ImageFormat target_format = ImageFormat::Png;

  MaskCensus mask;

  // For regression.
  std::vector<ChannelStatistics> image_statistics;
  std::vector<ChannelStatistics> target_statistics;
};

uint64_t digest_of(const RawCase& pair);

/// Reads the pairs on several threads. Those that cannot be read are left out, and become problems.
std::vector<Surveyed> survey(std::vector<Surveyed> pairs, const DataSpec& spec, const TaskTargets& task, int threads,
                             Findings& findings);

/// The config's classes, or a guess. Empty if a guess is refused.
ClassMap choose_classes(const std::vector<Surveyed>& pairs, const Config& config, Findings& findings);
int64_t choose_channels(const std::vector<Surveyed>& pairs, const Config& config, Findings& findings);
/// The number of channels that most files have, where grey among RGB is RGB.
int64_t usual_channels(const std::map<int64_t, int64_t>& files_with);

}  // namespace tapeline
