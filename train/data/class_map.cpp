#include "train/data/class_map.h"

#include <cmath>

#include "framework/base/check.h"

namespace tapeline {
namespace {

constexpr float kLabelTolerance = 1e-3F;
constexpr float kLargestLabel = 1 << 24;

MaskValue grey_if_possible(const MaskValue& value) {
  const auto* color = std::get_if<Color>(&value);
  return color != nullptr && (*color)[0] == (*color)[1] && (*color)[1] == (*color)[2] ? MaskValue(int64_t{(*color)[0]})
                                                                                      : value;
}

/// What a threshold is compared with: a colour's brightest part.
double level(const MaskValue& value) {
  const auto* color = std::get_if<Color>(&value);
  return color != nullptr ? std::ranges::max(*color) : static_cast<double>(std::get<int64_t>(value));
}

MaskValue value_at(const float* pixel, bool colored, std::optional<double> threshold) {
  if (colored && (pixel[0] != pixel[1] || pixel[1] != pixel[2])) {
    Color color{};
    for (int c = 0; c < 3; ++c) {
      const float part = pixel[c];
      if (part < 0 || part > 255 || part != std::floor(part))
        fail<InputError>("a mask's colours must have 8 bits, but it holds {}", part);
      color[c] = static_cast<uint8_t>(part);
    }
    return color;
  }
  const float value = std::clamp(pixel[0], -kLargestLabel, kLargestLabel), whole = std::rint(value);
  if (std::abs(pixel[0] - whole) <= kLabelTolerance) return static_cast<int64_t>(whole);
  if (!threshold)
    fail<InputError>("holds {}, which is not a label; set data.threshold, or data.task: regression", pixel[0]);
  // A whole number on the same side.
  return static_cast<int64_t>(value >= *threshold ? std::ceil(value) : std::floor(value));
}

/// Calls `use(value, first, count)` for each run of equal pixels.
template <class Use>
void for_each_run(const Image& mask, std::optional<double> threshold, Use use) {
  const int64_t channels = mask.channels, pixels = mask.pixels();
  const float* values = mask.values.data();
  bool only_alpha = channels <= 4;
  for (int64_t i = 1; channels % 2 == 0 && i <= pixels; ++i)
    only_alpha = only_alpha && values[i * channels - 1] == values[channels - 1];
  if (!only_alpha) {
    fail<InputError>("has {} channels, but a mask has one label or one colour for each pixel{}", channels,
                     mask.size.size() == 2 ? "; if they are slices, set model.dims: 3" : "");
  }
  for (int64_t first = 0, end = 0; first < pixels; first = end) {
    const float* pixel = values + first * channels;
    while (++end < pixels && std::equal(pixel, pixel + channels, values + end * channels)) {
    }
    use(value_at(pixel, channels >= 3, threshold), first, end - first);
  }
}

}  // namespace

MaskValue color_of(const MaskValue& value, const std::vector<Color>& palette) {
  const auto* index = std::get_if<int64_t>(&value);
  return grey_if_possible(index != nullptr && *index >= 0 && *index < std::ssize(palette) ? palette[*index] : value);
}

std::string ClassMap::name(int64_t label) const {
  if (!classes.at(label).name.empty()) return classes[label].name;
  return label == 0 ? "background" : fmt::format("class {}", label);
}

std::optional<int16_t> ClassMap::label_of(const MaskValue& value, const std::vector<Color>& file_palette) const {
  const auto matches = [&](const MaskValue& wanted) {
    return std::holds_alternative<Color>(wanted) ? grey_if_possible(wanted) == color_of(value, file_palette)
                                                 : wanted == value;
  };
  if (ignore && matches(*ignore)) return kIgnoredLabel;
  if (threshold) return level(value) >= *threshold ? 1 : 0;
  const auto found = std::ranges::find_if(classes, matches, &ClassEntry::value);
  return found == classes.end() ? std::nullopt : std::optional<int16_t>(found - classes.begin());
}

MaskCensus ClassMap::census(const Image& mask) const {
  MaskCensus result{.palette = mask.palette};
  std::array<int64_t, 2> pixels{};
  std::array<double, 2> extreme = {INFINITY, -INFINITY};
  for_each_run(mask, threshold, [&](const MaskValue& value, int64_t, int64_t count) {
    if (const int16_t label = threshold ? *label_of(value, mask.palette) : kIgnoredLabel; label != kIgnoredLabel) {
      pixels[label] += count;
      extreme[label] = label == 0 ? std::min(extreme[0], level(value)) : std::max(extreme[1], level(value));
    } else if (result.counts.size() < MaskCensus::kMaxValues || result.counts.contains(value)) {
      result.counts[value] += count;
    }
  });
  for (int label = 0; label < 2; ++label) {
    if (pixels[label] > 0) result.counts[static_cast<int64_t>(extreme[label])] += pixels[label];
  }
  return result;
}

std::vector<int16_t> ClassMap::decode(const Image& mask) const {
  std::vector<int16_t> labels(mask.pixels());
  for_each_run(mask, threshold, [&](const MaskValue& value, int64_t first, int64_t count) {
    const std::optional<int16_t> label = label_of(value, mask.palette);
    if (!label) fail<InputError>("holds {}, which is none of the classes", to_string(value));
    std::fill_n(labels.begin() + first, count, *label);
  });
  return labels;
}

Image ClassMap::encode(std::span<const int16_t> labels, const Shape& size, const ImageSource& source) const {
  TAPELINE_CHECK(std::ssize(labels) == size.product(), "encode: {} labels for a size of {}", labels.size(),
                 to_string(size));
  const bool colored = std::ranges::any_of(classes, [](const ClassEntry& entry) { return entry.value.index() == 1; });
  Image mask{.size = size, .channels = colored ? 3 : 1, .source = source};
  std::vector<float> table;
  for (const ClassEntry& entry : classes) {
    const auto* color = std::get_if<Color>(&entry.value);
    for (int c = 0; c < mask.channels; ++c)
      table.push_back(static_cast<float>(color != nullptr ? (*color)[c] : level(entry.value)));
  }
  const auto [low, high] = std::ranges::minmax(table);
  if (low < 0 || high > 255) mask.type = low >= 0 && high <= 65535 ? SampleType::UInt16 : SampleType::Int32;
  if (!colored && mask.type == SampleType::UInt8) {
    if (one_bit && high <= 1) mask.type = SampleType::Bit;
    mask.palette = palette;
    if (!palette.empty()) mask.palette.resize(std::max(palette.size(), static_cast<size_t>(high) + 1));
  }
  mask.values.resize(labels.size() * mask.channels);
  for (size_t i = 0; i < labels.size(); ++i) {
    TAPELINE_CHECK(labels[i] >= 0 && labels[i] < this->size(), "encode: there is no class {}", labels[i]);
    for (int c = 0; c < mask.channels; ++c) mask.values[i * mask.channels + c] = table[labels[i] * mask.channels + c];
  }
  return mask;
}

}  // namespace tapeline
