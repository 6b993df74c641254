#include "train/data/survey.h"

#include <xxhash.h>

#include <atomic>
#include <cmath>
#include <future>
#include <sstream>

#include "framework/base/check.h"
#include "framework/base/text.h"

namespace tapeline {
namespace {

/// Each holds a whole file in memory.
constexpr int kMaxReaders = 8;
constexpr size_t kMaxFileWarnings = 5;

uint64_t hash_image(const Image& image, uint64_t seed) {
  seed = XXH3_64bits_withSeed(image.size.begin(), image.size.size() * sizeof(int64_t), seed);
  return XXH3_64bits_withSeed(image.values.data(), image.values.size() * sizeof(float), seed);
}

void survey_pair(Surveyed& pair, const DataSpec& spec, std::vector<std::string>& warnings) {
  const RawPair raw = spec.read_pair(pair.files, &warnings);
  pair.size = raw.image.size;
  pair.channels = raw.image.channels;
  pair.digest = digest_of(raw);
  pair.image_digest = hash_image(raw.image, 0);
  pair.grey = is_grey(raw.image);
  pair.target_type = raw.target.type;
  pair.target_format = raw.target.source.format;
  if (spec.normalization == Normalization::None) {
    const auto [low, high] = std::ranges::minmax(raw.image.values);
    pair.largest_magnitude = std::max(-low, high);
  }
  if (spec.task == Task::Regression) {
    pair.image_statistics = measure_channels(raw.image);
    pair.target_statistics = measure_channels(raw.target);
    return;
  }
  try {
    pair.mask = spec.classes.census(raw.target);
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", pair.files.target.string(), error.what());
  }
}

/// The most usual number of channels, where grey among RGB is RGB.
int64_t usual_channels(const std::map<int64_t, int64_t>& files_with) {
  const int64_t usual = std::ranges::max_element(files_with, {}, [](const auto& entry) { return entry.second; })->first;
  return usual == 1 && files_with.contains(3) ? 3 : usual;
}

double square(double value) { return value * value; }

/// Of a channel, where a grey image has three equal ones.
const ChannelStatistics& channel(const std::vector<ChannelStatistics>& all, size_t c) {
  return all[std::min(c, all.size() - 1)];
}

}  // namespace

uint64_t digest_of(const RawPair& pair) { return hash_image(pair.target, hash_image(pair.image, 0)); }

std::vector<Surveyed> survey(std::vector<Surveyed> pairs, const DataSpec& spec, int threads, Findings& findings) {
  std::vector<Findings> found(pairs.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < pairs.size(); i = next++) {
      try {
        survey_pair(pairs[i], spec, found[i].warnings);
      } catch (const InputError& error) {
        std::istringstream lines(error.what());  // One for each file of the pair.
        for (std::string line; std::getline(lines, line);) found[i].problems.push_back(line);
      }
    }
  };
  std::vector<std::future<void>> readers(std::clamp(threads, 1, kMaxReaders) - 1);
  for (auto& reader : readers) reader = std::async(std::launch::async, work);
  work();
  for (auto& reader : readers) reader.get();

  std::vector<Surveyed> readable;
  std::vector<std::string> warnings;
  for (size_t i = 0; i < pairs.size(); ++i) {
    warnings.insert(warnings.end(), found[i].warnings.begin(), found[i].warnings.end());
    findings.problems.insert(findings.problems.end(), found[i].problems.begin(), found[i].problems.end());
    if (found[i].problems.empty()) readable.push_back(std::move(pairs[i]));
  }
  if (!warnings.empty()) findings.warnings.push_back(join(warnings, "\n", kMaxFileWarnings));
  return readable;
}

