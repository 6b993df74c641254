#pragma once

#include <tiffio.h>

#include "train/imaging/images/formats.h"

namespace tapeline::images {

using TiffFile = std::unique_ptr<TIFF, void (*)(TIFF*)>;

/// Null on failure. libtiff prints nothing; `last_tiff_error` has this thread's message.
TiffFile open_tiff(const std::filesystem::path& file, const char* mode);
std::string& last_tiff_error();

Image read_tiff(const std::filesystem::path& file, const Reading& reading);

/// The program whose description of the axes a file has.
enum class Dialect { None, ImageJ, Ome, Tifffile };

/// What a result takes over from its input.
struct TiffTags {
  uint16_t orientation = ORIENTATION_TOPLEFT;
  float x_resolution = 0;
  float y_resolution = 0;
  uint16_t resolution_unit = RESUNIT_INCH;
  Dialect dialect = Dialect::None;
  /// The voxel size and the like: lines of an ImageJ description, or attributes of an OME one.
  std::map<std::string, std::string> calibration;
  /// GeoTIFF's tags, as bytes.
  std::map<uint32_t, std::string> geo;
};

// geotiff.cpp

void read_geo_tags(TIFF* tiff, TiffTags& tags);
void write_geo_tags(TIFF* tiff, const TiffTags& tags);
std::optional<Grid> map_grid(const TiffTags& tags);
/// For pixels that are so many times finer along the stored rows and columns.
void refine_geo_tags(TiffTags& tags, double down, double across);
/// GDAL's tag.
std::optional<float> read_nodata(TIFF* tiff);
void write_nodata(TIFF* tiff, float nodata);

// tiff_description.cpp

/// What a file's directories say.
struct TiffPages {
  int64_t count = 1;
  int64_t height = 0, width = 0, samples = 1;
  bool planar = false;  ///< Whether each sample has a plane of its own.
};

/// T, Z, C, Y or X; S for the samples of a pixel; Q if nothing names it.
struct TiffAxis {
  char name;
  int64_t size;
};

/// What a file's pages, samples, rows and columns stand for.
struct TiffAxes {
  Dialect dialect = Dialect::None;
  /// The axes that the pages run through, slowest first.
  std::vector<TiffAxis> pages;
  char sample = 'S', row = 'Y', column = 'X';
  /// If it is not empty, the number in the file of each of those pages.
  std::vector<int64_t> page_order;
  Grid grid;
  bool knows_slice_spacing = false;

  int64_t page_count() const;
};

/// Interprets the first page's description, and fills in `tags.dialect` and `tags.calibration`. No axis stays Q.
TiffAxes find_axes(const std::string& description, const TiffPages& pages, const Reading& reading, TiffTags& tags);
/// The pixel size of an image that came from no TIFF file, as ImageJ keeps it.
TiffTags tags_of_grid(const Grid& grid, bool with_slice_spacing);
/// For an image with so many times more pages, rows and columns in the same box.
TiffTags refined(TiffTags tags, const Grid::Vector& factors);
/// Of a result whose pages have `samples` of its `channels` each, in its input's dialect if that can. It may be empty.
std::string describe_result(const ImageGeometry& layout, const TiffTags& tags, const Encoding& encoding,
                            int64_t channels, int64_t samples);

}  // namespace tapeline::images
