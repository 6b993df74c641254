#include <tapeline/error.h>

#include <cstdlib>

#include "train/imaging/images/formats.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  const int orientation = tapeline::images::exif_orientation(bytes);
  if (orientation < 1 || orientation > 8) std::abort();
  try {
    // With no end marker, the walk over a JPEG's segments runs, and the decoder does not.
    if (bytes.find("\xff\xd9") == std::string_view::npos)
      tapeline::images::decode_jpeg("\xff\xd8" + std::string(bytes));
  } catch (const tapeline::InputError&) {
    return 0;
  }
  return 0;
}