int64_t choose_channels(const std::vector<Surveyed>& pairs, const Config& config, Findings& findings) {
  std::map<int64_t, int64_t> files_with;
  for (const Surveyed& pair : pairs) ++files_with[pair.channels];
  const int64_t channels = config.model.in_channels.value_or(usual_channels(files_with));
  const std::string reason =
      config.model.in_channels ? config.where("model.in_channels") + " is" : "the other images have";
  if (channels == 3 && files_with.contains(1))
    findings.notes.push_back(fmt::format("{} grey images are widened to RGB", files_with[1]));
  const bool half =
      config.precision.dtype == "float16" || (config.precision.dtype == "mixed" && config.device != "cpu");
  for (const Surveyed& pair : pairs) {
    const std::string file = pair.files.image.string();
    if (pair.channels != channels && !(pair.grey && (channels == 1 || channels == 3))) {
      findings.problems.push_back(fmt::format("{}: has {} channels, but {} {}", file, pair.channels, reason, channels));
    }
    if (half && pair.largest_magnitude > 65504) {
      findings.problems.push_back(fmt::format(
          "{}: holds {}, which overflows float16; set data.normalize, or use bfloat16", file, pair.largest_magnitude));
    }
  }
  return channels;
}

TargetSpec choose_targets(const std::vector<Surveyed>& pairs, const Config& config, int64_t in_channels,
                          Findings& findings) {
  std::map<int64_t, int64_t> files_with;
  for (const Surveyed& pair : pairs) ++files_with[std::ssize(pair.target_statistics)];
  TargetSpec spec{.channels = usual_channels(files_with), .type = pairs[0].target_type};
  std::vector<const Surveyed*> training;
  double pixels = 0;
  for (const Surveyed& pair : pairs) {
    const int64_t channels = std::ssize(pair.target_statistics);
    if (channels != spec.channels && !(channels == 1 && spec.channels == 3)) {
      findings.problems.push_back(fmt::format("{}: has {} channels, but the other targets have {}",
                                              pair.files.target.string(), channels, spec.channels));
    }
    if (pair.target_type != spec.type) spec.type = SampleType::Float32;
    if (!pair.training) continue;
    training.push_back(&pair);
    pixels += static_cast<double>(pair.size.product());
  }
  if (training.empty()) return spec;

  double low = INFINITY, high = -INFINITY, from_overall = 0, from_image = 0;
  for (int64_t c = 0; c < spec.channels; ++c) {
    double mean = 0, variance = 0;
    for (const Surveyed* pair : training)
      mean += channel(pair->target_statistics, c).mean * static_cast<double>(pair->size.product()) / pixels;
    for (const Surveyed* pair : training) {
      const ChannelStatistics& own = channel(pair->target_statistics, c);
      variance +=
          (square(own.deviation) + square(own.mean - mean)) * static_cast<double>(pair->size.product()) / pixels;
      from_overall += square(own.mean - mean);
      from_image += square(own.mean - channel(pair->image_statistics, c).mean);
      low = std::min(low, own.low);
      high = std::max(high, own.high);
    }
    spec.scaling.offset.push_back(mean);
    spec.scaling.scale.push_back(variance > 0 ? std::sqrt(variance) : 1);
  }
  spec.peak = spec.type == SampleType::UInt8 ? 255 : high > low ? high - low : 1;

  // An image's normalisation hides its brightness from the model, which then cannot know that of a target in the same
  // units.
  const TargetNormalization wanted = config.data.normalize_targets;
  const bool possible = spec.channels == in_channels;
  spec.like_image = possible && (wanted == TargetNormalization::LikeImage ||
                                 (wanted == TargetNormalization::Auto && from_image < from_overall));
  if (wanted == TargetNormalization::LikeImage && !possible) {
    findings.problems.push_back(fmt::format("{} is like_image, but the images have {} channels and the targets {}",
                                            config.where("data.normalize_targets"), in_channels, spec.channels));
  }
  findings.notes.emplace_back(spec.like_image ? "each target is normalised as its image is"
                                              : "targets are normalised by the mean and deviation of all of them");
  return spec;
}

}  // namespace tapeline
