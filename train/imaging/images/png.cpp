// PNG, through libspng.
#include <spng.h>
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <zlib.h>

#include <ostream>

#include "train/imaging/images/formats.h"

namespace tapeline {
namespace {

using Context = std::unique_ptr<spng_ctx, void (*)(spng_ctx*)>;

void check_read(int error) {
  if (error != SPNG_OK) fail<InputError>("is truncated or damaged: {}", spng_strerror(error));
}

void check(int error) { TAPELINE_CHECK(error == SPNG_OK || error == SPNG_EOI, "encode_png: {}", spng_strerror(error)); }

/// Makes the pixels without data transparent, which is how GDAL marks them in a PNG file too.
std::optional<spng_trns> transparency(const Image& image, int bits, uint32_t palette_size) {
  const float nodata = image.nodata.value_or(-1);
  if (!(nodata >= 0 && nodata < static_cast<float>(palette_size > 0 ? palette_size : 1U << bits))) return std::nullopt;
  const auto value = static_cast<uint16_t>(nodata);
  spng_trns chunk{value, value, value, value};
  if (palette_size > 0) {
    chunk.n_type3_entries = value + 1;
    std::fill_n(chunk.type3_alpha, value, 255);
  }
  return chunk;
}

bool fits_png(const Image& image) {
  const bool colour_type = image.type == SampleType::UInt8 || image.type == SampleType::UInt16;
  return image.size.size() == 2 && (colour_type ? image.channels == 1 || image.channels == 3
                                                : image.type == SampleType::Bit && image.channels == 1);
}

}  // namespace

Image images::decode_png(std::string_view bytes, bool keep_alpha) {
  const Context png(spng_ctx_new(SPNG_CTX_IGNORE_ADLER32), spng_ctx_free);  // The chunks have checksums too.
  spng_ihdr header{};
  check_read(spng_set_png_buffer(png.get(), bytes.data(), bytes.size()));
  check_read(spng_get_ihdr(png.get(), &header));
  const bool indexed = header.color_type == SPNG_COLOR_TYPE_INDEXED;
  const bool has_alpha = header.color_type >= SPNG_COLOR_TYPE_GRAYSCALE_ALPHA;
  const int colors = !indexed && (header.color_type & SPNG_COLOR_TYPE_TRUECOLOR) != 0 ? 3 : 1;
  Picture picture{header.height, header.width, colors + (has_alpha ? 1 : 0), has_alpha, header.bit_depth};
  check_claimed_size({picture.height, picture.width, picture.channels}, picture.bits, 8 * kDeflateRatio * bytes.size());
  size_t size = 0;
  check_read(spng_decoded_image_size(png.get(), SPNG_FMT_PNG, &size));
  const std::unique_ptr<void, void (*)(void*)> rows(std::calloc(size, 1), std::free);
  check_read(spng_decode_image(png.get(), rows.get(), size, SPNG_FMT_PNG, 0));
  check_read(spng_decode_chunks(png.get()));
  if (bytes.size() - bytes.rfind("IEND") < 8) fail<InputError>("is truncated");  // libspng stops before the checksum.
  if (spng_exif exif{}; spng_get_exif(png.get(), &exif) == SPNG_OK)
    picture.orientation = exif_orientation({exif.data, exif.length});
  spng_plte palette{};
  if (indexed && spng_get_plte(png.get(), &palette) != SPNG_OK) fail<InputError>("is damaged: its palette is missing");
  for (const spng_plte_entry& entry : std::span(palette.entries, palette.n_entries))
    picture.palette.push_back({entry.red, entry.green, entry.blue});
  Image image = picture.image(rows.get(), keep_alpha);
  if (!indexed && (picture.bits == 2 || picture.bits == 4)) {
    for (float& value : image.values) value *= picture.bits == 2 ? 85 : 17;
  }
  return image;
}

std::string encode_png(const Image& image) {
  TAPELINE_CHECK(fits_png(image) && image.pixels() > 0 && std::ssize(image.values) == image.pixels() * image.channels,
                 "encode_png: PNG holds 2-D images with 1 or 3 channels of 8 or 16 unsigned bits");
  const Context png(spng_ctx_new(SPNG_CTX_ENCODER), spng_ctx_free);
  const bool indexed = !image.palette.empty() && image.type == SampleType::UInt8 && image.channels == 1;
  spng_ihdr header{static_cast<uint32_t>(image.size[1]), static_cast<uint32_t>(image.size[0]),
                   static_cast<uint8_t>(images::Encoding::of(image.type).bits)};
  if (indexed || image.channels == 3) header.color_type = indexed ? SPNG_COLOR_TYPE_INDEXED : SPNG_COLOR_TYPE_TRUECOLOR;
  check(spng_set_ihdr(png.get(), &header));
  spng_plte palette{static_cast<uint32_t>(std::min<size_t>(image.palette.size(), 256))};
  for (uint32_t i = 0; i < palette.n_entries; ++i)
    palette.entries[i] = {image.palette[i][0], image.palette[i][1], image.palette[i][2]};
  if (indexed) check(spng_set_plte(png.get(), &palette));
  if (std::optional<spng_trns> chunk = transparency(image, header.bit_depth, indexed ? palette.n_entries : 0))
    check(spng_set_trns(png.get(), &*chunk));

  // Rows' differences are runs in a mask and noise in a photo: a search for longer matches would find little.
  check(spng_set_option(png.get(), SPNG_FILTER_CHOICE, SPNG_FILTER_CHOICE_UP));
  check(spng_set_option(png.get(), SPNG_IMG_COMPRESSION_STRATEGY, Z_RLE));
  check(spng_set_option(png.get(), SPNG_ENCODE_TO_BUFFER, 1));
  check(spng_encode_image(png.get(), nullptr, 0, SPNG_FMT_PNG, SPNG_ENCODE_PROGRESSIVE | SPNG_ENCODE_FINALIZE));
  const int64_t count = image.size[1] * image.channels;
  std::vector<uint8_t> row(2 * count);
  for (int64_t y = 0; y < image.size[0]; ++y) {
    images::store_samples(image.type, &image.values[y * count], 1, row.data(), 1, count);
    for (int64_t i = 0; image.type == SampleType::Bit && i < count; ++i)
      row[i / 8] = (i % 8 == 0 ? 0 : row[i / 8]) | row[i] << (7 - i % 8);
    check(spng_encode_row(png.get(), row.data(), row.size()));
  }
  size_t size = 0;
  int error = SPNG_OK;
  const std::unique_ptr<void, void (*)(void*)> bytes(spng_get_png_buffer(png.get(), &size, &error), std::free);
  check(error);
  return {static_cast<const char*>(bytes.get()), size};
}

std::string images::picture_extension(const Image& result) { return fits_png(result) ? ".png" : ".tif"; }

FileFormat images::png_format() {
  const auto read = [](const std::filesystem::path& file, const Reading& reading) {
    return decode_png(read_file(file), reading.keep_alpha && !reading.as_stored);
  };
  const auto write = [](const std::filesystem::path& file, const Image& image) {
    write_stream(file, [&](std::ostream& stream) { stream << encode_png(image); });
  };
  return {{".png"}, read, write, {"\x89PNG\r\n\x1a\n"}, picture_extension};
}

}  // namespace tapeline
