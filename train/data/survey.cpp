#include "train/data/survey.h"

#include <xxhash.h>

#include <atomic>
#include <future>
#include <sstream>

#include "framework/base/check.h"
#include "framework/base/text.h"
#include "train/data/task_targets.h"

namespace tapeline {
namespace {

/// Each holds a whole file in memory.
constexpr int kMaxReaders = 8;
constexpr size_t kMaxFileWarnings = 5;

uint64_t hash_image(const Image& image, uint64_t seed) {
  seed = XXH3_64bits_withSeed(image.size.begin(), image.size.size() * sizeof(int64_t), seed);
  return XXH3_64bits_withSeed(image.values.data(), image.values.size() * sizeof(float), seed);
}

void survey_pair(Surveyed& pair, const DataSpec& spec, const TaskTargets& task, std::vector<std::string>& warnings) {
  const RawCase raw = spec.read_case(pair.files, &warnings);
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
  naming(pair.files.targets[0], [&] { task.survey(raw, spec, pair); });
}

}  // namespace

uint64_t digest_of(const RawCase& pair) { return hash_image(pair.target, hash_image(pair.image, 0)); }

std::vector<Surveyed> survey(std::vector<Surveyed> pairs, const DataSpec& spec, const TaskTargets& task, int threads,
                             Findings& findings) {
  std::vector<Findings> found(pairs.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < pairs.size(); i = next++) {
      try {
        survey_pair(pairs[i], spec, task, found[i].warnings);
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

int64_t usual_channels(const std::map<int64_t, int64_t>& files_with) {
  const int64_t usual = std::ranges::max_element(files_with, {}, [](const auto& entry) { return entry.second; })->first;
  return usual == 1 && files_with.contains(3) ? 3 : usual;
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
    const std::string file = pair.files.images[0].string();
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

}  // namespace tapeline
