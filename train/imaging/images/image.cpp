// Reading and writing an image in any registered format, whole or by regions, and what all formats' values go through.
//
// An undeclared fill value is looked for in images of int16, int32 or floats. It is the highest value if that is above
// 9.9e36. Or it is the lowest, at -999 or less, if the gap to the next is 4 times the range of all others; for a
// customary one, such as -9999, a quarter of that range will do. In a region only those count, since the others would
// be found in some regions and not in the next.
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <tapeline/text.h>

#include <cmath>
#include <fstream>
#include <utility>

#include "train/imaging/images/formats.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

using NamedFormat = Registry<FileFormat>::Entries::value_type;

/// The format with the longest extension that the name ends in, and that extension; or null.
std::pair<const NamedFormat*, std::string> format_by_name(const fs::path& file) {
  const std::string name = lower_case(file.filename().string());
  std::pair<const NamedFormat*, std::string> found;
  for (const NamedFormat& format : file_formats().entries()) {
    for (const std::string& extension : format.second.extensions) {
      if (name.ends_with(extension) && extension.size() > found.second.size()) found = {&format, extension};
    }
  }
  return found;
}

const NamedFormat* format_that_holds(const fs::path& path) {
  for (const NamedFormat& format : file_formats().entries()) {
    if (format.second.holds && format.second.holds(path)) return &format;
  }
  return nullptr;
}

const NamedFormat& format_of(const fs::path& file) {
  const NamedFormat* named = format_by_name(file).first;
  if (named == nullptr || named->second.holds || !named->second.read) named = format_that_holds(file);
  std::error_code error;
  if (named != nullptr && named->second.starts.empty() && fs::exists(file, error)) return *named;
  if (!fs::is_regular_file(file, error))
    fail<InputError>("cannot be read: {}", error ? error.message() : "it is not a file" + advice_on_formats());
  std::string start(8, '\0');
  if (std::ifstream(file, std::ios::binary).read(start.data(), 8).gcount() == 0)
    fail<InputError>("is empty, or may not be read");
  if (start == "version ") fail<InputError>("is a Git LFS pointer, not the image; run `git lfs pull`");
  const auto fits = [&](const NamedFormat& format) {
    return std::ranges::any_of(format.second.starts, [&](const std::string& own) { return start.starts_with(own); });
  };
  if (named != nullptr && fits(*named)) return *named;
  const auto found = std::ranges::find_if(file_formats().entries(), fits);
  if (found != file_formats().entries().end()) return *found;
  if (named != nullptr && named->first == "metaimage") return *named;  // Its lines may come in any order.
  std::vector<std::string> names;
  for (const NamedFormat& format : file_formats().entries()) names.push_back(format.first);
  fail<InputError>("is not a file of any format that tapeline reads ({}). Save a microscope's own format as OME-TIFF{}",
                   join(names, ", "), advice_on_formats());
}

bool is_complete(const Image& image) {
  return (image.size.size() == 2 || image.size.size() == 3) && image.pixels() > 0 &&
         (image.regions || std::ssize(image.values) == image.pixels() * image.channels);
}

/// Gives the image that `load` decodes its large labels, if they are asked for.
Image with_large_labels(const Reading& reading, const std::function<Image()>& load) {
  std::optional<images::LargeLabels> large;
  if (reading.keep_labels) large.emplace();
  Image image = load();
  if (large && !large->labels.empty()) image.large_labels = std::move(large->labels);
  return image;
}

/// Runs a step of reading, and puts the file's name before its errors and warnings.
Image reading_step(const fs::path& file, const Reading& reading, const std::function<Image(const Reading&)>& step) {
  std::vector<std::string> warnings;
  Reading own = reading;
  own.warnings = &warnings;
  Image image;
  naming(file, [&] { image = step(own); });
  for (const std::string& warning : warnings) {
    if (reading.warnings != nullptr) reading.warnings->push_back(file.string() + ": " + warning);
  }
  return image;
}

Image decode(const fs::path& file, const Reading& reading) {
  const NamedFormat& named = format_of(file);
  const std::string& name = named.first;
  Image image = with_large_labels(reading, [&] { return named.second.read(file, reading); });
  // A plugin's reader may give just a size and values.
  TAPELINE_CHECK(is_complete(image), "the reader of {} gave {} values for the size {}", name, image.values.size(),
                 to_string(image.size));
  if (!image.source.geometry) set_grid(image, {});
  if (image.size.size() == 2) image.size.insert(0, 1);
  image.source.format = name;
  image.source.file = file;
  return image;
}

