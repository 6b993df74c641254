// stb_image_write has neither palettes nor 1 or 16 bits.
#include <zlib.h>

#include <bit>

#include "framework/base/check.h"
#include "train/images/formats.h"

namespace tapeline {
namespace {

std::string big_endian(uint64_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16), static_cast<char>(value >> 8),
          static_cast<char>(value)};
}

void add_chunk(std::string& png, const char* type, std::string_view data) {
  const std::string body = type + std::string(data);
  png +=
      big_endian(data.size()) + body + big_endian(crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

/// A row's samples as PNG stores them, after a byte for the filter.
void pack_row(const Image& image, int64_t y, std::vector<uint8_t>& row) {
  const int64_t count = image.size[1] * image.channels;
  row.resize(1 + count * (image.type == SampleType::UInt16 ? 2 : 1));
  uint8_t* samples = row.data() + 1;
  images::store_samples(image.type, &image.values[y * count], 1, samples, 1, count);
  if (image.type == SampleType::UInt16 && std::endian::native == std::endian::little) {
    for (int64_t i = 0; i < count; ++i) std::swap(samples[2 * i], samples[2 * i + 1]);
  }
  if (image.type != SampleType::Bit) return;
  for (int64_t i = 0; i < count; ++i) samples[i / 8] = (i % 8 == 0 ? 0 : samples[i / 8]) | samples[i] << (7 - i % 8);
  row.resize(1 + (count + 7) / 8);
}

}  // namespace

bool images::fits_png(const Image& image) {
  const bool colour_type = image.type == SampleType::UInt8 || image.type == SampleType::UInt16;
  return image.size.size() == 2 && (colour_type ? image.channels == 1 || image.channels == 3
                                                : image.type == SampleType::Bit && image.channels == 1);
}

std::string encode_png(const Image& image) {
  TAPELINE_CHECK(
      images::fits_png(image) && image.pixels() > 0 && std::ssize(image.values) == image.pixels() * image.channels,
      "encode_png: PNG holds 2-D images with 1 or 3 channels of 8 or 16 unsigned bits");
  const bool indexed = !image.palette.empty() && image.type == SampleType::UInt8 && image.channels == 1;
  const char bits = static_cast<char>(images::Encoding::of(image.type).bits);
  const char color_type = indexed ? '\3' : image.channels == 3 ? '\2' : '\0';
  std::string png = "\x89PNG\r\n\x1a\n";
  add_chunk(png, "IHDR",
            big_endian(image.size[1]) + big_endian(image.size[0]) + std::string{bits, color_type, 0, 0, 0});
  if (indexed)
    add_chunk(png, "PLTE",
              {reinterpret_cast<const char*>(image.palette.data()), 3 * std::min<size_t>(image.palette.size(), 256)});

  z_stream stream{};
  // Rows' differences are runs in a mask and noise in a photo: a search for longer matches would find little.
  if (deflateInit2(&stream, 1, Z_DEFLATED, MAX_WBITS, 8, Z_RLE) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_streamp)> closer(&stream, deflateEnd);
  std::string packed(1 << 16, 0);
  const auto flush = [&] {
    if (stream.next_out != nullptr)
      add_chunk(png, "IDAT", std::string_view(packed).substr(0, packed.size() - stream.avail_out));
    stream.next_out = reinterpret_cast<Bytef*>(packed.data());
    stream.avail_out = packed.size();
  };
  std::vector<uint8_t> row, above;
  for (int64_t y = 0; y < image.size[0]; ++y) {
    pack_row(image, y, row);
    above.resize(row.size());
    row[0] = 2;  // The filter that stores differences from the row above.
    for (size_t i = 1; i < row.size(); ++i) above[i] += row[i] -= above[i];
    stream.next_in = row.data();
    stream.avail_in = row.size();
    do {
      if (stream.avail_out == 0) flush();
    } while (deflate(&stream, y + 1 == image.size[0] ? Z_FINISH : Z_NO_FLUSH) == Z_OK && stream.avail_out == 0);
  }
  flush();
  add_chunk(png, "IEND", "");
  return png;
}

}  // namespace tapeline
