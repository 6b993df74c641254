#pragma once

#include <tapeline/image.h>
#include <tapeline/imaging_config.h>

#include <functional>
#include <map>
#include <span>

namespace tapeline {

/// The label of a pixel that is not scored: ignored, or padding.
inline constexpr int16_t kIgnoredLabel = -100;

/// The values in one mask.
struct MaskCensus {
  /// More distinct values than this are not told apart.
  static constexpr size_t kMaxValues = 4096;

  /// Pixels of each value. R=G=B counts as grey. Under a threshold there are only the two classes' extremes.
  std::map<MaskValue, int64_t> counts;
  std::vector<Color> palette;
  /// Pixels that hold no value, and so are not in `counts`.
  int64_t nodata_pixels = 0;

  // Signs that the values are not what they seem.
  /// Pixels of each value at the edges of the picture, or of each slice.
  std::map<MaskValue, int64_t> on_border;
  /// Pixels of each value that have both a darker and a brighter neighbour, as those of a blurred edge do.
  std::map<MaskValue, int64_t> on_slope;
  /// The alpha channel, if it varies, and whether it tells apart pixels of one colour.
  std::optional<int64_t> alpha;
  bool alpha_splits_a_color = false;
  /// What the file calls its labels, if anything.
  std::map<int64_t, std::string> names;
};

/// The colour of a value in a mask with this palette, which may be empty, as a mask would hold it.
MaskValue color_of(const MaskValue& value, const std::vector<Color>& palette);

/// Which mask value stands for which class.
struct ClassMap {
  std::vector<ClassEntry> classes;
  std::optional<MaskValue> ignore;
  std::optional<double> threshold;
  /// That of the training masks, if they have one.
  std::vector<Color> palette;
  /// Whether the training masks have one bit for each pixel.
  bool one_bit = false;
  std::vector<MaskValue> more_ignored;
  /// The masks' channel that holds the labels, if they are not in its grey value or colour.
  std::optional<int64_t> channel;

  /// What a config says. `classes` may be empty.
  static ClassMap of(const DataConfig& config);

  int64_t size() const { return std::ssize(classes); }
  /// The name given in the config, else "background" or "class 1".
  std::string name(int64_t label) const;
  /// How each class is drawn: in the masks' own colour, or in one that stands out if they are grey.
  std::vector<Color> colors() const;
  /// Needs only what the config says. Throws InputError for what cannot be a mask.
  MaskCensus census(const Image& mask) const;
  /// A class, kIgnoredLabel, or nothing for a value without a class.
  std::optional<int16_t> label_of(const MaskValue& value, const std::vector<Color>& file_palette) const;
  /// Calls `use(value, first, count)` for each run of equal pixels in a mask. Pixels without data have no value.
  void for_each_run(const Image& mask,
                    const std::function<void(const std::optional<MaskValue>&, int64_t, int64_t)>& use) const;
  /// A label for each pixel of a mask read with `keep_palette`. Throws InputError for a value without a class.
  std::vector<int16_t> decode(const Image& mask) const;
  /// A mask like the training masks, for `write_image`. kIgnoredLabel becomes its no-data value.
  Image encode(std::span<const int16_t> labels, const Shape& size, const ImageSource& source) const;

  bool operator==(const ClassMap&) const = default;
};

}  // namespace tapeline
