// Image to image.
#include <cmath>

#include "framework/base/check.h"
#include "train/images/formats.h"
#include "train/scores/mean.h"
#include "train/scores/psnr.h"
#include "train/tasks/task.h"

namespace tapeline {
namespace {

double square(double value) { return value * value; }

/// Of a channel, where a grey image has three equal ones.
const ChannelStatistics& channel(const std::vector<ChannelStatistics>& all, size_t c) {
  return all[std::min(c, all.size() - 1)];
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
                                              pair.files.targets[0].string(), channels, spec.channels));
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

/// From the model's units to the targets' units and type.
Image as_target(std::vector<float> values, const DataSpec& spec, const Example& input) {
  input.target_scaling.undo(values);
  return {input.image.size, spec.target.channels, std::move(values), spec.target.type, {}, input.image.source};
}

/// Rounded and clamped as its file would hold them.
std::vector<float> as_written(Image image) {
  std::vector<float>& values = image.values;
  const images::Encoding encoding = images::Encoding::of(std::max(image.type, SampleType::UInt8));
  std::vector<std::byte> stored(values.size() * encoding.bits / 8);
  images::store_samples(image.type, values.data(), 1, stored.data(), 1, std::ssize(values));
  images::load_samples(encoding, stored.data(), 0, 1, values.data(), 1, std::ssize(values));
  return std::move(values);
}

class Regression : public TaskDefinition {
 public:
  Regression() : TaskDefinition({"regression", {{{"l1"}}}}, {"psnr", "PSNR", "dB", 2}) {}

  void survey(const RawCase& raw, const DataSpec& /*spec*/, Surveyed& found) const override {
    found.image_statistics = measure_channels(raw.image);
    found.target_statistics = measure_channels(raw.target);
  }

  void fit(const std::vector<Surveyed>& cases, const Config& config, DataSpec& spec,
           Findings& findings) const override {
    spec.target = choose_targets(cases, config, spec.in_channels, findings);
  }

  void encode(Image target, const DataSpec& spec, Example& example) const override {
    fit_channels(target, spec.target.channels);
    example.targets = std::move(target.values);
    example.target_scaling.apply(example.targets);
  }

  void decode(std::span<const float> outputs, const DataSpec& /*spec*/, bool /*probabilities*/,
              ModelOutput& output) const override {
    output.values.insert(output.values.end(), outputs.begin(), outputs.end());
  }

  Image result(ModelOutput output, const DataSpec& spec, const Example& input) const override {
    return as_target(std::move(output.values), spec, input);
  }

  ImageScore score(const ModelOutput& output, const DataSpec& spec, const Example& example) const override {
    if (!output.finite) return {"", NAN};
    return {"", psnr(as_written(as_target(output.values, spec, example)),
                     as_written(as_target(example.targets, spec, example)), spec.target.peak)};
  }

  Scores summarize(const std::vector<ImageScore>& images, const DataSpec& /*spec*/) const override {
    Mean mean;
    for (const ImageScore& image : images) mean.add(image.score);
    return {metric.key, mean.value().value_or(NAN)};
  }

  Layer draw(std::span<const int16_t> /*labels*/, std::span<const float> values, const DataSpec& spec,
             const Example& example) const override {
    return {{}, as_target({values.begin(), values.end()}, spec, example)};
  }
};

}  // namespace

const TaskDefinition& regression_task() {
  static const Regression task;
  return task;
}

}  // namespace tapeline
