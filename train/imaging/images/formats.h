#pragma once

#include <map>
#include <span>

#include "train/imaging/images/reading.h"

/// What the file formats share. Their errors leave out the file's name, which `read_image` adds.
namespace tapeline {
namespace images {

/// Where a file's pages, rows and columns go in the upright image.
struct Orientation {
  std::array<int, 3> axis = {0, 1, 2};  ///< The upright axis (D, H, W) of each stored one.
  std::array<bool, 3> reversed = {};    ///< For each stored axis.

  /// For the values 1 to 8 of EXIF's and TIFF's tag.
  static Orientation from_exif(int tag);
  /// The nearest to RAS for a grid in a patient's space, else as stored.
  static Orientation of(const Grid& stored);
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
  /// As NRRD and OME name it: "uint8", "int16", "float", "double".
  std::string name() const;
};

/// Converts `count` samples, every `from_step`-th from the `first`, into every `to_step`-th value.
void load_samples(const Encoding& encoding, const void* from, int64_t first, int64_t from_step, float* to,
                  int64_t to_step, int64_t count);
/// Rounds and clamps. A bit takes a byte.
void store_samples(SampleType type, const float* from, int64_t from_step, void* to, int64_t to_step, int64_t count);

/// While one lives, this thread's `load_samples` and `store_samples` exchange large labels for their stand-ins.
struct LargeLabels {
  explicit LargeLabels(std::vector<int64_t> known = {});
  LargeLabels(const LargeLabels&) = delete;
  ~LargeLabels();

  std::vector<int64_t> labels;
  std::map<int64_t, float> stand_ins;
};

/// How a format without single bits stores the image.
inline Encoding stored_encoding(const Image& image) { return Encoding::of(std::max(image.type, SampleType::UInt8)); }

/// Refuses a size past the limits, or one that needs more than `capacity` bits, the most that the file could hold.
void check_claimed_size(std::initializer_list<int64_t> extents, int bits, double capacity);
/// The most that deflate can shrink data by.
inline constexpr double kDeflateRatio = 1032;

/// The orientation tag of an EXIF block, or 1.
int exif_orientation(std::string_view exif);

/// An unsigned number in a header, or 0 past its end.
uint32_t read_number(std::string_view bytes, size_t offset, int size, bool big_endian = true);

/// A header's text without the blanks around it.
std::string_view trimmed(std::string_view text);
/// The number that a header's text starts with. Programs in many languages write it with a decimal comma.
std::optional<double> number_in(std::string_view text);

/// The header of a file that holds one 2-D picture.
struct Picture {
  int64_t height = 0, width = 0;
  int channels = 1;  ///< With alpha, which is the last.
  bool has_alpha = false;
  int bits = 8;
  int orientation = 1;
  std::vector<std::array<uint8_t, 3>> palette;

  /// The upright image of these decoded rows.
  Image image(const void* rows, bool keep_alpha = false) const;
};

/// The built-in formats. Their readers give a [D, H, W] size, and keep palettes and alpha.
FileFormat png_format();
FileFormat jpeg_format();
FileFormat bmp_format();
FileFormat gif_format();
FileFormat tiff_format();
FileFormat nifti_format();
FileFormat nrrd_format();
FileFormat metaimage_format();

Image decode_png(std::string_view bytes, bool keep_alpha = false);
Image decode_jpeg(std::string bytes);
Image decode_gif(std::string_view bytes);

/// For the results of pictures: ".png", or ".tif" for what PNG cannot hold.
std::string picture_extension(const Image& result);
/// Gives the colours in place of their indices. If `keep`, it does so only where they are the same.
void resolve_palette(Image& image, bool keep);

/// How a result is stored: as its source was, or upright.
ImageGeometry layout_of_result(const Image& image, bool like_source);

/// The header of a single slice may give no step across it. This makes that the unit normal.
Grid with_slice_step(Grid grid);

/// A unit as `Grid::unit` spells it.
std::string unit_name(std::string_view written);

struct TiffTags;
struct NiftiHeader;

}  // namespace images

struct ImageGeometry {
  /// A picture is flat, pages may be slices, and of voxels even a single slice may lie across any axis.
  enum Kind { Picture, Pages, Voxels };

  images::Orientation orientation;
  Shape stored;  ///< Pages, rows and columns in the file, at one time point.
  /// Whether an orientation tag turned the picture.
  bool turned = false;
  /// Of the stored axes.
  Grid grid;
  /// If not, the grid's step between pages is only a default.
  bool knows_slice_spacing = true;
  /// They follow each other along the image's first axis.
  int64_t time_points = 1;
  /// The upright axis, of one pixel, that a 2-D image or a series of them lacks.
  int flat_axis = 0;
  /// Whether a TIFF file calls its channels red, green and blue.
  bool is_rgb = false;
  /// The channel that holds alpha, while it is there.
  std::optional<int64_t> alpha;
  Kind kind = Pages;
  /// NIfTI's qform, where that differs from the sform, which is the `grid`.
  std::optional<Grid> second_grid;

  std::shared_ptr<const images::TiffTags> tiff;
  std::shared_ptr<const images::NiftiHeader> nifti;
  /// NRRD and MetaImage: whether the header has two spatial axes only, and whether the voxels are in another file.
  bool two_axes = false;
  bool detached = false;
  /// Whether it is a 3D Slicer segmentation, and the name of each of its labels.
  bool segmentation = false;
  std::map<int64_t, std::string> label_names;
};

}  // namespace tapeline
