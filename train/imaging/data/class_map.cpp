#include "train/imaging/data/class_map.h"

#include <tapeline/check.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "train/imaging/images/formats.h"

namespace tapeline {
namespace {

/// Labels that a NIfTI writer has scaled to 8 bits come back a little off, but 0 stays 0.
constexpr float kZeroTolerance = 1e-3F, kLabelTolerance = 0.04F;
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
        fail<InputError>(
            "a mask's colours must have 8 bits, but it holds {}; if one channel holds the labels, set "
            "data.mask_channel",
            part);
      color[c] = static_cast<uint8_t>(part);
    }
    return color;
  }
  const float value = std::clamp(pixel[0], -kLargestLabel, kLargestLabel), whole = std::rint(value);
  if (std::abs(pixel[0] - whole) <= (whole == 0 || threshold ? kZeroTolerance : kLabelTolerance))
    return static_cast<int64_t>(whole);
  if (!threshold)
    fail<InputError>(
        "holds {}, which is not a label. For soft edges set data.threshold, and for images data.task: regression; "
        "labels that were scaled must be saved as whole numbers",
        pixel[0]);
  // A whole number on the same side.
  return static_cast<int64_t>(value >= *threshold ? std::ceil(value) : std::floor(value));
}

/// Reads a mask's values from the channels that hold them.
class MaskReader {
 public:
  MaskReader(const Image& mask, const ClassMap& map) : mask_(mask), threshold_(map.threshold) {
    if (map.channel) {
      if (*map.channel >= mask.channels)
        fail<InputError>("has {} channels, but data.mask_channel is {}, counted from 0", mask.channels, *map.channel);
      first_ = *map.channel;
      return;
    }
    count_ = mask.channels >= 3 ? 3 : 1;
    if (mask.channels == count_) return;
    const bool declared = mask.source.geometry && mask.source.geometry->alpha;
    if (mask.channels <= 4 && varies(count_)) alpha = count_;
    if (mask.channels > 4 || (alpha && !declared)) {
      fail<InputError>(
          "has {} channels, but a mask has one label or one colour for each pixel. If one channel holds the labels, "
          "set "
          "data.mask_channel{}",
          mask.channels, mask.size.size() == 2 ? "; if they are slices, set model.dims: 3" : "");
    }
  }

  /// Nothing for a pixel without data.
  std::optional<MaskValue> value(int64_t pixel) const {
    const float* values = at(pixel);
    if (std::all_of(values, values + count_, [&](float each) { return is_nodata(mask_, each); })) return std::nullopt;
    return value_at(values, count_ == 3, threshold_);
  }

  /// Calls `use(value, first, count)` for each run of equal pixels.
  template <class Use>
  void for_each_run(const Use& use) const {
    const int64_t pixels = mask_.pixels(), channels = mask_.channels;
    for (int64_t first = 0, end = 0; first < pixels; first = end) {
      const float* pixel = &mask_.values[first * channels];
      while (++end < pixels && std::memcmp(pixel, pixel + (end - first) * channels, channels * sizeof(float)) == 0) {
      }
      use(value(first), first, end - first);
    }
  }

  /// Whether a pixel has both a darker and a brighter neighbour in its slice.
  bool is_on_slope(int64_t pixel) const {
    const int64_t width = mask_.size.back(), height = mask_.size[mask_.size.size() - 2];
    const int64_t x = pixel % width, y = pixel / width % height;
    const auto brightness = [&](int64_t index) { return std::accumulate(at(index), at(index) + count_, 0.0F); };
    const float own = brightness(pixel);
    bool darker = false, brighter = false;
    for (int64_t dy = y > 0 ? -1 : 0; dy <= (y + 1 < height ? 1 : 0); ++dy) {
      for (int64_t dx = x > 0 ? -1 : 0; dx <= (x + 1 < width ? 1 : 0); ++dx) {
        const float other = brightness(pixel + dy * width + dx);
        darker = darker || other < own;
        brighter = brighter || other > own;
      }
    }
    return darker && brighter;
  }

  /// The channel of alpha, if it varies.
  std::optional<int64_t> alpha;

 private:
  const float* at(int64_t pixel) const { return &mask_.values[pixel * mask_.channels + first_]; }

