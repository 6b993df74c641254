// PNG, JPEG and BMP. stb_image decodes the pixels; the headers are read here, because it expands palettes, ignores
// EXIF and checksums, and fills in what a truncated file lacks.
#include <stb_image.h>
#include <zlib.h>

#include <climits>

#include "framework/base/check.h"
#include "train/images/formats.h"

namespace tapeline::images {
namespace {

struct Header {
  int channels = 1;  ///< Without alpha.
  int bits = 8;
  /// What stb multiplies by, where the stored numbers are wanted.
  int widening = 1;
  int orientation = 1;
  std::vector<std::array<uint8_t, 3>> palette;
};

[[noreturn]] void fail_truncated() { fail<InputError>("is truncated"); }

void read_png_size(std::string_view data, size_t file_size, Header& header) {
  const int color_type = static_cast<int>(read_number(data, 9, 1));
  header.bits = static_cast<int>(read_number(data, 8, 1));
  header.channels = color_type == 2 || color_type == 6 ? 3 : 1;
  if (header.bits == 0 || header.bits > (color_type == 3 ? 8 : 16))
    fail<InputError>("is damaged: {} bits in a sample", header.bits);
  if (color_type == 3 || header.bits == 1) header.widening = 255 / ((1 << header.bits) - 1);
  check_claimed_size({read_number(data, 4, 4), read_number(data, 0, 4), header.channels}, header.bits,
                     8 * kDeflateRatio * file_size);
}

/// Leaves a file that stb decodes as grey indices if it has a palette.
Header prepare_png(std::string& bytes) {
  Header header;
  constexpr size_t kFirstChunk = 8, kColorType = 25;
  for (size_t at = kFirstChunk;;) {
    const size_t length = read_number(bytes, at, 4);
    if (bytes.size() < at + length + 12) fail_truncated();
    const std::string type = bytes.substr(at + 4, 4);
    const std::string_view data = std::string_view(bytes).substr(at + 8, length);
    const bool critical = (type[0] & 0x20) == 0;
    if (critical && crc32_z(0, reinterpret_cast<const Bytef*>(&bytes[at + 4]), length + 4) !=
                        read_number(bytes, at + 8 + length, 4)) {
      fail<InputError>("is damaged: the checksum of the chunk at byte {} is wrong", at);
    }
    if ((type == "IHDR" && length == 13) != (at == kFirstChunk))
      fail<InputError>("is damaged: it does not start with its one IHDR chunk");
    if (type == "IEND") break;
    if (type == "IHDR") read_png_size(data, bytes.size(), header);
    if (type == "eXIf") header.orientation = exif_orientation(data);
    if (type == "PLTE" && bytes[kColorType] == 3) {
      header.palette.resize(std::min<size_t>(length / 3, 256));
      for (size_t i = 0; i < header.palette.size() * 3; ++i) header.palette[i / 3][i % 3] = data[i];
    }
    if (type == "PLTE" || type == "tRNS") bytes.replace(at + 4, 4, "skIp");
    at += length + 12;
  }
  if (bytes[kColorType] == 3) {
    if (header.palette.empty()) fail<InputError>("is damaged: its palette is missing");
    bytes[kColorType] = 0;
  }
  return header;
}

Header prepare_jpeg(std::string_view bytes) {
  constexpr uint32_t kApp1 = 0xe1, kStartOfScan = 0xda;
  Header header;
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
Header prepare_bmp(std::string& bytes) {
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

  Header header;
  for (size_t at = palette_at; at + 4 <= pixels_at && header.palette.size() < size_t{1} << bits; at += 4) {
    const auto byte = [&](int i) { return static_cast<uint8_t>(bytes[at + i]); };
    header.palette.push_back({byte(2), byte(1), byte(0)});
    bytes.replace(at, 3, 3, static_cast<char>(header.palette.size() - 1));
  }
  if (header.palette.empty()) fail<InputError>("is damaged: its palette is missing");
  return header;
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

Image decode_picture(std::string bytes, ImageFormat format) {
  if (bytes.size() > INT_MAX) fail<InputError>("is larger than 2 GiB; save it as TIFF");
  const Header header = format == ImageFormat::Png    ? prepare_png(bytes)
                        : format == ImageFormat::Jpeg ? prepare_jpeg(bytes)
                                                      : prepare_bmp(bytes);
  const auto* data = reinterpret_cast<const stbi_uc*>(bytes.data());
  const int size = static_cast<int>(bytes.size());
  int width = 0, height = 0, stored_channels = 0;
  const std::unique_ptr<void, void (*)(void*)> pixels(
      header.bits == 16
          ? static_cast<void*>(stbi_load_16_from_memory(data, size, &width, &height, &stored_channels, header.channels))
          : stbi_load_from_memory(data, size, &width, &height, &stored_channels, header.channels),
      stbi_image_free);
  if (!pixels)
    fail<InputError>("cannot be decoded: {}", stbi_failure_reason() != nullptr ? stbi_failure_reason() : "damaged");
  std::string().swap(bytes);

  const ImageGeometry geometry{Orientation::from_exif(header.orientation), {1, height, width}, header.orientation != 1};
  const Placement place(geometry.orientation, geometry.stored, header.channels);
  const Encoding encoding{.bits = std::max(header.bits, 8)};
  Image image{place.upright,
              header.channels,
              std::vector<float>(geometry.stored.product() * header.channels),
              header.bits == 1 && header.palette.empty() ? SampleType::Bit : encoding.type(),
              header.palette,
              {format, false, std::make_shared<ImageGeometry>(geometry)}};
  for (int64_t row = 0; row < height; ++row) {
    for (int64_t c = 0; c < image.channels; ++c) {
      load_samples(encoding, pixels.get(), row * width * image.channels + c, image.channels,
                   &image.values[place.at(0, row) + c], place.stride[2], width);
    }
  }
  if (header.widening != 1) {
    for (float& value : image.values) value /= static_cast<float>(header.widening);
  }
  return image;
}

}  // namespace tapeline::images