void fit_dimensions(Image& image, ImageGeometry& geometry, const Reading& reading) {
  if (reading.dims == 3) {
    if (geometry.kind == ImageGeometry::Picture) fail<InputError>("is a 2-D picture, but model.dims is 3");
    return;
  }
  // A single slice of a scan may lie across any axis, and the reader's regions know only the three.
  if (geometry.kind == ImageGeometry::Voxels && std::ranges::min(geometry.stored) == 1)
    image = read_whole(std::move(image));
  Shape size = images::Placement(geometry.orientation, geometry.stored, 1).upright;
  const int flat = std::ranges::find(size, 1) - size.begin();
  if (flat == 0 || (flat < 3 && geometry.kind == ImageGeometry::Voxels)) {
    geometry.flat_axis = flat;
    size.erase(flat);
    if (geometry.time_points > 1) size.insert(0, geometry.time_points);
    image.size = size;
  }
  if (image.size.size() == 3 && !reading.stacks) {
    fail<InputError>("is a volume of size {}, but model.dims is 2; set it to 3, or set data.slices: true",
                     to_string(image.size));
  }
}

/// Alpha with many shades may be a measurement, as the infrared band of aerial photos often is.
void drop_alpha(Image& image, ImageGeometry& geometry, const Reading& reading) {
  if (!geometry.alpha) return;
  const int64_t alpha = *geometry.alpha, count = std::ssize(image.values);
  if (reading.keep_alpha && image.palette.empty() && alpha == image.channels - 1) return;
  float highest = 0;
  for (int64_t i = alpha; i < count; i += image.channels) highest = std::max(highest, image.values[i]);
  int64_t shaded = 0;
  for (int64_t i = alpha; i < count; i += image.channels)
    shaded += image.values[i] != 0 && image.values[i] != highest ? 1 : 0;
  if (10 * shaded > image.pixels()) {
    reading.warnings->push_back(fmt::format(
        "its channel {} is marked as alpha and is dropped, but looks like data; to keep it, set model.in_channels: {}",
        alpha, image.channels));
  }
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (i % image.channels != alpha) image.values[kept++] = image.values[i];
  }
  image.values.resize(kept);
  --image.channels;
  geometry.alpha.reset();
}

/// A value such as -9999 that stands for no data, although nothing declares it. No measurement lies so far from all
/// others.
std::optional<float> find_fill(const Image& image, bool is_region) {
  if (image.type != SampleType::Int16 && image.type < SampleType::Int32) return std::nullopt;
  float lowest = INFINITY, next = INFINITY, highest = -INFINITY;
  for (const float value : image.values) {
    if (value < next && value != lowest) next = std::max(value, std::exchange(lowest, std::min(value, lowest)));
    highest = std::max(highest, value);
  }
  if (highest > 9.9e36F && std::isfinite(highest)) return highest;  // netCDF's, or the end of the range.
  if (lowest > -999 || !std::isfinite(lowest)) return std::nullopt;
  const bool is_customary =
      lowest == -9999 || lowest == -99999 || lowest == -32767 || lowest == -32768 || lowest < -1e30F;
  const double gap = double{next} - lowest, span = double{highest} - next;
  // The padding of CT scans, at -2048 or -3024, is a value that models know.
  const bool is_apart = is_customary ? gap > span / 4 : !is_region && span > 0 && gap > 4 * span;
  return is_apart ? std::optional(lowest) : std::nullopt;
}

void choose_nodata(Image& image, const Reading& reading) {
  if (!reading.file_nodata) image.nodata.reset();
  if (reading.nodata) image.nodata = static_cast<float>(*reading.nodata);
  const auto large =
      std::ranges::find(image.large_labels, image.nodata, [](int64_t label) { return static_cast<float>(label); });
  if (large != image.large_labels.end())
    image.nodata = kFirstStandIn + 2 * static_cast<float>(large - image.large_labels.begin());
  if (!image.nodata && reading.finds_fill && image.large_labels.empty()) {
    image.nodata = find_fill(image, reading.is_region);
    if (image.nodata && reading.warnings != nullptr) {
      reading.warnings->push_back(fmt::format(
          "{:g} is taken to mean no data, since it lies far from all other values; data.nodata: null keeps it",
          *image.nodata));
    }
  }
  // The end of float32's range is a usual choice, and is often declared with too few digits.
  constexpr float kNearlyLargest = 3.4e38F;
  if (!image.nodata || !(std::abs(*image.nodata) >= kNearlyLargest)) return;
  for (float& value : image.values) {
    if (std::abs(value) >= kNearlyLargest && (value < 0) == (*image.nodata < 0)) value = *image.nodata;
  }
}

void check_finite(const Image& image) {
  if (image.type < SampleType::Float32) return;
  const auto bad = std::ranges::find_if(image.values,
                                        [&](float value) { return !std::isfinite(value) && !is_nodata(image, value); });
  if (bad == image.values.end()) return;
  Shape position = image.size;
  int64_t rest = (bad - image.values.begin()) / image.channels;
  for (int axis = position.size(); axis-- > 0; rest /= image.size[axis]) position[axis] = rest % image.size[axis];
  fail<InputError>("the pixel at {} is not finite{}", to_string(position),
                   std::isnan(*bad) ? "; if NaN marks missing data, set data.nodata: nan" : "");
}

