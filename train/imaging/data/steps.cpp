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

std::string spacing_difference(const Spacing& spacing, const Spacing::Lengths& own) {
  if (!spacing.target.empty() && own.empty())
    return "gives no spacing that can be compared with the model's, so it is taken to have " +
           spacing.describe(spacing.target);
  if (!spacing.is_unlike(own)) return "";
  return fmt::format("its spacing is {}, but the model was trained on {}{}; {}", spacing.describe(own),
                     spacing.describe(spacing.smallest),
                     spacing.smallest == spacing.largest ? "" : " to " + spacing.describe(spacing.largest),
                     spacing.target.empty() ? "resample it, or train with data.spacing: auto" : "check its unit");
}

}  // namespace

Route Route::unchanged(const Shape& size) {
  return {.size = size, .turned = as_volume(size), .resampled = as_volume(size)};
}

void Route::to_model(std::vector<float>& values) const {
  turn.apply(values, turn.inverse().reorder(turned));
  resample(values, turned, resampled);
}

void Route::to_model(std::vector<int16_t>& labels) const {
  turn.apply(labels, turn.inverse().reorder(turned));
  resample(labels, turned, resampled);
}

Image Route::restored(Image image) const {
  scaling.undo(image.values, image.channels);
  resample(image.values, resampled, turned);
  turn.inverse().apply(image.values, turned);
  image.size = size;
  image.source = source;
  return image;
}

Route Steps::plan(const Pose& pose) const {
  Route route{.turn = frame.turn_for(pose), .resampled = spacing.size_for(pose, frame)};
  route.turned = route.turn.reorder(pose.size);
  Spacing::Lengths lengths = spacing.of(pose, frame);
  if (!lengths.empty() && !spacing.target.empty()) lengths = spacing.target;
  for (size_t i = 0; i < lengths.size(); ++i) {
    // Rounded, so that the noise of an oblique header's last digits does not reach the warps.
    route.proportions[3 - lengths.size() + i] = std::floor(lengths[i] / std::ranges::min(lengths) * 256 + 0.5) / 256;
  }
  return route;
}

Route Steps::apply(Image& image) const {
  Route route = plan(Pose::of(image));
  route.size = image.size;
  route.source = std::exchange(image.source, {});
  route.to_model(image.values);
  const auto& [depth, height, width] = route.resampled;
  image.size = image.size.size() == 3 || slices ? Shape{depth, height, width} : Shape{height, width};
  route.scaling = normalizer.apply(image, frame.planar && !slices ? depth : 1);
  return route;
}

std::vector<std::string> Steps::differences(const Image& image) const {
  std::vector<std::string> lines;
  const Pose pose = Pose::of(image);
  if (const double tilt = degrees(frame.cosine_to(pose)); tilt > degrees(frame.least_cosine) + kLikeDegrees) {
    lines.push_back(fmt::format("its orientation is {:.0f} degrees from that of the training images", tilt));
  }
  if (std::string line = spacing_difference(spacing, spacing.of(pose, frame)); !line.empty()) lines.push_back(line);
  if (normalizer.ranges.empty()) return lines;
  const std::vector<ChannelStatistics> statistics = measure_channels(image);
  for (size_t c = 0; c < statistics.size(); ++c) {
    if (!normalizer.is_unlike(c, statistics[c], image.type)) continue;
    lines.push_back(fmt::format(
        "its values{} range from {:.6g} to {:.6g}, but the training images' from {:.6g} to {:.6g}; check its units, "
        "and whether a fill value needs data.nodata",
        statistics.size() > 1 ? fmt::format(" in channel {}", c) : "", statistics[c].low, statistics[c].high,
        normalizer.ranges[c].lows[0], normalizer.ranges[c].highs[1]));
    break;
  }
  return lines;
}

}  // namespace tapeline