  bool varies(int64_t channel) const {
    float low = INFINITY, high = -INFINITY;
    for (size_t i = channel; i < mask_.values.size(); i += mask_.channels) {
      low = std::min(low, mask_.values[i]);  // Both pass over NaN.
      high = std::max(high, mask_.values[i]);
    }
    return low < high;
  }

  const Image& mask_;
  std::optional<double> threshold_;
  int64_t first_ = 0, count_ = 1;
};

void add(std::map<MaskValue, int64_t>& counts, const MaskValue& value, int64_t count) {
  if (counts.size() < MaskCensus::kMaxValues || counts.contains(value)) counts[value] += count;
}

void count_border(const Image& mask, const MaskReader& reader, MaskCensus& census) {
  const int64_t width = mask.size.back(), height = mask.size[mask.size.size() - 2];
  for (int64_t row = 0; row < mask.pixels() / width; ++row) {
    const bool whole = row % height == 0 || row % height == height - 1;
    for (int64_t x = 0; x < width; x += whole ? 1 : std::max<int64_t>(width - 1, 1)) {
      if (const std::optional<MaskValue> value = reader.value(row * width + x)) add(census.on_border, *value, 1);
    }
  }
}

/// A grey value for pixels without data that no class has: the ignored one, else the highest free byte.
int64_t value_for_nodata(const ClassMap& map) {
  const MaskValue ignored = grey_if_possible(map.ignore.value_or(Color{1, 2, 3}));
  if (const auto* value = std::get_if<int64_t>(&ignored);
      value != nullptr && map.label_of(*value, map.palette) == kIgnoredLabel)
    return *value;
  const auto is_taken = [&](int64_t value) {
    return std::ranges::any_of(map.classes, [&](const ClassEntry& entry) {
      return grey_if_possible(entry.value) == MaskValue(value) ||
             std::ranges::count(entry.more_values, MaskValue(value)) > 0;
    });
  };
  int64_t value = 255;
  while (is_taken(value)) --value;
  return value;
}

}  // namespace

MaskValue color_of(const MaskValue& value, const std::vector<Color>& palette) {
  const auto* index = std::get_if<int64_t>(&value);
  return grey_if_possible(index != nullptr && *index >= 0 && *index < std::ssize(palette) ? palette[*index] : value);
}

ClassMap ClassMap::of(const DataConfig& config) {
  return {.classes = config.classes,
          .ignore = config.ignore,
          .threshold = config.threshold,
          .more_ignored = config.more_ignored,
          .channel = config.mask_channel};
}

std::string ClassMap::name(int64_t label) const {
  if (!classes.at(label).name.empty()) return classes[label].name;
  return label == 0 ? "background" : fmt::format("class {}", label);
}

std::vector<Color> ClassMap::colors() const {
  constexpr std::array<Color, 12> kColors = {{{0, 220, 120},
                                              {255, 140, 0},
                                              {0, 160, 255},
                                              {235, 70, 170},
                                              {240, 220, 50},
                                              {150, 100, 255},
                                              {235, 50, 50},
                                              {60, 220, 220},
                                              {160, 210, 40},
                                              {170, 110, 50},
                                              {255, 170, 190},
                                              {40, 70, 200}}};
  std::vector<Color> own, standard;
  bool colored = false;
  for (const ClassEntry& entry : classes) {
    const MaskValue value = color_of(entry.value, palette);
    const auto grey = static_cast<uint8_t>(std::clamp(level(value), 0.0, 255.0));
    own.push_back(std::holds_alternative<Color>(value) ? std::get<Color>(value) : Color{grey, grey, grey});
    standard.push_back(standard.empty() ? Color{} : kColors[(standard.size() - 1) % kColors.size()]);
    colored = colored || std::holds_alternative<Color>(value);
  }
  return colored ? own : standard;
}

std::optional<int16_t> ClassMap::label_of(const MaskValue& value, const std::vector<Color>& file_palette) const {
  const auto matches = [&](const MaskValue& wanted) {
    return std::holds_alternative<Color>(wanted) ? grey_if_possible(wanted) == color_of(value, file_palette)
                                                 : wanted == value;
  };
  if ((ignore && matches(*ignore)) || std::ranges::any_of(more_ignored, matches)) return kIgnoredLabel;
  if (threshold) {
    // Classes listed as [255, 0] make the bright side the background.
    const bool reversed =
        classes.size() == 2 && level(classes[0].value) >= *threshold && level(classes[1].value) < *threshold;
    return (level(value) >= *threshold) != reversed ? 1 : 0;
  }
  const auto found = std::ranges::find_if(classes, [&](const ClassEntry& entry) {
    return matches(entry.value) || std::ranges::any_of(entry.more_values, matches);
  });
  return found == classes.end() ? std::nullopt : std::optional<int16_t>(found - classes.begin());
}

