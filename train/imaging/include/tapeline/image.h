#pragma once

#include <tapeline/shape.h>

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

enum class SampleType { Bit, UInt8, Int8, UInt16, Int16, UInt32, Int32, Float32, Float64 };

/// A file's orientation, voxel size and place in space.
struct ImageGeometry;

/// What it takes to write a result in the form of the file that it came from.
struct ImageSource {
  /// Its name in `file_formats()`.
  std::string format = "png";
  bool gzipped = false;
  std::shared_ptr<const ImageGeometry> geometry;
};

/// A picture or volume, upright: EXIF orientation is applied, and a medical volume is brought to RAS.
struct Image {
  Shape size;  ///< [H, W] or [D, H, W]
  int64_t channels = 1;
  std::vector<float> values;  ///< [D,] H, W, C, in the file's own units
  /// How a file stores the values. Writing rounds and clamps to it.
  SampleType type = SampleType::UInt8;
  /// If there is one, `values` are indices into it.
  std::vector<std::array<uint8_t, 3>> palette;
  ImageSource source;
  /// The value, which may be NaN, of pixels that hold no data. TIFF and PNG files that are written declare it.
  std::optional<float> nodata;
  /// In a mask, the labels that float32 would round. Among `values`, 2^24 + 2 i stands for entry i.
  std::vector<int64_t> large_labels;

  int64_t pixels() const { return size.product(); }
};

/// Gives an image that was made in memory the size of its pixels, with a length for each axis, in a unit such as "mm".
void set_spacing(Image& image, const std::vector<double>& spacing, const std::string& unit = "");

struct ReadOptions {
  int dims = 2;
  /// Gives a palette file's indices instead of its colours.
  bool keep_palette = false;
  /// If set, receives lines that start with the file's name.
  std::vector<std::string>* warnings = nullptr;
};

/// Reads any of `file_formats()`, such as PNG, TIFF or NIfTI. Throws InputError, naming the file, if it is damaged or
/// too large, has other dimensions than `dims`, or holds a value that is neither finite nor declared as no data.
Image read_image(const std::filesystem::path& file, const ReadOptions& options = {});

/// Writes the format that the extension names, with the geometry of `image.source`. The file
/// appears whole or not at all.
void write_image(const std::filesystem::path& file, const Image& image);

/// The extension for a result: its source's own (".tif", ".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"), or ".png" for
/// PNG, JPEG, BMP and GIF. It is ".tif" where PNG cannot hold the values: floats, 2 channels or more than 3.
std::string result_extension(const Image& result);

/// The bytes of a PNG file.
std::string encode_png(const Image& image);

/// The name without its extension, which ".nii.gz" is one of.
std::string image_stem(const std::filesystem::path& file);

/// A folder's image files, in byte order of their stems. Hidden and other files are skipped.
std::vector<std::filesystem::path> list_images(const std::filesystem::path& folder);

}  // namespace tapeline

#pragma GCC visibility pop
