#include <tapeline/error.h>
#include <zlib.h>

#include <cstdlib>

#include "train/imaging/images/formats.h"

namespace {

void decode(const std::string& png) {
  try {
    const tapeline::Image image = tapeline::images::decode_png(png);
    if (std::ssize(image.values) != image.pixels() * image.channels || image.palette.size() > 256) std::abort();
  } catch (const tapeline::InputError&) {
    return;
  }
}

std::string with_right_checksums(std::string png) {
  for (size_t at = 8, length = 0; at + 12 + (length = tapeline::images::read_number(png, at, 4)) <= png.size();
       at += length + 12) {
    const uLong sum = crc32_z(0, reinterpret_cast<const Bytef*>(&png[at + 4]), length + 4);
    for (int i = 0; i < 4; ++i) png[at + 8 + length + i] = static_cast<char>(sum >> (24 - 8 * i));
  }
  return png;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::string valid = tapeline::encode_png(
      {{2, 3}, 1, {0, 1, 2, 2, 1, 0}, tapeline::SampleType::UInt8, {{1, 2, 3}, {4, 5, 6}, {7, 8, 9}}});
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  // The input as further chunks of a valid palette file, and as changes to its bytes.
  decode(with_right_checksums(std::string(valid).insert(33, bytes)));
  std::string changed = valid;
  for (size_t i = 0; i + 1 < std::min<size_t>(size, 12); i += 2)
    changed[8 + data[i] % (valid.size() - 8)] = bytes[i + 1];
  decode(with_right_checksums(changed));
  return 0;
}
