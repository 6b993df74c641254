#include "train/imaging/data/normalize.h"

#include <cmath>

#include "train/imaging/data/rows.h"

namespace tapeline {
namespace {

/// Calls `visit(value, channel)` in the order of memory.
template <class Value, class Visit>
void for_each_value(std::span<Value> values, size_t channels, const Visit& visit) {
  if (channels == 1) {  // The sums then stay in registers.
    for (Value& value : values) visit(value, 0);
    return;
  }
  for (size_t pixel = 0; pixel < values.size(); pixel += channels) {
    for (size_t c = 0; c < channels; ++c) visit(values[pixel + c], c);
  }
}

/// Calls `add(statistics, value)` in order for each channel's values but NaN. It takes a block of one channel at a
/// time, so that the sums stay in registers.
template <class Add>
void add_values(std::span<const float> values, std::vector<ChannelStatistics>& all, const Add& add) {
  const size_t channels = all.size(), block = 256 * channels;
  for (size_t first = 0; first < values.size(); first += block) {
    for (size_t c = 0; c < channels; ++c) {
      ChannelStatistics own = all[c];
      for (size_t i = first + c; i < std::min(first + block, values.size()); i += channels) {
        if (!std::isnan(values[i])) add(own, values[i]);
      }
      all[c] = own;
    }
  }
}

template <class Convert>
void convert_frames(const Scaling& scaling, std::span<float> values, size_t channels, Convert convert) {
  const size_t frames = scaling.offset.size() / channels;
  for (size_t frame = 0; frame < frames; ++frame) {
    const double *offset = &scaling.offset[frame * channels], *scale = &scaling.scale[frame * channels];
    const size_t pixels = values.size() / frames / channels;
    for_row_ranges(pixels, channels, [&](size_t first, size_t end) {
      for_each_value(values.subspan((frame * pixels + first) * channels, (end - first) * channels), channels,
                     [&](float& value, size_t c) { value = static_cast<float>(convert(value, offset[c], scale[c])); });
    });
  }
}

/// The offset and scale that take the 1st percentile to 0 and the 99.8th to 1.
std::pair<double, double> percentile_scaling(std::vector<float>& values, const ChannelStatistics& statistics) {
  if (values.empty()) return {0, 0};
  const double low = percentile(values, 0.01), high = percentile(values, 0.998);
  return {low, high > low ? high - low : statistics.high - statistics.low};  // A few spots on a flat background.
}

double white_of(const Normalizer& normalizer, SampleType type) {
  return type == SampleType::UInt8 ? 255 : type == SampleType::UInt16 ? 65535 : normalizer.white;
}

void add_scaling(const Normalizer& normalizer, std::span<const float> values, SampleType type, Scaling& scaling) {
  const std::vector<ChannelNormalization>& rules = normalizer.channels;
  const auto uses = [&](Normalization method) {
    return std::ranges::count(rules, method, &ChannelNormalization::method) > 0;
  };
  std::vector<ChannelStatistics> statistics;
  if (uses(Normalization::ZScore) || uses(Normalization::Percentile))
    statistics = measure_channels(values, std::ssize(rules));
  std::vector<float> valid;
  for (size_t c = 0; c < rules.size(); ++c) {
    std::pair<double, double> found = {rules[c].mean, rules[c].std};
    if (rules[c].method == Normalization::ZScore) {
      found = {statistics[c].mean, statistics[c].deviation};
    } else if (rules[c].method == Normalization::Percentile) {
      valid.clear();
      valid.reserve(statistics[c].count);
      for (size_t i = c; i < values.size(); i += rules.size()) {
        if (!std::isnan(values[i])) valid.push_back(values[i]);
      }
      found = percentile_scaling(valid, statistics[c]);
    } else if (rules[c].method == Normalization::ImageNet) {
      const double white = white_of(normalizer, type);
      found = {rules[c].mean * white, rules[c].std * white};
    }
    scaling.offset.push_back(found.first);
    scaling.scale.push_back(std::max(found.second, normalizer.smallest_scale));
  }
}

}  // namespace

void Scaling::apply(std::span<float> values, int64_t channels) const {
  convert_frames(*this, values, channels, [](double value, double by, double factor) { return (value - by) / factor; });
}

void Scaling::undo(std::span<float> values, int64_t channels) const {
  convert_frames(*this, values, channels, [](double value, double by, double factor) { return value * factor + by; });
}

std::vector<ChannelStatistics> measure_channels(std::span<const float> values, int64_t channels) {
  // `mean` and `deviation` first hold sums.
  std::vector<ChannelStatistics> all(channels, {.low = INFINITY, .high = -INFINITY});
  add_values(values, all, [](ChannelStatistics& own, double value) {
    own = {own.mean + value, 0, std::min(own.low, value), std::max(own.high, value), own.count + 1};
  });
  for (ChannelStatistics& each : all) each.mean /= static_cast<double>(std::max<int64_t>(each.count, 1));
  add_values(values, all,
             [](ChannelStatistics& own, double value) { own.deviation += (value - own.mean) * (value - own.mean); });
  for (ChannelStatistics& each : all) {
    if (each.count == 0) {
      each = {};
    } else if (each.low == each.high) {
      each = {each.low + 0.0, 0, each.low, each.high, each.count};  // However the sum was rounded.
    } else {
      each.deviation = std::sqrt(each.deviation / static_cast<double>(each.count));
    }
  }
  return all;
}

ChannelStatistics pooled(std::span<const ChannelStatistics> parts) {
  ChannelStatistics all{.low = INFINITY, .high = -INFINITY};
  for (const ChannelStatistics& part : parts) all.count += part.count;
  if (all.count == 0) return {};
  const auto weighted = [&](double value, const ChannelStatistics& part) {
    return value * static_cast<double>(part.count) / static_cast<double>(all.count);
  };
  for (const ChannelStatistics& part : parts) all.mean += weighted(part.mean, part);
  double variance = 0;
  for (const ChannelStatistics& part : parts) {
    if (part.count == 0) continue;
    variance += weighted(part.deviation * part.deviation + (part.mean - all.mean) * (part.mean - all.mean), part);
    all.low = std::min(all.low, part.low);
    all.high = std::max(all.high, part.high);
  }
  all.deviation = all.high > all.low ? std::sqrt(variance) : 0;
  return all;
}

double percentile(std::vector<float>& values, double share) {
  const double rank = share * static_cast<double>(values.size() - 1);
  const auto below = values.begin() + static_cast<int64_t>(rank);
  std::nth_element(values.begin(), below, values.end());
  const double low = *below, high = below + 1 == values.end() ? low : *std::min_element(below + 1, values.end());
  return low + (high - low) * (rank - std::floor(rank)) + 0.0;  // Which zero has the rank depends on the library.
}

Scaling Normalizer::apply(Image& image, int64_t frames) const {
  const std::span<float> values = image.values;
  if (std::ranges::any_of(channels, [](const ChannelNormalization& rule) { return rule.clip.has_value(); })) {
    for_each_value(values, channels.size(), [&](float& value, size_t c) {
      if (const auto& clip = channels[c].clip)
        value = static_cast<float>(std::clamp<double>(value, (*clip)[0], (*clip)[1]));
    });
  }
  Scaling scaling;
  const size_t count = values.size() / frames;
  for (int64_t frame = 0; frame < frames; ++frame)
    add_scaling(*this, values.subspan(frame * count, count), image.type, scaling);
  scaling.apply(values, image.channels);
  return scaling;
}

bool Normalizer::is_unlike(size_t channel, const ChannelStatistics& values, SampleType type) const {
  if (channel >= ranges.size() || values.low == values.high) return false;
  const auto& [lows, highs] = ranges[channel];
  const ChannelNormalization& rule = channels[channel];
  const double span = highs[1] - lows[0];
  const bool far_below = values.low<lows[0] - span, far_above = values.high> highs[1] + span;
  // Another gain or offset does these methods no harm, but a fill value such as -9999 does.
  if (is_per_image(rule.method)) return far_below && -values.low > std::abs(values.high);
  if (rule.method == Normalization::ImageNet) {
    return values.high > 2 * white_of(*this, type) || values.high < white_of(*this, type) / 200;
  }
  const bool all_higher = values.low > lows[1] + span / 4 || values.mean > highs[1];
  const bool all_lower = values.high < lows[0] + (highs[0] - lows[0]) / 10;
  return all_higher || all_lower || (!rule.clip && (far_below || far_above));
}

}  // namespace tapeline
