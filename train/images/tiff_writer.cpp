#include <fmt/core.h>

#include <cerrno>

#include "framework/base/files.h"
#include "train/images/tiff.h"

namespace tapeline::images {
namespace {

/// Carries the input's voxel size over, in the input's own dialect.
std::string describe_stack(const TiffTags& tags, const Shape& size, const Encoding& encoding, int64_t samples) {
  if (!tags.imagej.empty()) return fmt::format("ImageJ=1.11a\nimages={0}\nslices={0}\n{1}", size[0], tags.imagej);
  if (tags.ome.empty()) return "";
  const std::string type = encoding.kind == Encoding::Real
                               ? (encoding.bits == 32 ? "float" : "double")
                               : fmt::format("{}int{}", encoding.kind == Encoding::Signed ? "" : "u", encoding.bits);
  return fmt::format(
      R"(<?xml version="1.0" encoding="UTF-8"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">)"
      R"(<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="{0}" SizeX="{1}" SizeY="{2}" )"
      R"(SizeZ="{3}" SizeC="{4}" SizeT="1"{5}><Channel ID="Channel:0:0" SamplesPerPixel="{4}"/>)"
      R"(<TiffData IFD="0" PlaneCount="{3}"/></Pixels></Image></OME>)",
      type, size[2], size[1], size[0], samples, tags.ome);
}

void write_tags(TIFF* tiff, const TiffTags& tags) {
  TIFFSetField(tiff, TIFFTAG_ORIENTATION, tags.orientation);
  if (tags.x_resolution > 0 && tags.y_resolution > 0) {
    TIFFSetField(tiff, TIFFTAG_XRESOLUTION, tags.x_resolution);
    TIFFSetField(tiff, TIFFTAG_YRESOLUTION, tags.y_resolution);
    TIFFSetField(tiff, TIFFTAG_RESOLUTIONUNIT, tags.resolution_unit);
  }
  for (const GeoTag& geo : kGeoTags) {
    if (!tags.geo.contains(geo.tag)) continue;
    const TIFFFieldInfo info{
        geo.tag, TIFF_VARIABLE2, TIFF_VARIABLE2, geo.type, FIELD_CUSTOM, 1, 1, const_cast<char*>("GeoTIFF")};
    const std::string& bytes = tags.geo.at(geo.tag);
    TIFFMergeFieldInfo(tiff, &info, 1);
    TIFFSetField(tiff, geo.tag, static_cast<uint32_t>(bytes.size() / TIFFDataWidth(geo.type)), bytes.data());
  }
}

void write_layout(TIFF* tiff, const Image& image, const Shape& size, const Encoding& encoding) {
  const bool bytes = encoding.kind == Encoding::Unsigned && encoding.bits == 8;
  const bool indexed = !image.palette.empty() && bytes && image.channels == 1;
  const bool rgb = image.channels == 3 && encoding.kind == Encoding::Unsigned;
  TIFFSetField(tiff, TIFFTAG_IMAGELENGTH, static_cast<uint32_t>(size[1]));
  TIFFSetField(tiff, TIFFTAG_IMAGEWIDTH, static_cast<uint32_t>(size[2]));
  TIFFSetField(tiff, TIFFTAG_SAMPLESPERPIXEL, static_cast<int>(image.channels));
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
  // Measured floats hardly shrink.
  TIFFSetField(tiff, TIFFTAG_COMPRESSION,
               encoding.kind == Encoding::Real ? COMPRESSION_NONE : COMPRESSION_ADOBE_DEFLATE);
  TIFFSetField(tiff, TIFFTAG_ROWSPERSTRIP,
               static_cast<uint32_t>(std::clamp<int64_t>((1 << 16) / (size[2] * image.channels), 1, size[1])));
  if (image.channels > 1 && !rgb) {
    const std::vector<uint16_t> extra(image.channels - 1, EXTRASAMPLE_UNSPECIFIED);
    TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, static_cast<int>(extra.size()), extra.data());
  }
  if (indexed) {
    std::array<std::array<uint16_t, 256>, 3> maps{};
    for (size_t i = 0; i < 3 * std::min<size_t>(image.palette.size(), 256); ++i)
      maps[i % 3][i / 3] = image.palette[i / 3][i % 3] * 257;
    TIFFSetField(tiff, TIFFTAG_COLORMAP, maps[0].data(), maps[1].data(), maps[2].data());
  }
}

}  // namespace

void write_tiff(const std::filesystem::path& file, const std::filesystem::path& temporary, const Image& image) {
  const ImageGeometry* geometry = image.source.geometry.get();
  const ImageGeometry layout = layout_of_result(image, geometry != nullptr && geometry->tiff);
  const Shape& size = layout.stored;
  const TiffTags tags = layout.tiff ? *layout.tiff : TiffTags();
  const Placement place(layout.orientation, size, image.channels);
  const Encoding encoding = Encoding::of(std::max(image.type, SampleType::UInt8));
  const int64_t sample_bytes = encoding.bits / 8;
  errno = 0;
  const TiffFile tiff = open_tiff(temporary, image.values.size() * sample_bytes > INT32_MAX ? "w8" : "w");
  if (!tiff) fail_to_write(file, errno);
  const std::string description = describe_stack(tags, size, encoding, image.channels);
  if (!description.empty()) TIFFSetField(tiff.get(), TIFFTAG_IMAGEDESCRIPTION, description.c_str());
  std::vector<char> samples(size[2] * image.channels * sample_bytes);
  for (int64_t page = 0; page < size[0]; ++page) {
    write_layout(tiff.get(), image, size, encoding);
    write_tags(tiff.get(), tags);
    for (int64_t row = 0; row < size[1]; ++row) {
      for (int64_t c = 0; c < image.channels; ++c) {
        store_samples(image.type, &image.values[place.at(page, row) + c], place.stride[2], &samples[c * sample_bytes],
                      image.channels, size[2]);
      }
      if (TIFFWriteScanline(tiff.get(), samples.data(), row, 0) < 0) fail_to_write(file, errno);
    }
    if (TIFFWriteDirectory(tiff.get()) == 0) fail_to_write(file, errno);
  }
}

}  // namespace tapeline::images
