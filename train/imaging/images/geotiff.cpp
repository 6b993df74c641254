// The tags of GeoTIFF and GDAL. Results carry them over as bytes, so only the affine and its unit are interpreted.
#include <fmt/core.h>

#include <cstring>

#include "train/imaging/images/tiff.h"

namespace tapeline::images {
namespace {

constexpr uint32_t kPixelScale = 33550, kTiePoints = 33922, kTransformation = 34264, kKeyDirectory = 34735;
constexpr uint32_t kNoData = 42113;
constexpr int kRasterType = 1025, kPixelIsPoint = 2;

struct Tag {
  uint32_t number;
  TIFFDataType type;
};
constexpr std::array<Tag, 6> kGeoTags = {{{kPixelScale, TIFF_DOUBLE},
                                          {kTiePoints, TIFF_DOUBLE},
                                          {kTransformation, TIFF_DOUBLE},
                                          {kKeyDirectory, TIFF_SHORT},
                                          {34736, TIFF_DOUBLE},
                                          {34737, TIFF_ASCII}}};

/// libtiff gives a tag that it does not know a 32-bit count. Newer versions know GDAL's as plain text.
std::string read_tag(TIFF* tiff, const Tag& tag) {
  const TIFFField* known = TIFFFindField(tiff, tag.number, tag.type);
  uint32_t count = 0;
  const char* data = nullptr;
  if (known == nullptr) return "";
  if (TIFFFieldPassCount(known) == 0)
    return tag.type == TIFF_ASCII && TIFFGetField(tiff, tag.number, &data) != 0 && data != nullptr ? data : "";
  if (TIFFFieldReadCount(known) != TIFF_VARIABLE2 || TIFFGetField(tiff, tag.number, &count, &data) == 0 ||
      data == nullptr)
    return "";
  return {data, size_t{count} * TIFFDataWidth(tag.type)};
}

void write_tag(TIFF* tiff, const Tag& tag, const std::string& bytes) {
  const TIFFFieldInfo info{
      tag.number, TIFF_VARIABLE2, TIFF_VARIABLE2, tag.type, FIELD_CUSTOM, 1, 1, const_cast<char*>("GeoTIFF")};
  TIFFMergeFieldInfo(tiff, &info, 1);
  if (TIFFFieldPassCount(TIFFFieldWithTag(tiff, tag.number)) == 0) {
    TIFFSetField(tiff, tag.number, bytes.c_str());
  } else {
    TIFFSetField(tiff, tag.number, static_cast<uint32_t>(bytes.size() / TIFFDataWidth(tag.type)), bytes.data());
  }
}

template <class T>
std::vector<T> values_of(const TiffTags& tags, uint32_t tag) {
  const auto found = tags.geo.find(tag);
  std::vector<T> values(found == tags.geo.end() ? 0 : found->second.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), found->second.data(), values.size() * sizeof(T));
  return values;
}

/// After a head of four numbers, each key has four: its name, the tag that holds it or 0, a count and its value.
int geo_key(const TiffTags& tags, int name) {
  const std::vector<uint16_t> keys = values_of<uint16_t>(tags, kKeyDirectory);
  for (size_t at = 4; at + 4 <= keys.size(); at += 4) {
    if (keys[at] == name && keys[at + 1] == 0) return keys[at + 3];
  }
  return 0;
}

}  // namespace

void read_geo_tags(TIFF* tiff, TiffTags& tags) {
  for (const Tag& tag : kGeoTags) {
    if (std::string bytes = read_tag(tiff, tag); !bytes.empty()) tags.geo[tag.number] = std::move(bytes);
  }
}

void write_geo_tags(TIFF* tiff, const TiffTags& tags) {
  for (const Tag& tag : kGeoTags) {
    if (tags.geo.contains(tag.number)) write_tag(tiff, tag, tags.geo.at(tag.number));
  }
}

std::optional<Grid> map_grid(const TiffTags& tags) {
  constexpr int kModelType = 1024, kGeographicSystem = 2048, kProjectedSystem = 3072;
  constexpr int kLinearUnit = 3076, kGeographic = 2, kMetre = 9001, kSurveyFoot = 9003;
  constexpr int kUserDefined = 32767;
  const auto matrix = values_of<double>(tags, kTransformation), scale = values_of<double>(tags, kPixelScale),
             tie = values_of<double>(tags, kTiePoints);
  Grid grid{.space = Grid::Space::Map};
  Grid::Vector &down = grid.steps[1], &across = grid.steps[2];
  if (scale.size() >= 2 && tie.size() >= 6) {
    across = {scale[0], 0, 0};
    down = {0, -scale[1], 0};
    grid.origin = {tie[3] - tie[0] * scale[0], tie[4] + tie[1] * scale[1], 0};
  } else if (matrix.size() == 16) {
    across = {matrix[0], matrix[4], 0};
    down = {matrix[1], matrix[5], 0};
    grid.origin = {matrix[3], matrix[7], 0};
  } else {
    return std::nullopt;
  }
  // Raster coordinates otherwise start at the first pixel's corner.
  for (int x = 0; x < 2 && geo_key(tags, kRasterType) != kPixelIsPoint; ++x)
    grid.origin[x] += (across[x] + down[x]) / 2;
  const Grid::Vector spacing = grid.spacing();
  if (!std::isnormal(spacing[1]) || !std::isnormal(spacing[2]) || !std::isfinite(grid.origin[0] + grid.origin[1]))
    return std::nullopt;
  grid.steps[0] = {0, 0, spacing[2]};

  const int model = geo_key(tags, kModelType), unit = geo_key(tags, kLinearUnit);
  grid.epsg = geo_key(tags, model == kGeographic ? kGeographicSystem : kProjectedSystem) % kUserDefined;
  if (model == kGeographic) {
    grid.unit = "degree";
  } else if (unit > kMetre && unit <= kSurveyFoot) {
    grid.unit = "ft";
  } else if (unit == kMetre) {
    grid.unit = "m";
  }
  return grid;
}

void refine_geo_tags(TiffTags& tags, double down, double across) {
  const std::array factors = {across, down};
  // Where the coordinates count from the first pixel's centre, that moves.
  const auto shift = [&](size_t axis) {
    return geo_key(tags, kRasterType) == kPixelIsPoint ? (factors[axis] - 1) / 2 : 0;
  };
  for (const uint32_t tag : {kPixelScale, kTiePoints, kTransformation}) {
    std::vector<double> values = values_of<double>(tags, tag);
    for (size_t i = 0; i < values.size(); ++i) {
      if (tag == kPixelScale && i < 2) values[i] /= factors[i];
      if (tag == kTiePoints && i % 6 < 2) values[i] = values[i] * factors[i % 6] + shift(i % 6);
      if (tag == kTransformation && i % 4 < 2 && (i | 3) < values.size())
        values[i | 3] -= (values[i] /= factors[i % 4]) * shift(i % 4);
    }
    if (!values.empty())
      tags.geo[tag].assign(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
  }
}

std::optional<float> read_nodata(TIFF* tiff) { return number_in(read_tag(tiff, {kNoData, TIFF_ASCII})); }

void write_nodata(TIFF* tiff, float nodata) {
  write_tag(tiff, {kNoData, TIFF_ASCII}, (std::isnan(nodata) ? "nan" : fmt::format("{}", double{nodata})) + '\0');
}

}  // namespace tapeline::images