MaskCensus ClassMap::census(const Image& mask) const {
  const MaskReader reader(mask, *this);
  MaskCensus result{.palette = mask.palette, .alpha = reader.alpha};
  if (mask.source.geometry) result.names = mask.source.geometry->label_names;
  // Below the threshold, and from it.
  std::array<int64_t, 2> pixels{};
  std::array<double, 2> extreme = {INFINITY, -INFINITY};
  std::array<std::map<MaskValue, int64_t>, 2> by_alpha;
  reader.for_each_run([&](const std::optional<MaskValue>& value, int64_t first, int64_t count) {
    if (!value) {
      result.nodata_pixels += count;
      return;
    }
    if (reader.alpha) add(by_alpha[mask.values[first * mask.channels + *reader.alpha] > 0 ? 1 : 0], *value, count);
    if (threshold && label_of(*value, mask.palette) != kIgnoredLabel) {
      const int side = level(*value) >= *threshold ? 1 : 0;
      pixels[side] += count;
      extreme[side] = side == 0 ? std::min(extreme[0], level(*value)) : std::max(extreme[1], level(*value));
      return;
    }
    add(result.counts, *value, count);
    if (reader.is_on_slope(first + count / 2)) add(result.on_slope, *value, count);
  });
  for (int side = 0; side < 2; ++side) {
    if (pixels[side] > 0) result.counts[static_cast<int64_t>(extreme[side])] += pixels[side];
  }
  result.alpha_splits_a_color =
      std::ranges::any_of(by_alpha[0], [&](const auto& clear) { return by_alpha[1].contains(clear.first); });
  count_border(mask, reader, result);
  return result;
}

void ClassMap::for_each_run(const Image& mask,
                            const std::function<void(const std::optional<MaskValue>&, int64_t, int64_t)>& use) const {
  MaskReader(mask, *this).for_each_run(use);
}

std::vector<int16_t> ClassMap::decode(const Image& mask) const {
  std::vector<int16_t> labels(mask.pixels());
  MaskReader(mask, *this).for_each_run([&](const std::optional<MaskValue>& value, int64_t first, int64_t count) {
    const std::optional<int16_t> label = value ? label_of(*value, mask.palette) : kIgnoredLabel;
    if (!label) fail<InputError>("holds {}, which is none of the classes", to_string(*value));
    std::fill_n(labels.begin() + first, count, *label);
  });
  return labels;
}

Image ClassMap::encode(std::span<const int16_t> labels, const Shape& size, const ImageSource& source) const {
  TAPELINE_CHECK(std::ssize(labels) == size.product(), "encode: {} labels for a size of {}", labels.size(),
                 to_string(size));
  const bool colored = std::ranges::any_of(classes, [](const ClassEntry& entry) { return entry.value.index() == 1; });
  Image mask{.size = size, .channels = colored ? 3 : 1, .source = source};
  // A row for each class, and perhaps one for no data.
  std::vector<float> table;
  for (const ClassEntry& entry : classes) {
    const auto* color = std::get_if<Color>(&entry.value);
    for (int c = 0; c < mask.channels; ++c)
      table.push_back(static_cast<float>(color != nullptr ? (*color)[c] : level(entry.value)));
  }
  if (std::ranges::find(labels, kIgnoredLabel) != labels.end()) {
    mask.nodata = static_cast<float>(value_for_nodata(*this));
    table.insert(table.end(), mask.channels, *mask.nodata);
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
    const bool ignored = labels[i] == kIgnoredLabel;
    TAPELINE_CHECK(ignored || (labels[i] >= 0 && labels[i] < this->size()), "encode: there is no class {}", labels[i]);
    const int64_t row = ignored ? this->size() : labels[i];
    for (int c = 0; c < mask.channels; ++c) mask.values[i * mask.channels + c] = table[row * mask.channels + c];
  }
  return mask;
}

}  // namespace tapeline
