#include "train/imaging/data/fit_steps.h"

#include <tapeline/text.h>

#include <cmath>

#include "train/imaging/data/task_targets.h"

namespace tapeline {
namespace {

constexpr std::array kImageNetMeans = {0.485, 0.456, 0.406};
constexpr std::array kImageNetDeviations = {0.229, 0.224, 0.225};
/// Over all cases and channels.
constexpr int64_t kCtSamples = 1 << 22;

using Cases = std::vector<const Surveyed*>;

Cases training_cases(const std::vector<Surveyed>& cases) {
  Cases training;
  for (const Surveyed& each : cases) {
    if (each.training) training.push_back(&each);
  }
  return training;
}

void check_spacing(const std::vector<Surveyed>& cases, const Config& config, const Steps& steps, Findings& findings) {
  const Spacing& spacing = steps.spacing;
  if (config.data.spacing && spacing.target.empty())
    findings.notes.emplace_back("no training image gives a spacing, so data.spacing: auto resamples nothing");
  std::vector<std::string> unlike;
  for (const Surveyed& each : cases) {
    const std::string file = each.files.images[0].string();
    const Spacing::Lengths own = spacing.of(each.pose, steps.frame);
    if (spacing.is_unlike(own)) unlike.push_back(fmt::format("{} has {}", each.files.name, spacing.describe(own)));
    if (own.empty() && !spacing.target.empty())
      findings.problems.push_back(fmt::format("{}: gives no spacing{}, which data.spacing needs", file,
                                              spacing.unit.empty() ? "" : " in " + spacing.unit));
    try {
      steps.plan(each.pose);
    } catch (const InputError& error) {
      findings.problems.push_back(file + ": " + error.what());
    }
  }
  if (!spacing.target.empty()) {
    findings.notes.push_back("images are resampled to a spacing of " + spacing.describe(spacing.target));
  } else if (spacing.is_mixed()) {
    findings.warnings.push_back(fmt::format(
        "the images' spacing runs from {} to {}, so like things differ in size; data.spacing: auto resamples them",
        spacing.describe(spacing.smallest), spacing.describe(spacing.largest)));
  } else if (!unlike.empty()) {
    findings.warnings.push_back(
        fmt::format("the training images have a spacing of {}, but in validation {}; data.spacing: auto resamples them",
                    spacing.describe(spacing.median), join(unlike, ", ", 3)));
  }
}

void note_turns(const Cases& training, const Frame& frame, Findings& findings) {
  const auto turned =
      std::ranges::count_if(training, [&](const Surveyed* each) { return frame.turn_for(each->pose) != Turn(); });
  if (frame.axes != Axes::Auto || turned == 0) return;
  findings.notes.push_back(fmt::format("{} of {} training images are turned from RAS, so that all have the same axes",
                                       turned, training.size()));
}

ValueRange range_of(const std::vector<ChannelStatistics>& each) {
  const auto lows = std::ranges::minmax(each, {}, &ChannelStatistics::low);
  const auto highs = std::ranges::minmax(each, {}, &ChannelStatistics::high);
  return {{lows.min.low, lows.max.low}, {highs.min.high, highs.max.high}};
}

void fit_normalizer(const Cases& training, const Config& config, int64_t channels, Normalizer& normalizer,
                    Findings& findings) {
  std::vector<ChannelNormalization>& rules = normalizer.channels = config.data.normalize_channels;
  if (rules.size() > 1 && std::ssize(rules) != channels) {
    findings.problems.push_back(fmt::format("{} has {} entries, but the images have {} channels",
                                            config.where("data.normalize"), rules.size(), channels));
  }
  rules.resize(channels, rules.empty() ? ChannelNormalization{config.data.normalize} : rules[0]);
  for (int64_t c = 0; c < channels; ++c) {
    std::vector<ChannelStatistics> each;
    for (const Surveyed* one : training) {
      if (channel(one->image_statistics, c).count > 0) each.push_back(channel(one->image_statistics, c));
    }
    if (each.empty()) each.emplace_back();
    const ChannelStatistics all = pooled(each);
    normalizer.ranges.push_back(range_of(each));
    ChannelNormalization& rule = rules[c];
    if (rule.method == Normalization::Dataset) rule = {rule.method, all.mean, all.deviation > 0 ? all.deviation : 1};
    if (rule.method != Normalization::ImageNet) continue;
    if (all.high > 2) normalizer.white = 255;
    if (channels != 1 && c >= 3) {
      findings.problems.push_back(
          fmt::format("{} is imagenet, which is for grey or RGB, but the images have {} channels; give a list, with "
                      "one method for each",
                      config.where("data.normalize"), channels));
      return;
    }
    rule = channels == 1 ? ChannelNormalization{rule.method, 0.449, 0.226}
                         : ChannelNormalization{rule.method, kImageNetMeans[c], kImageNetDeviations[c]};
  }
}

void check_float16(const std::vector<Surveyed>& cases, const Config& config, const Normalizer& normalizer,
                   Findings& findings) {
  const bool mixes_bfloat16 = config.device == "cpu" || config.portable_bits;
  if (config.precision.dtype != "float16" && (config.precision.dtype != "mixed" || mixes_bfloat16)) return;
  for (const Surveyed& each : cases) {
    for (size_t c = 0; c < normalizer.channels.size(); ++c) {
      const ChannelNormalization& rule = normalizer.channels[c];
      if (rule.clip || (rule.method != Normalization::None && rule.method != Normalization::Fixed)) continue;
      const ChannelStatistics& own = channel(each.image_statistics, c);
      const double largest = std::max(rule.mean - own.low, own.high - rule.mean) / rule.std;
      if (largest <= 65504) continue;
      findings.problems.push_back(
          fmt::format("{}: holds {:g}, which overflows float16; set data.normalize, or use bfloat16",
                      each.files.images[0].string(), largest));
      break;
    }
  }
}

/// For each channel, about `count` values, evenly spaced among the foreground's pixels. Without labels, all that is
/// scored is foreground.
std::vector<std::vector<float>> sample_foreground(const Image& image, const Example& truth, int64_t count) {
  const auto is_foreground = [&](int64_t pixel) {
    return truth.labels.empty() ? truth.is_scored(pixel) : truth.labels[pixel] > 0;
  };
  std::vector<std::vector<float>> samples(image.channels);
  for (const int64_t pixel : spread_over(image.pixels(), count, is_foreground)) {
    for (int64_t c = 0; c < image.channels; ++c) {
      if (const float value = image.values[pixel * image.channels + c]; !std::isnan(value)) samples[c].push_back(value);
    }
  }
  return samples;
}

}  // namespace

void fit_steps(const std::vector<Surveyed>& cases, const Config& config, DataSpec& spec, Findings& findings) {
  const Cases training = training_cases(cases);
  std::vector<const Pose*> poses(training.size());
  std::ranges::transform(training, poses.begin(), [](const Surveyed* each) { return &each->pose; });
  Steps& steps = spec.steps;
  if (spec.format > 1) {
    steps.frame = Frame::fit(poses, config.data.axes, spec.dims == 2);
    steps.spacing = Spacing::fit(poses, steps.frame, config.data.spacing);
    note_turns(training, steps.frame, findings);
    check_spacing(cases, config, steps, findings);
  }
  fit_normalizer(training, config, spec.in_channels, steps.normalizer, findings);
  check_float16(cases, config, steps.normalizer, findings);
}

void fit_ct(const std::vector<Surveyed>& cases, const TaskTargets& task, int readers, DataSpec& spec) {
  std::vector<ChannelNormalization>& rules = spec.steps.normalizer.channels;
  if (std::ranges::count(rules, Normalization::Ct, &ChannelNormalization::method) == 0) return;
  const Cases training = training_cases(cases);
  const int64_t count = std::max<int64_t>(16, kCtSamples / std::ssize(training) / spec.in_channels);
  std::vector<std::vector<std::vector<float>>> samples(training.size());
  for_each_in_parallel(training.size(), readers, [&](size_t index) {
    RawCase raw = spec.read_case(training[index]->files);
    fit_channels(raw.image, spec.in_channels);
    Example truth{.route = Route::unchanged(raw.image.size)};
    task.encode(std::move(raw.target), spec, truth);
    samples[index] = sample_foreground(raw.image, truth, count);
  });
  for (size_t c = 0; c < rules.size(); ++c) {
    if (rules[c].method != Normalization::Ct) continue;
    std::vector<float> values;
    for (const auto& of_case : samples) values.insert(values.end(), of_case[c].begin(), of_case[c].end());
    const ChannelStatistics all = measure_channels(values, 1)[0];
    const std::array clip =
        values.empty() ? std::array{0.0, 0.0} : std::array{percentile(values, 0.005), percentile(values, 0.995)};
    if (clip[0] == clip[1]) {
      fail<InputError>(
          "data.normalize: ct clips to the range of the training masks' foreground, but in channel {} that has {}; use "
          "dataset",
          c, values.empty() ? "no pixel" : "a single value");
    }
    rules[c] = {Normalization::Ct, all.mean, all.deviation, clip};
  }
}

}  // namespace tapeline
