#include <cmath>
#include <fstream>

#include "framework/base/check.h"
#include "framework/base/files.h"
#include "framework/base/text.h"
#include "train/images/formats.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// In lower case; empty if it is not an image's.
std::string image_extension(const fs::path& file) {
  const std::string name = lower_case(file.filename().string());
  for (const char* extension : {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".nii", ".nii.gz"}) {
    if (name.ends_with(extension)) return extension;
  }
  return "";
}

/// By content, since files often have the wrong extension.
Image decode(const fs::path& file, int dims) {
  std::string start(8, '\0');
  if (std::ifstream(file, std::ios::binary).read(start.data(), 8).gcount() == 0)
    fail<InputError>("is empty, or may not be read");
  if (start == "\x89PNG\r\n\x1a\n") return images::decode_png(read_file(file));
  if (start.starts_with("\xff\xd8")) return images::decode_jpeg_or_bmp(read_file(file), ImageFormat::Jpeg);
  if (start.starts_with("BM")) return images::decode_jpeg_or_bmp(read_file(file), ImageFormat::Bmp);
  if (start.starts_with("II") || start.starts_with("MM")) return images::read_tiff(file, dims);
  if (start == "version ") fail<InputError>("is a Git LFS pointer, not the image; run `git lfs pull`");
  return images::read_nifti(file);
}

void fit_dimensions(Image& image, int dims) {
  const bool picture = image.source.format != ImageFormat::Tiff && image.source.format != ImageFormat::Nifti;
  if (dims == 3 && picture) fail<InputError>("is a 2-D picture, but model.dims is 3");
  if (dims == 3) return;
  // A single NIfTI slice may lie across any axis.
  const int flat = std::ranges::find(image.size, 1) - image.size.begin();
  if (flat == 3 || (flat > 0 && image.source.format != ImageFormat::Nifti)) {
    fail<InputError>("is a volume of size {}, but model.dims is 2", to_string(image.size));
  }
  image.size.erase(flat);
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
  const int64_t pixels = image.pixels();
  image.channels = grey ? 1 : 3;
  image.values.resize(pixels * image.channels);
  for (int64_t i = pixels; i-- > 0;) {
    const auto color = image.palette[static_cast<size_t>(image.values[i])];
    std::copy_n(color.begin(), image.channels, &image.values[i * image.channels]);
  }
  image.palette.clear();
}

void check_finite(const Image& image) {
  if (image.type < SampleType::Float32) return;
  const auto bad = std::ranges::find_if(image.values, [](float value) { return !std::isfinite(value); });
  if (bad == image.values.end()) return;
  Shape position = image.size;
  int64_t rest = (bad - image.values.begin()) / image.channels;
  for (int axis = position.size(); axis-- > 0; rest /= image.size[axis]) position[axis] = rest % image.size[axis];
  fail<InputError>("the pixel at {} is not finite", to_string(position));
}

}  // namespace

Image read_image(const fs::path& file, const ReadOptions& options) {
  TAPELINE_CHECK(options.dims == 2 || options.dims == 3, "read_image: dims must be 2 or 3, not {}", options.dims);
  try {
    std::error_code error;
    if (!fs::is_regular_file(file, error))
      fail<InputError>("cannot be read: {}", error ? error.message() : "it is not a file");
    Image image = decode(file, options.dims);
    fit_dimensions(image, options.dims);
    resolve_palette(image, options.keep_palette);
    check_finite(image);
    if (image.source.geometry->turned && options.warnings != nullptr) {
      options.warnings->push_back(file.string() +
                                  ": turned upright by its EXIF orientation; masks and results are as viewers show it");
    }
    return image;
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", file.string(), error.what());
  }
}

void write_image(const fs::path& file, const Image& image) {
  TAPELINE_CHECK((image.size.size() == 2 || image.size.size() == 3) && !image.values.empty() &&
                     std::ssize(image.values) == image.pixels() * image.channels,
                 "write_image: {} values do not make an image of size {} with {} channels", image.values.size(),
                 to_string(image.size), image.channels);
  const std::string extension = image_extension(file);
  if (extension == ".png") return replace_file(file, encode_png(image));
  const bool nifti = extension.starts_with(".nii");
  TAPELINE_CHECK(nifti || extension.find(".tif") != std::string::npos,
                 "write_image: {} is not a PNG, TIFF or NIfTI name", file.string());
  replace_file_with(file, [&](const fs::path& temporary) {
    return nifti ? images::write_nifti(file, temporary, image, extension == ".nii.gz")
                 : images::write_tiff(file, temporary, image);
  });
}

std::string result_extension(const Image& result) {
  if (result.source.format == ImageFormat::Nifti) return result.source.gzipped ? ".nii.gz" : ".nii";
  return result.source.format != ImageFormat::Tiff && images::fits_png(result) ? ".png" : ".tif";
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
    if (name[0] != '.' && !image_extension(name).empty() && !entry->is_directory(not_a_folder))
      found.emplace_back(image_stem(name), name);
  }
  if (error) fail<InputError>("{}: cannot be read as a folder: {}", folder.string(), error.message());
  std::ranges::sort(found);
  std::vector<fs::path> files;
  files.reserve(found.size());
  for (const auto& [stem, name] : found) files.push_back(folder / name);
  return files;
}

std::string images::geometry_mismatch(const Image& first, const Image& second) {
  const ImageGeometry &a = *first.source.geometry, &b = *second.source.geometry;
  if (!a.world || !b.world) {
    const bool moved = (a.world && a.orientation != Orientation()) || (b.world && b.orientation != Orientation());
    return moved ? "one is not stored as RAS, and the other does not say how it is oriented" : "";
  }
  // No corner may move by more than a tenth of a voxel.
  const Shape size = Placement(a.orientation, a.stored, 1).upright;
  double distance = 0, voxel = INFINITY;
  for (int i = 0; i < 4; ++i) {
    const auto &u = (*a.world)[i], &v = (*b.world)[i];
    distance += std::hypot(u[0] - v[0], u[1] - v[1], u[2] - v[2]) * (i == 0 ? 1 : static_cast<double>(size[i - 1] - 1));
    if (i > 0) voxel = std::min(voxel, std::hypot(u[0], u[1], u[2]));
  }
  return distance <= 0.1 * voxel
             ? ""
             : fmt::format("their origins, spacings or directions differ by up to {:.3g} voxels", distance / voxel);
}

}  // namespace tapeline