/// The second step of reading: from the values that `load` decodes to those that they stand for.
Image read_values(const fs::path& file, const Reading& reading, const std::function<Image()>& load) {
  return reading_step(file, reading, [&](const Reading& own) {
    Image image = with_large_labels(own, load);
    ImageGeometry geometry = *image.source.geometry;
    drop_alpha(image, geometry, own);
    interpret_values(image, own);
    image.source.geometry = std::make_shared<ImageGeometry>(std::move(geometry));
    return image;
  });
}

}  // namespace

std::optional<PixelBox> PixelBox::shared_with(const PixelBox& other) const {
  PixelBox shared;
  for (int axis = 0; axis < 3; ++axis) {
    shared.start[axis] = std::max(start[axis], other.start[axis]);
    shared.size[axis] = std::min(end(axis), other.end(axis)) - shared.start[axis];
  }
  return std::ranges::min(shared.size) > 0 ? std::optional(shared) : std::nullopt;
}

Image crop(const Image& image, const PixelBox& box) {
  const Extents whole = as_volume(image.size);
  for (int axis = 0; axis < 3; ++axis) {
    TAPELINE_CHECK(box.start[axis] >= 0 && box.size[axis] > 0 && box.end(axis) <= whole[axis],
                   "crop: the box leaves an image of size {}", to_string(image.size));
  }
  const Shape size = shape_of(box.size, image.size.size());
  Image part{size, image.channels, {}, image.type, image.palette, image.source, image.nodata, image.large_labels};
  if (image.regions) {
    part.values = image.regions(box);
    TAPELINE_CHECK(std::ssize(part.values) == part.pixels() * part.channels, "a region of size {} has {} values",
                   to_string(size), part.values.size());
    return part;
  }
  part.values.reserve(part.pixels() * part.channels);
  for (int64_t z = box.start[0]; z < box.end(0); ++z) {
    for (int64_t y = box.start[1]; y < box.end(1); ++y) {
      const float* row = &image.values[((z * whole[1] + y) * whole[2] + box.start[2]) * image.channels];
      part.values.insert(part.values.end(), row, row + box.size[2] * image.channels);
    }
  }
  return part;
}

Image read_whole(Image image) {
  if (!image.regions) return image;
  const Extents size = as_volume(image.size);
  images::check_claimed_size({size[0], size[1], size[2], image.channels}, 1, INFINITY);
  return crop(image, {.size = size});
}

Registry<FileFormat>& file_formats() {
  using namespace images;
  static auto* registry = new Registry<FileFormat>("file format", {{"png", png_format()},
                                                                   {"jpeg", jpeg_format()},
                                                                   {"bmp", bmp_format()},
                                                                   {"gif", gif_format()},
                                                                   {"tiff", tiff_format()},
                                                                   {"nifti", nifti_format()},
                                                                   {"nrrd", nrrd_format()},
                                                                   {"metaimage", metaimage_format()}});
  return *registry;
}

void images::resolve_palette(Image& image, bool keep) {
  if (image.palette.empty()) return;
  // Indices past the palette's end are common in masks, and black in viewers.
  image.palette.resize(std::max<size_t>(image.palette.size(), 1 + std::ranges::max(image.values)));
  image.type = SampleType::UInt8;
  bool grey = true, plain = true;
  for (size_t i = 0; i < image.palette.size(); ++i) {
    const auto& color = image.palette[i];
    grey = grey && color[0] == color[1] && color[1] == color[2];
    plain = plain && grey && color[0] == i;
  }
  if (keep && !plain) return;
  if (!plain) image.nodata.reset();  // It is an index.
  const int64_t pixels = image.pixels();
  image.channels = grey ? 1 : 3;
  image.values.resize(pixels * image.channels);
  for (int64_t i = pixels; i-- > 0;) {
    const auto color = image.palette[static_cast<size_t>(image.values[i])];
    std::copy_n(color.begin(), image.channels, &image.values[i * image.channels]);
  }
  image.palette.clear();
}

void interpret_values(Image& image, const Reading& reading) {
  images::resolve_palette(image, reading.keep_palette);
  choose_nodata(image, reading);
  check_finite(image);
}

