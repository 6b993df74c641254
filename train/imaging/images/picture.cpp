// JPEG and BMP. stb_image decodes the pixels; the headers are read here, because it expands palettes, ignores EXIF,
// and fills in what a truncated file lacks.
#include <stb_image.h>
#include <tapeline/check.h>
#include <tapeline/files.h>

#include <climits>

#include "train/imaging/images/formats.h"

namespace tapeline::images {
namespace {

[[noreturn]] void fail_truncated() { fail<InputError>("is truncated"); }

Picture prepare_jpeg(std::string_view bytes) {
  constexpr uint32_t kApp1 = 0xe1, kStartOfScan = 0xda;
  Picture header;
  for (size_t at = 2;;) {
    at = bytes.find_first_not_of('\xff', bytes.find('\xff', at));
    if (at == std::string_view::npos || at + 3 > bytes.size()) fail_truncated();
    const uint32_t marker = read_number(bytes, at, 1), length = read_number(bytes, at + 1, 2);
    const std::string_view data = bytes.substr(at + 3, std::max(length, 2U) - 2);
    if (marker == kStartOfScan) {
      if (bytes.find("\xff\xd9", at) == std::string_view::npos) fail_truncated();
      return header;
    }
    if (marker == kApp1 && data.starts_with("Exif")) header.orientation = exif_orientation(data);
    if (marker >= 0xc0 && marker <= 0xc2) {
      header.channels = read_number(data, 5, 1) >= 3 ? 3 : 1;
      const int64_t height = read_number(data, 1, 2), width = read_number(data, 3, 2);
      // Above any camera's. stb would make up the pixels of a header that lies, however many.
      if (height * width > 1 << 28)
        fail<InputError>("its header claims {} x {} pixels, and the limit for JPEG is 2^28", height, width);
      // Each block of 64 pixels takes at least a bit, and two unless the file is progressive.
      check_claimed_size({height, width}, marker == 0xc2 ? 1 : 2, 64.0 * 8 * bytes.size());
    }
    at += 1 + length;
  }
}

/// Leaves a palette in which each index is its own colour.
Picture prepare_bmp(std::string& bytes) {
  const auto number = [&](size_t offset, int size) { return read_number(bytes, offset, size, false); };
  const size_t pixels_at = number(10, 4), palette_at = 14 + size_t{number(14, 4)};
  if (palette_at < 14 + 40) fail<InputError>("is damaged, or a BMP of the OS/2 kind, which is not supported");
  if (number(30, 4) != 0 && number(30, 4) != 3)
    fail<InputError>("is a compressed BMP, which is not supported; save it as PNG");
  const int64_t width = static_cast<int32_t>(number(18, 4)),
                height = std::abs(int64_t{static_cast<int32_t>(number(22, 4))});
  const int bits = static_cast<int>(number(28, 2));
  check_claimed_size({height, width}, std::max(bits, 1), 8.0 * bytes.size());
  if (pixels_at + (height - 1) * ((width * bits + 31) / 32 * 4) + (width * bits + 7) / 8 > bytes.size())
    fail_truncated();
  if (bits > 8) return {.channels = 3};

  Picture header;
  for (size_t at = palette_at; at + 4 <= pixels_at && header.palette.size() < size_t{1} << bits; at += 4) {
    const auto byte = [&](int i) { return static_cast<uint8_t>(bytes[at + i]); };
    header.palette.push_back({byte(2), byte(1), byte(0)});
    bytes.replace(at, 3, 3, static_cast<char>(header.palette.size() - 1));
  }
  if (header.palette.empty()) fail<InputError>("is damaged: its palette is missing");
  return header;
}

/// Frees the bytes as soon as it can.
Image decode_with_stb(std::string& bytes, Picture picture) {
  if (bytes.size() > INT_MAX) fail<InputError>("is larger than 2 GiB; save it as TIFF");
  int width = 0, height = 0, stored_channels = 0;
  const std::unique_ptr<void, void (*)(void*)> pixels(
      stbi_load_from_memory(reinterpret_cast<const stbi_uc*>(bytes.data()), static_cast<int>(bytes.size()), &width,
                            &height, &stored_channels, picture.channels),
      stbi_image_free);
  if (!pixels)
    fail<InputError>("cannot be decoded: {}", stbi_failure_reason() != nullptr ? stbi_failure_reason() : "damaged");
  std::string().swap(bytes);
  std::tie(picture.height, picture.width) = std::pair(height, width);
  return picture.image(pixels.get());
}

}  // namespace

int exif_orientation(std::string_view exif) {
  constexpr uint32_t kOrientationTag = 0x112, kShort = 3, kLong = 4;
  if (exif.starts_with("Exif")) exif.remove_prefix(std::min<size_t>(6, exif.size()));
  const bool big_endian = exif.starts_with("MM");
  if (!big_endian && !exif.starts_with("II")) return 1;
  const auto number = [&](size_t offset, int size) { return read_number(exif, offset, size, big_endian); };
  const size_t directory = number(4, 4), end = directory + 2 + 12 * size_t{number(directory, 2)};
  for (size_t entry = directory + 2; entry < std::min(end, exif.size()); entry += 12) {
    const uint32_t type = number(entry + 2, 2), value = number(entry + 8, type == kLong ? 4 : 2);
    if (number(entry, 2) == kOrientationTag && (type == kShort || type == kLong) && value >= 1 && value <= 8)
      return static_cast<int>(value);
  }
  return 1;
}

Image Picture::image(const void* rows, bool keep_alpha) const {
  ImageGeometry geometry{Orientation::from_exif(orientation), {1, height, width}, orientation != 1};
  geometry.kind = ImageGeometry::Picture;
  if (has_alpha && keep_alpha) geometry.alpha = channels - 1;
  const int64_t kept = channels - (has_alpha && !keep_alpha ? 1 : 0), row_bytes = (width * channels * bits + 7) / 8;
  const Placement place(geometry.orientation, geometry.stored, kept);
  const Encoding encoding{.bits = bits};
  Image image{place.upright,   kept,    std::vector<float>(height * width * kept),
              encoding.type(), palette, {.geometry = std::make_shared<ImageGeometry>(geometry)}};
  for (int64_t row = 0; row < height; ++row) {
    for (int64_t c = 0; c < kept; ++c) {
      load_samples(encoding, static_cast<const char*>(rows) + row * row_bytes, c, channels,
                   &image.values[place.at(0, row) + c], place.stride[2], width);
    }
  }
  return image;
}

Image decode_jpeg(std::string bytes) { return decode_with_stb(bytes, prepare_jpeg(bytes)); }

FileFormat jpeg_format() {
  const auto read = [](const std::filesystem::path& file, const Reading&) { return decode_jpeg(read_file(file)); };
  return {{".jpg", ".jpeg"}, read, {}, {"\xff\xd8"}, picture_extension};
}

FileFormat bmp_format() {
  const auto read = [](const std::filesystem::path& file, const Reading&) {
    std::string bytes = read_file(file);
    return decode_with_stb(bytes, prepare_bmp(bytes));
  };
  return {{".bmp"}, read, {}, {"BM"}, picture_extension};
}

}  // namespace tapeline::images
