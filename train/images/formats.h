#pragma once

#include <tapeline/image.h>

#include <optional>
#include <span>

/// What the file formats share. Their errors leave out the file's name, which `read_image` adds.
namespace tapeline {
namespace images {

/// Where a file's pages, rows and columns go in the upright image.
struct Orientation {
  std::array<int, 3> axis = {0, 1, 2};  ///< The upright axis (D, H, W) of each stored one.
  std::array<bool, 3> reversed = {};    ///< For each stored axis.

  /// For the values 1 to 8 of EXIF's and TIFF's tag.
  static Orientation from_exif(int tag);
  bool operator==(const Orientation&) const = default;
};

/// Finds a stored row in an upright image's values, so that no copy in the stored order is needed.
struct Placement {
  Placement(const Orientation& orientation, const Shape& stored, int64_t channels);

  int64_t at(int64_t page, int64_t row, int64_t column = 0) const {
    return start + page * stride[0] + row * stride[1] + column * stride[2];
  }

  Shape upright;
  int64_t start = 0;
  std::array<int64_t, 3> stride{};
};

/// How the samples of a row are encoded, in this machine's byte order.
struct Encoding {
  enum Kind { Unsigned, Signed, Real };
  Kind kind = Unsigned;
  /// Less than whole bytes are packed from the highest bit.
  int bits = 8;
  double slope = 1;
  double intercept = 0;

  static Encoding of(SampleType type);
  bool is_supported() const;
  /// The narrowest that holds its values.
  SampleType type() const;
};

/// Converts `count` samples, every `from_step`-th from the `first`, into every `to_step`-th value.
void load_samples(const Encoding& encoding, const void* from, int64_t first, int64_t from_step, float* to,
                  int64_t to_step, int64_t count);
/// Rounds and clamps. A bit takes a byte.
void store_samples(SampleType type, const float* from, int64_t from_step, void* to, int64_t to_step, int64_t count);

/// Refuses a size past the limits, or one that needs more than `capacity` bits, the most that the file could hold.
void check_claimed_size(std::initializer_list<int64_t> extents, int bits, double capacity);
/// The most that deflate can shrink data by.
inline constexpr double kDeflateRatio = 1032;

/// The orientation tag of an EXIF block, or 1.
int exif_orientation(std::string_view exif);

/// An unsigned number in a header, or 0 past its end.
uint32_t read_number(std::string_view bytes, size_t offset, int size, bool big_endian = true);

/// The header of a file that holds one 2-D picture.
struct Picture {
  int64_t height = 0, width = 0;
  int channels = 1;  ///< Without alpha.
  bool has_alpha = false;
  int bits = 8;
  int orientation = 1;
  std::vector<std::array<uint8_t, 3>> palette;

  /// The upright image of these decoded rows.
  Image image(ImageFormat format, const void* rows) const;
};

/// The readers give a [D, H, W] size, and keep palettes.
Image decode_png(std::string_view bytes);
Image decode_jpeg_or_bmp(std::string bytes, ImageFormat format);
Image read_tiff(const std::filesystem::path& file, int dims);
Image read_nifti(const std::filesystem::path& file);
/// Both write to `temporary`, and name `file` in errors.
void write_tiff(const std::filesystem::path& file, const std::filesystem::path& temporary, const Image& image);
void write_nifti(const std::filesystem::path& file, const std::filesystem::path& temporary, const Image& image,
                 bool gzipped);
bool fits_png(const Image& image);

/// How a result is stored: as its source was, or upright.
ImageGeometry layout_of_result(const Image& image, bool like_source);

/// Empty if pixels with the same indices lie at the same place; else how the two differ.
std::string geometry_mismatch(const Image& first, const Image& second);

struct TiffTags;
struct NiftiHeader;

}  // namespace images

struct ImageGeometry {
  images::Orientation orientation;
  Shape stored;  ///< Pages, rows and columns in the file.
  /// Whether an orientation tag turned the picture.
  bool turned = false;
  /// If the file says where it lies in space: the first upright voxel, then the steps along D, H and W.
  std::optional<std::array<std::array<double, 3>, 4>> world;
  std::shared_ptr<const images::TiffTags> tiff;
  std::shared_ptr<const images::NiftiHeader> nifti;
};

}  // namespace tapeline