void set_spacing(Image& image, const std::vector<double>& spacing, const std::string& unit) {
  if (spacing.size() != image.size.size() || spacing.size() > 3 ||
      !std::ranges::all_of(spacing, [](double length) { return length > 0 && std::isfinite(length); })) {
    fail<InputError>("set_spacing: an image of size {} needs a positive length for each axis", to_string(image.size));
  }
  ImageGeometry geometry{.stored = image.size, .knows_slice_spacing = spacing.size() == 3};
  while (geometry.stored.size() < 3) geometry.stored.insert(0, 1);
  Grid::Vector lengths{1, 1, 1};
  std::ranges::copy_backward(spacing, lengths.end());
  geometry.grid = Grid::scaled(lengths, unit);
  image.source = {.format = "tiff", .geometry = std::make_shared<ImageGeometry>(std::move(geometry))};
}

Image read_image(const fs::path& file, const ReadOptions& options) { return read_image_as(file, {options}); }

Image open_image(const fs::path& file, const Reading& reading) {
  TAPELINE_CHECK(reading.dims == 2 || reading.dims == 3, "read_image: dims must be 2 or 3, not {}", reading.dims);
  return reading_step(file, reading, [&](const Reading& own) {
    Image image = decode(file, own);
    ImageGeometry geometry = *image.source.geometry;
    fit_dimensions(image, geometry, own);
    if (geometry.turned)
      own.warnings->emplace_back("turned upright by its EXIF orientation; masks and results are as viewers show it");
    image.source.geometry = std::make_shared<ImageGeometry>(std::move(geometry));
    return image;
  });
}

Image read_image_as(const fs::path& file, const Reading& reading) {
  Image opened = open_image(file, reading);
  return read_values(file, reading, [&] { return read_whole(std::move(opened)); });
}

Image read_region(const Image& opened, const PixelBox& box, const fs::path& file, const Reading& reading) {
  return read_values(file, reading, [&] { return crop(opened, box); });
}

bool is_read_by_regions(const fs::path& file) { return format_of(file).second.by_regions; }

void write_image(const fs::path& file, const Image& image) {
  replace_file_with(file, [&](const fs::path& draft) { write_draft(draft, image); });
}

void write_draft(const fs::path& file, const Image& image) {
  TAPELINE_CHECK(is_complete(image), "write_image: {} values do not make an image of size {} with {} channels",
                 image.values.size(), to_string(image.size), image.channels);
  const NamedFormat* format = format_by_name(file).first;
  TAPELINE_CHECK(format != nullptr && format->second.write,
                 "write_image: {} is not the name of a format that is written", file.filename().string());
  const images::LargeLabels large(image.large_labels);
  if (image.regions && !format->second.by_regions) return format->second.write(file, read_whole(image));
  format->second.write(file, image);
}

bool is_time_series(const Image& image) { return image.source.geometry && image.source.geometry->time_points > 1; }

int64_t volume_count(const Image& image) {
  const bool has_volumes = is_time_series(image) && image.size[0] > image.source.geometry->time_points;
  return has_volumes ? image.source.geometry->time_points : 1;
}

Image time_point(const Image& series, int64_t index) {
  ImageGeometry geometry = *series.source.geometry;
  const int64_t points = std::exchange(geometry.time_points, 1), count = std::ssize(series.values) / points;
  const auto first = series.values.begin() + index * count;
  Image image{series.size,    series.channels, {first, first + count}, series.type,
              series.palette, series.source,   series.nodata,          series.large_labels};
  image.size[0] /= points;
  image.source.geometry = std::make_shared<ImageGeometry>(std::move(geometry));
  return image;
}

bool is_image_name(const fs::path& file) { return format_by_name(file).first != nullptr; }

bool is_image(const fs::directory_entry& entry) {
  const NamedFormat* named = format_by_name(entry).first;
  std::error_code unknown;
  if (named == nullptr || named->second.holds) return format_that_holds(entry) != nullptr;
  return named->second.read && !entry.is_directory(unknown);
}

const FileFormat* annotation_format(const fs::path& target) {
  std::error_code unknown;
  const NamedFormat* named =
      format_by_name(fs::is_regular_file(target.parent_path(), unknown) ? target.parent_path() : target).first;
  return named != nullptr && named->second.draw ? &named->second : nullptr;
}

std::map<std::string, fs::path> targets_in(const fs::path& path) {
  const NamedFormat* named = format_by_name(path).first;
  return named != nullptr && named->second.targets ? named->second.targets(path) : std::map<std::string, fs::path>();
}

std::string advice_on_formats() {
  if (file_formats().has("dicom")) return "";
  return ". DICOM, OME-Zarr and annotations need the command that the Python package brings: install "
         "tapeline[formats], as docs/installation.md says";
}

std::string result_extension(const Image& result) {
  const FileFormat& format = file_formats().at(result.source.format);
  return format.result_extension ? format.result_extension(result) : format.write ? format.extensions.at(0) : ".tif";
}

std::string image_stem(const fs::path& file) {
  const std::string name = file.filename().string(), extension = format_by_name(file).second;
  return extension.empty() ? file.stem().string() : name.substr(0, name.size() - extension.size());
}

}  // namespace tapeline
