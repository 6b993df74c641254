// The way from a file's pixels to a model's: orient, resample to the spacing and the scale, normalise.
//
// Without a target spacing, an axis is still resampled to the training median if it lies more than a fifth outside the
// training range. An input is unlike the training data if its spacing lies four times outside that range, if it is
// tilted 25 degrees further than any training image, or if the normalizer finds its values so.
#include "train/imaging/data/steps.h"

#include <fmt/core.h>
#include <tapeline/math.h>

#include <cmath>
#include <utility>

#include "train/imaging/data/resample.h"

namespace tapeline {
namespace {

/// How much further than any training image an input may be tilted.
constexpr double kLikeDegrees = 25;

double degrees(double cosine) { return std::acos(std::clamp(cosine, -1.0, 1.0)) * 180 / math::kPi; }

}  // namespace

AppliedSteps AppliedSteps::unchanged(const Shape& size) {
  return {.size = size, .turned = as_volume(size), .resampled = as_volume(size)};
}

void AppliedSteps::to_model(std::vector<float>& values) const {
  turn.apply(values, turn.inverse().reorder(turned));
  resample(values, turned, resampled);
}

void AppliedSteps::to_model(std::vector<int16_t>& labels) const {
  turn.apply(labels, turn.inverse().reorder(turned));
  resample(labels, turned, resampled);
}

Image AppliedSteps::restored(Image image) const {
  scaling.undo(image.values, image.channels);
  resample(image.values, resampled, turned);
  turn.inverse().apply(image.values, turned);
  image.size = size;
  image.source = source;
  return image;
}

AppliedSteps Steps::plan(const Pose& pose) const {
  AppliedSteps applied{.turn = frame.turn_for(pose), .resampled = spacing.size_for(pose, frame)};
  applied.turned = applied.turn.reorder(pose.size);
  const Spacing::Lengths lengths = spacing.change_for(pose, frame).second;
  for (size_t i = 0; i < lengths.size(); ++i) {
    // Rounded, so that the noise of an oblique header's last digits does not reach the warps.
    applied.proportions[3 - lengths.size() + i] = std::floor(lengths[i] / std::ranges::min(lengths) * 256 + 0.5) / 256;
  }
  return applied;
}

AppliedSteps Steps::apply(Image& image) const {
  AppliedSteps applied = plan(Pose::of(image));
  applied.size = image.size;
  applied.source = std::exchange(image.source, {});
  applied.to_model(image.values);
  const auto& [depth, height, width] = applied.resampled;
  image.size = image.size.size() == 3 || slices ? Shape{depth, height, width} : Shape{height, width};
  applied.scaling = normalizer.apply(image, frame.planar && !slices ? depth : 1);
  return applied;
}

std::vector<std::string> Steps::differences(const Image& image) const {
  std::vector<std::string> lines;
  const Pose pose = Pose::of(image);
  if (const double tilt = degrees(frame.cosine_to(pose)); tilt > degrees(frame.least_cosine) + kLikeDegrees) {
    lines.push_back(fmt::format("its orientation is {:.0f} degrees from that of the training images", tilt));
  }
  if (volumes && is_time_series(image))
    lines.emplace_back("its planes are called frames or time points, but the model learnt from the slices of volumes");
  const std::string trained = spacing.describe(spacing.median);
  if (const Spacing::Lengths own = spacing.change_for(pose, frame).first; spacing.is_unlike(own)) {
    lines.push_back(
        fmt::format("its spacing is {}, but the training images' about {}", spacing.describe(own), trained));
  } else if (pose.grid.has_spacing() && !spacing.median.empty() && spacing.of(pose, frame).empty()) {
    lines.push_back(
        fmt::format("its spacing has the unit {}, but the training images' is {}", pose.grid.unit, trained));
  }
  if (normalizer.ranges.empty()) return lines;
  const std::vector<ChannelStatistics> statistics = measure_inside(image);
  for (size_t c = 0; c < statistics.size(); ++c) {
    if (!normalizer.is_unlike(c, statistics[c], image.type)) continue;
    const auto& means = normalizer.ranges[c].means;
    lines.push_back(fmt::format(
        "its values{} range from {:.6g} to {:.6g} with a mean of {:.6g}, unlike the training images' from {:.6g} to "
        "{:.6g}{}",
        statistics.size() > 1 ? fmt::format(" in channel {}", c) : "", statistics[c].low, statistics[c].high,
        statistics[c].mean, normalizer.ranges[c].lows[0], normalizer.ranges[c].highs[1],
        means ? fmt::format(" with means of {:.6g} to {:.6g}", (*means)[0], (*means)[1]) : ""));
    break;
  }
  return lines;
}

std::string Steps::adaptation(const Pose& pose) const {
  const auto [own, to] = spacing.change_for(pose, frame);
  if (own != spacing.of(pose, frame) && (own != to || pose.grid.has_spacing() || spacing.is_mixed()))
    return "its file lacks a pixel size, so it is taken to have the training images' " + spacing.describe(own);
  if (own == to || !spacing.target.empty()) return "";
  return fmt::format("it is resampled from its spacing of {} to {}, as the model was trained", spacing.describe(own),
                     spacing.describe(to));
}

}  // namespace tapeline
