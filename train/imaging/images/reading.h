#pragma once

#include <tapeline/image.h>

#include <cmath>

namespace tapeline {

/// What the data pipeline asks of a reader, beyond `read_image`'s options.
struct Reading : ReadOptions {
  /// Under `dims` 2, a volume or time series is no error, and has the size [D, H, W].
  bool stacks = false;
  /// The channels that the model takes from this file, or 0. It settles what a file leaves open: with `stacks`, an axis
  /// without a name is channels if it makes up this number, and else frames; and TIFF's alpha stays if it does.
  int64_t channels = 0;
  /// Alpha stays as the last channel, since it may hold a mask's labels.
  bool keep_alpha = false;
  /// Whether a file's own no-data value counts.
  bool file_nodata = true;
  /// Takes the place of the file's own. It may be NaN.
  std::optional<double> nodata;
  /// Reads as a model file of format 1 expects: TIFF's alpha stays, white-is-zero is not inverted, ImageJ's display
  /// table gives colours, tifffile's axes are ignored, and there is no no-data value.
  bool format_1 = false;
};

Image read_image_as(const std::filesystem::path& file, const Reading& reading);

/// The end of reading: resolves the palette, settles the no-data value, and refuses other values that are not finite.
void interpret_values(Image& image, const Reading& reading);

/// `write_image`, with a short line of ASCII in the file's header, which `signature_of` finds in what is read back.
void write_signed_image(const std::filesystem::path& file, const Image& image, const std::string& signature);
std::string signature_of(const Image& image);

/// Whether the name has the extension of a format that is read.
bool is_image_name(const std::filesystem::path& file);

/// Whether the first axis of a [D, H, W] image counts time points. Then it is no axis of the grid.
bool is_time_series(const Image& image);

/// Whether a value of the image is its no-data value.
inline bool is_nodata(const Image& image, float value) {
  return image.nodata && (value == *image.nodata || (std::isnan(value) && std::isnan(*image.nodata)));
}

}  // namespace tapeline
