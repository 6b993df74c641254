#pragma once

#include <tapeline/image.h>

namespace tapeline {

/// Where an image's pixels lie: one affine, whatever format gave it. The centre of pixel (d, h, w) is at
/// origin + d * steps[0] + h * steps[1] + w * steps[2]. In a 2-D image, steps[0] leads out of the plane.
struct Grid {
  using Vector = std::array<double, 3>;

  /// How much a file says.
  enum class Space {
    Pixels,   ///< Nothing: the steps are 1.
    Scaled,   ///< Only the steps' lengths.
    Local,    ///< A place, in coordinates that have no meaning outside the data set.
    Patient,  ///< x, y and z grow to the patient's right, anterior and superior (RAS), also if the file uses LPS.
    Map,      ///< x and y grow to the east and north.
  };

  Space space = Space::Pixels;
  std::array<Vector, 3> steps = {{{0, 0, 1}, {0, 1, 0}, {1, 0, 0}}};
  Vector origin{};
  /// "nm", "um", "mm", "m", "degree" and so on, in one spelling. Empty if the file names none.
  std::string unit;
  /// The EPSG code of a map's coordinates, or 0.
  int epsg = 0;

  /// A grid with these lengths along D, H and W, and no place. It is the default one unless they are positive.
  static Grid scaled(const Vector& spacing, std::string_view unit);

  bool has_spacing() const { return space != Space::Pixels; }
  bool has_place() const { return space > Space::Scaled; }
  /// The steps' lengths.
  Vector spacing() const;
  /// The same grid in another unit. It stays as it is unless both units are known lengths.
  Grid in_unit(std::string_view other) const;
};

/// The grid of an image as it was read, with the axes of `Image::size`. An image made in memory has the default one.
Grid grid_of(const Image& image);

/// Empty if two images of one size lie in the same place, as far as their files say; else how they differ.
std::string grid_mismatch(const Image& first, const Image& second);

/// Pads a mask to its image's size if it is a 3D Slicer segmentation that was cropped to its segments.
void uncrop_segmentation(Image& mask, const Image& image);

}  // namespace tapeline
