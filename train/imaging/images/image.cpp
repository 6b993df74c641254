#include <tapeline/check.h>
#include <tapeline/files.h>
#include <tapeline/text.h>

#include <cmath>
#include <fstream>

#include "train/imaging/images/formats.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// In lower case; empty if it is not an image's.
std::string image_extension(const fs::path& file) {
  const std::string name = lower_case(file.filename().string());
  for (const char* extension : {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".nii", ".nii.gz", ".nrrd",
                                ".nhdr", ".mha", ".mhd"}) {
    if (name.ends_with(extension)) return extension;
  }
  return "";
}

/// By content, since files often have the wrong extension.
Image decode(const fs::path& file, const Reading& reading) {
  std::string start(8, '\0');
  if (std::ifstream(file, std::ios::binary).read(start.data(), 8).gcount() == 0)
    fail<InputError>("is empty, or may not be read");
  if (start == "\x89PNG\r\n\x1a\n") return images::decode_png(read_file(file), reading.keep_alpha && !reading.format_1);
  if (start.starts_with("\xff\xd8")) return images::decode_jpeg_or_bmp(read_file(file), ImageFormat::Jpeg);
  if (start.starts_with("BM")) return images::decode_jpeg_or_bmp(read_file(file), ImageFormat::Bmp);
  if (start.starts_with("GIF8")) return images::decode_gif(read_file(file));
  if (start.starts_with("II") || start.starts_with("MM")) return images::read_tiff(file, reading);
  if (start.starts_with("NRRD")) return images::read_nrrd(file, reading);
  if (start == "version ") fail<InputError>("is a Git LFS pointer, not the image; run `git lfs pull`");
  // MetaImage has no fixed start.
  if (start == "ObjectTy" || image_extension(file).starts_with(".mh")) return images::read_metaimage(file, reading);
  return images::read_nifti(file, reading);
}

