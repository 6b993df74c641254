// The headers that are text: NRRD's, MetaImage's, and the descriptions of ImageJ, OME and tifffile in a TIFF file.
#include <sys/mman.h>
#include <tapeline/error.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "train/imaging/images/tiff.h"

namespace {

using namespace tapeline;

const std::filesystem::path kFile = "/proc/self/fd/" + std::to_string(memfd_create("image", 0));

constexpr std::array<std::string_view, 6> kValid = {
    "NRRD0004\ntype: uchar\ndimension: 4\nsizes: 2 3 2 2\nkinds: list domain domain domain\nspace: LPS\n"
    "space directions: none (1,0,0) (0,2,0) (0,0,3)\nspace origin: (1,2,3)\nencoding: raw\nbyte skip: 0\n"
    "Segment0_ID:=a\nSegment0_Layer:=1\nSegment0_LabelValue:=49\n\n012345678901234567890123",
    "NRRD0004\ntype: short\ndimension: 2\nsizes: 3 2\nspacings: 1 2\nunits: \"mm\" \"mm\"\nline skip: 0\nencoding: "
    "text\n\n1 2 3 4 5 6\n",
    "ObjectType = Image\nNDims = 3\nDimSize = 3 2 2\nElementNumberOfChannels = 1\nElementSpacing = 1 2 3\nOffset = 1 2 "
    "3\n"
    "TransformMatrix = 1 0 0 0 1 0 0 0 1\nCompressedData = False\nHeaderSize = 0\nElementType = MET_SHORT\n"
    "ElementDataFile = LOCAL\n012345678901234567890123",
    "ImageJ=1.5\nimages=6\nchannels=2\nslices=3\nframes=1\nunit=um\nzunit=nm\nspacing=2\nxorigin=3\n",
    R"(<OME UUID="a"><Image><Pixels DimensionOrder="XYZCT" SizeC="2" SizeZ="3" SizeT="1" PhysicalSizeX="1" )"
    R"(PhysicalSizeY="2"><TiffData IFD="0" FirstZ="0" PlaneCount="6"><UUID>a</UUID></TiffData></Pixels></Image></OME>)",
    R"({"shape": [3, 2, 2, 3], "axes": "ZCYX"})"};
constexpr size_t kFirstDescription = 3;

void write_tiff(const std::string& description, int pages) {
  const images::TiffFile tiff = images::open_tiff(kFile, "w");
  TIFFSetField(tiff.get(), TIFFTAG_IMAGEDESCRIPTION, description.c_str());
  for (std::array<char, 6> pixels{}; pages-- > 0; TIFFWriteDirectory(tiff.get())) {
    TIFFSetField(tiff.get(), TIFFTAG_IMAGELENGTH, 2);
    TIFFSetField(tiff.get(), TIFFTAG_IMAGEWIDTH, 3);
    TIFFSetField(tiff.get(), TIFFTAG_BITSPERSAMPLE, 8);
    TIFFWriteEncodedStrip(tiff.get(), 0, pixels.data(), pixels.size());
  }
}

}  // namespace

/// teem loses a few bytes for each header that fails its last check.
extern "C" const char* __lsan_default_suppressions() { return "leak:libteem\n"; }

/// Two bytes choose a valid header and how it is read, and two a part of it, whose place the rest of the input takes.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 4) return 0;
  const std::string_view change(reinterpret_cast<const char*>(data) + 4, size - 4);
  std::string text(kValid[data[0] % kValid.size()]);
  text.replace(data[2] * text.size() / 256, data[3], change);
  if (data[0] % kValid.size() >= kFirstDescription) {
    write_tiff(text, (data[1] & 4) != 0 ? 1 : 6);
  } else if (change.find('/') == std::string_view::npos) {  // No data file elsewhere is named.
    std::ofstream(kFile, std::ios::binary) << text;
  } else {
    return 0;
  }
  Reading reading{{2 + (data[1] & 1)}};
  reading.stacks = (data[1] & 2) != 0;
  reading.channels = data[1] >> 5;
  try {
    const Image image = read_image_as(kFile, reading);
    if (std::ssize(image.values) != image.pixels() * image.channels || !grid_mismatch(image, image).empty())
      std::abort();
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
