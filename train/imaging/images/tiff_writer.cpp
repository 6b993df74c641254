// Writes TIFF, through libtiff: in strips, or in tiles for an image that gives its values by regions.
#include <tapeline/files.h>

#include <cerrno>

#include "train/imaging/images/tiff.h"

namespace tapeline::images {
namespace {

constexpr int64_t kTileSide = 512;

void write_tags(TIFF* tiff, const TiffTags& tags) {
  TIFFSetField(tiff, TIFFTAG_ORIENTATION, tags.orientation);
  if (tags.x_resolution > 0 && tags.y_resolution > 0) {
    TIFFSetField(tiff, TIFFTAG_XRESOLUTION, tags.x_resolution);
    TIFFSetField(tiff, TIFFTAG_YRESOLUTION, tags.y_resolution);
    TIFFSetField(tiff, TIFFTAG_RESOLUTIONUNIT, tags.resolution_unit);
  }
  write_geo_tags(tiff, tags);
}

bool is_rgb(const Image& image) { return image.channels == 3 && stored_encoding(image).kind == Encoding::Unsigned; }

void write_layout(TIFF* tiff, const Image& image, const Shape& size, int64_t samples, bool is_imagej_stack) {
  const Encoding encoding = stored_encoding(image);
  const bool bytes = encoding.kind == Encoding::Unsigned && encoding.bits == 8;
  const bool indexed = !image.palette.empty() && bytes && image.channels == 1;
  const bool rgb = is_rgb(image);
  TIFFSetField(tiff, TIFFTAG_IMAGELENGTH, static_cast<uint32_t>(size[1]));
  TIFFSetField(tiff, TIFFTAG_IMAGEWIDTH, static_cast<uint32_t>(size[2]));
  TIFFSetField(tiff, TIFFTAG_SAMPLESPERPIXEL, static_cast<int>(samples));
  TIFFSetField(tiff, TIFFTAG_BITSPERSAMPLE, encoding.bits);
  TIFFSetField(tiff, TIFFTAG_SAMPLEFORMAT,
               encoding.kind == Encoding::Real     ? SAMPLEFORMAT_IEEEFP
               : encoding.kind == Encoding::Signed ? SAMPLEFORMAT_INT
                                                   : SAMPLEFORMAT_UINT);
  TIFFSetField(tiff, TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG);
  TIFFSetField(tiff, TIFFTAG_PHOTOMETRIC,
               indexed ? PHOTOMETRIC_PALETTE
               : rgb   ? PHOTOMETRIC_RGB
                       : PHOTOMETRIC_MINISBLACK);
  // Measured floats hardly shrink. But readers take the uncompressed pages of an ImageJ stack to follow each other with
  // no directory between them, so those are deflated at level 0.
  const bool is_real = encoding.kind == Encoding::Real;
  TIFFSetField(tiff, TIFFTAG_COMPRESSION, is_real && !is_imagej_stack ? COMPRESSION_NONE : COMPRESSION_ADOBE_DEFLATE);
  if (!is_real || is_imagej_stack) TIFFSetField(tiff, TIFFTAG_ZIPQUALITY, is_real ? 0 : 1);
  if (samples > 1 && !rgb) {
    const std::vector<uint16_t> extra(samples - 1, EXTRASAMPLE_UNSPECIFIED);
    TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, static_cast<int>(extra.size()), extra.data());
  }
  if (indexed) {
    std::array<std::array<uint16_t, 256>, 3> maps{};
    for (size_t i = 0; i < 3 * std::min<size_t>(image.palette.size(), 256); ++i)
      maps[i % 3][i / 3] = image.palette[i / 3][i % 3] * 257;
    TIFFSetField(tiff, TIFFTAG_COLORMAP, maps[0].data(), maps[1].data(), maps[2].data());
  }
}

/// Writes `samples` channels of a slice, from `first` on.
bool write_tiles(TIFF* tiff, const Image& image, int64_t slice, int64_t first, int64_t samples) {
  TIFFSetField(tiff, TIFFTAG_TILEWIDTH, static_cast<uint32_t>(kTileSide));
  TIFFSetField(tiff, TIFFTAG_TILELENGTH, static_cast<uint32_t>(kTileSide));
  const Extents size = as_volume(image.size);
  const int64_t sample_bytes = stored_encoding(image).bits / 8;
  for (int64_t top = 0; top < size[1]; top += kTileSide) {
    for (int64_t left = 0; left < size[2]; left += kTileSide) {
      const int64_t rows = std::min(kTileSide, size[1] - top), columns = std::min(kTileSide, size[2] - left);
      const Image part = crop(image, {{slice, top, left}, {1, rows, columns}});
      std::vector<char> tile(kTileSide * kTileSide * samples * sample_bytes);
      for (int64_t i = 0; i < rows * samples; ++i) {
        const int64_t row = i / samples, c = i % samples;
        store_samples(image.type, &part.values[row * columns * image.channels + first + c], image.channels,
                      &tile[(row * kTileSide * samples + c) * sample_bytes], samples, columns);
      }
      if (TIFFWriteTile(tiff, tile.data(), left, top, 0, 0) < 0) return false;
    }
  }
  return true;
}

bool write_strips(TIFF* tiff, const Image& image, const ImageGeometry& layout, int64_t slice, int64_t first,
                  int64_t samples) {
  const Shape& size = layout.stored;
  TIFFSetField(tiff, TIFFTAG_ROWSPERSTRIP,
               static_cast<uint32_t>(std::clamp<int64_t>((1 << 16) / (size[2] * samples), 1, size[1])));
  const Placement place(layout.orientation, size, image.channels);
  const int64_t sample_bytes = stored_encoding(image).bits / 8;
  const float* volume = &image.values[slice / size[0] * size.product() * image.channels + first];
  std::vector<char> line(size[2] * samples * sample_bytes);
  for (int64_t row = 0; row < size[1]; ++row) {
    for (int64_t c = 0; c < samples; ++c) {
      store_samples(image.type, volume + place.at(slice % size[0], row) + c, place.stride[2], &line[c * sample_bytes],
                    samples, size[2]);
    }
    if (TIFFWriteScanline(tiff, line.data(), row, 0) < 0) return false;
  }
  return true;
}

void write_tiff(const std::filesystem::path& file, const Image& image) {
  const ImageGeometry* geometry = image.source.geometry.get();
  const ImageGeometry layout = layout_of_result(image, geometry != nullptr && geometry->tiff);
  const Shape& size = layout.stored;
  const bool has_slice_spacing = geometry != nullptr && geometry->knows_slice_spacing && !layout.two_axes;
  const TiffTags tags = layout.tiff ? *layout.tiff : tags_of_grid(layout.grid, has_slice_spacing);
  const Encoding encoding = stored_encoding(image);
  errno = 0;
  const TiffFile tiff =
      open_tiff(file, image.regions || image.values.size() * encoding.bits / 8 > INT32_MAX ? "w8" : "w");
  if (!tiff) fail_to_write(file, errno);
  // ImageJ opens only colours as the samples of a pixel, and GDAL takes only samples for bands.
  const int64_t samples = is_rgb(image) || !tags.geo.empty() ? image.channels : 1, planes = image.channels / samples;
  const std::string description = describe_result(layout, tags, encoding, image.channels, samples);
  if (!description.empty()) TIFFSetField(tiff.get(), TIFFTAG_IMAGEDESCRIPTION, description.c_str());
  const int64_t pages = layout.time_points * size[0] * planes;
  for (int64_t page = 0; page < pages; ++page) {
    write_layout(tiff.get(), image, size, samples, pages > 1 && description.starts_with("ImageJ"));
    write_tags(tiff.get(), tags);
    if (image.nodata) write_nodata(tiff.get(), *image.nodata);
    const bool is_written = image.regions
                                ? write_tiles(tiff.get(), image, page / planes, page % planes, samples)
                                : write_strips(tiff.get(), image, layout, page / planes, page % planes, samples);
    if (!is_written || TIFFWriteDirectory(tiff.get()) == 0) fail_to_write(file, errno);
  }
}

}  // namespace

FileFormat tiff_format() {
  return {.extensions = {".tif", ".tiff"},
          .read = read_tiff,
          .write = write_tiff,
          .starts = {"II", "MM"},
          .by_regions = true};
}

}  // namespace tapeline::images
