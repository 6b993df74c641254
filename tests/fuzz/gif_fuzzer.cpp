#include <tapeline/error.h>

#include <cstdlib>

#include "train/imaging/images/formats.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const tapeline::Image image =
        tapeline::images::decode_gif("GIF89a" + std::string(reinterpret_cast<const char*>(data), size));
    if (std::ssize(image.values) != image.pixels() || image.palette.size() != 256) std::abort();
  } catch (const tapeline::InputError&) {
    return 0;
  }
  return 0;
}