void fit_dimensions(Image& image, ImageGeometry& geometry, const Reading& reading) {
  const bool volume_format = images::is_volume_format(image.source.format);
  if (reading.dims == 3) {
    if (!volume_format && image.source.format != ImageFormat::Tiff)
      fail<InputError>("is a 2-D picture, but model.dims is 3");
    return;
  }
  // A single slice of a scan may lie across any axis.
  Shape size = images::Placement(geometry.orientation, geometry.stored, 1).upright;
  const int flat = std::ranges::find(size, 1) - size.begin();
  if (flat == 0 || (flat < 3 && volume_format)) {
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
void drop_alpha(Image& image, ImageGeometry& geometry, const Reading& reading, std::vector<std::string>& warnings) {
  if (!geometry.alpha) return;
  const int64_t alpha = *geometry.alpha, count = std::ssize(image.values);
  if (reading.keep_alpha && image.palette.empty() && alpha == image.channels - 1) return;
  float highest = 0;
  for (int64_t i = alpha; i < count; i += image.channels) highest = std::max(highest, image.values[i]);
  int64_t shaded = 0;
  for (int64_t i = alpha; i < count; i += image.channels)
    shaded += image.values[i] != 0 && image.values[i] != highest ? 1 : 0;
  if (10 * shaded > image.pixels()) {
    warnings.push_back(fmt::format(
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

void resolve_palette(Image& image, bool keep) {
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

void choose_nodata(Image& image, const Reading& reading) {
  if (!reading.file_nodata || reading.format_1) image.nodata.reset();
  if (reading.nodata) image.nodata = static_cast<float>(*reading.nodata);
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

}  // namespace

void interpret_values(Image& image, const Reading& reading) {
  // GIF encoders number the colours as they like, so its indices mean nothing.
  resolve_palette(image, reading.keep_palette && image.source.format != ImageFormat::Gif);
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
  image.source = {.format = ImageFormat::Tiff, .geometry = std::make_shared<ImageGeometry>(std::move(geometry))};
}

Image read_image(const fs::path& file, const ReadOptions& options) { return read_image_as(file, {options}); }

Image read_image_as(const fs::path& file, const Reading& reading) {
  TAPELINE_CHECK(reading.dims == 2 || reading.dims == 3, "read_image: dims must be 2 or 3, not {}", reading.dims);
  try {
    std::error_code error;
    if (!fs::is_regular_file(file, error))
      fail<InputError>("cannot be read: {}", error ? error.message() : "it is not a file");
    std::vector<std::string> warnings;
    Reading own = reading;
    own.warnings = &warnings;
    Image image = decode(file, own);
    ImageGeometry geometry = *image.source.geometry;
    fit_dimensions(image, geometry, reading);
    drop_alpha(image, geometry, reading, warnings);
    interpret_values(image, reading);
    if (geometry.turned)
      warnings.emplace_back("turned upright by its EXIF orientation; masks and results are as viewers show it");
    for (const std::string& warning : warnings) {
      if (reading.warnings != nullptr) reading.warnings->push_back(file.string() + ": " + warning);
    }
    image.source.geometry = std::make_shared<ImageGeometry>(std::move(geometry));
    return image;
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", file.string(), error.what());
  }
}

void write_image(const fs::path& file, const Image& image) { write_signed_image(file, image, ""); }

void write_signed_image(const fs::path& file, const Image& image, const std::string& signature) {
  TAPELINE_CHECK((image.size.size() == 2 || image.size.size() == 3) && !image.values.empty() &&
                     std::ssize(image.values) == image.pixels() * image.channels,
                 "write_image: {} values do not make an image of size {} with {} channels", image.values.size(),
                 to_string(image.size), image.channels);
  const std::string extension = image_extension(file);
  if (extension == ".png") return replace_file(file, images::encode_signed_png(image, signature));
  if (extension.starts_with(".mh")) return images::write_metaimage({file, {}, extension, signature}, image);
  const auto write = extension.starts_with(".tif")   ? images::write_tiff
                     : extension.starts_with(".nii") ? images::write_nifti
                     : extension == ".nrrd"          ? images::write_nrrd
                                                     : nullptr;
  TAPELINE_CHECK(write != nullptr, "write_image: {} is not a PNG, TIFF, NIfTI, NRRD or MetaImage name", file.string());
  replace_file_with(file, [&](const fs::path& temporary) { write({file, temporary, extension, signature}, image); });
}

std::string signature_of(const Image& image) { return image.source.geometry ? image.source.geometry->signature : ""; }

bool is_time_series(const Image& image) { return image.source.geometry && image.source.geometry->time_points > 1; }

bool is_image_name(const fs::path& file) { return !image_extension(file).empty(); }

bool images::is_volume_format(ImageFormat format) {
  return format == ImageFormat::Nifti || format == ImageFormat::Nrrd || format == ImageFormat::MetaImage;
}

std::string result_extension(const Image& result) {
  const ImageSource& source = result.source;
  if (source.format == ImageFormat::Nifti) return source.gzipped ? ".nii.gz" : ".nii";
  if (source.format == ImageFormat::Nrrd) return ".nrrd";
  if (source.format == ImageFormat::MetaImage) return source.geometry && source.geometry->detached ? ".mhd" : ".mha";
  return source.format != ImageFormat::Tiff && images::fits_png(result) ? ".png" : ".tif";
}

std::string image_stem(const fs::path& file) {
  const std::string name = file.filename().string(), extension = image_extension(file);
  return extension.empty() ? file.stem().string() : name.substr(0, name.size() - extension.size());
}

std::vector<fs::path> list_images(const fs::path& folder) {
  std::vector<std::pair<std::string, std::string>> found;
  std::error_code error, not_a_folder;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (name[0] != '.' && is_image_name(name) && !entry->is_directory(not_a_folder))
      found.emplace_back(image_stem(name), name);
  }
  if (error) fail<InputError>("{}: cannot be read as a folder: {}", folder.string(), error.message());
  std::ranges::sort(found);
  std::vector<fs::path> files;
  files.reserve(found.size());
  for (const auto& [stem, name] : found) files.push_back(folder / name);
  return files;
}

}  // namespace tapeline
