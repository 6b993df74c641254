#include <charconv>
#include <cstdio>
#include <mutex>

#include "framework/base/check.h"
#include "train/images/tiff.h"

namespace tapeline::images {
namespace {

constexpr int kMaxPages = 65535;

template <class T>
T field(TIFF* tiff, uint32_t tag, T value = {}) {
  TIFFGetField(tiff, tag, &value);
  return value;
}

[[noreturn]] void fail_to_decode() { fail<InputError>("is truncated or damaged: {}", last_tiff_error()); }

struct Page {
  explicit Page(TIFF* tiff)
      : height(field<uint32_t>(tiff, TIFFTAG_IMAGELENGTH)),
        width(field<uint32_t>(tiff, TIFFTAG_IMAGEWIDTH)),
        samples(field<uint16_t>(tiff, TIFFTAG_SAMPLESPERPIXEL, 1)),
        bits(field<uint16_t>(tiff, TIFFTAG_BITSPERSAMPLE, 1)),
        format(field<uint16_t>(tiff, TIFFTAG_SAMPLEFORMAT, SAMPLEFORMAT_UINT)) {}

  Encoding encoding() const {
    const Encoding result{format == SAMPLEFORMAT_IEEEFP ? Encoding::Real
                          : format == SAMPLEFORMAT_INT  ? Encoding::Signed
                                                        : Encoding::Unsigned,
                          bits};
    if (format > SAMPLEFORMAT_VOID || !result.is_supported())
      fail<InputError>("has {}-bit samples of TIFF format {}, which are not supported", bits, format);
    return result;
  }
  bool operator==(const Page&) const = default;

  int64_t height, width, samples;
  int bits, format;
};

/// The offsets of the pages that are not thumbnails or transparency masks.
std::vector<uint64_t> find_pages(TIFF* tiff) {
  std::vector<uint64_t> offsets;
  std::optional<Page> first;
  for (int number = 1;; ++number) {
    if ((field<uint32_t>(tiff, TIFFTAG_SUBFILETYPE) & (FILETYPE_REDUCEDIMAGE | FILETYPE_MASK)) == 0) {
      const Page page(tiff);
      if (!first) first = page;
      if (page != *first) {
        fail<InputError>(
            "its pages differ: the first is {} x {} x {} of {} bits, and page {} is {} x {} x {} of {} bits",
            first->height, first->width, first->samples, first->bits, number, page.height, page.width, page.samples,
            page.bits);
      }
      offsets.push_back(TIFFCurrentDirOffset(tiff));
    }
    if (TIFFLastDirectory(tiff) != 0) break;
    if (number == kMaxPages) fail<InputError>("has more than {} pages", kMaxPages);
    if (TIFFReadDirectory(tiff) == 0) fail_to_decode();
  }
  if (offsets.empty()) fail<InputError>("holds only thumbnails");
  return offsets;
}

/// The text between `before` and the next `after`, or empty.
std::string between(std::string_view text, const std::string& before, char after) {
  const size_t at = text.find(before);
  if (at == std::string_view::npos) return "";
  text.remove_prefix(at + before.size());
  return std::string(text.substr(0, text.find(after)));
}

int64_t count_in(const std::string& text) {
  int count = 1;
  std::from_chars(text.data(), text.data() + text.size(), count);
  return std::clamp(count, 1, kMaxPages + 1);
}

/// How the pages divide into depth and channels.
struct Stack {
  int64_t depth = 1;
  int64_t channels = 1;
  bool channels_first = true;  ///< Whether neighbouring pages are channels of one slice.
};

Stack find_stack(const std::string& description, int64_t pages, int64_t samples, int dims, TiffTags& tags) {
  Stack stack;
  int64_t frames = 1;
  if (description.starts_with("ImageJ=")) {
    const auto value = [&](const std::string& key) { return between(description, "\n" + key + "=", '\n'); };
    for (const char* key : {"unit", "spacing"})
      tags.imagej += value(key).empty() ? "" : fmt::format("{}={}\n", key, value(key));
    stack = {count_in(value("slices")), count_in(value("channels"))};
    frames = count_in(value("frames"));
    if (count_in(value("images")) > pages)
      fail<InputError>("has {} pages, but its ImageJ description says {}", pages, value("images"));
  } else if (description.find("<OME") != std::string::npos) {
    const std::string pixels = between(description, "Pixels ", '>');
    const auto value = [&](const std::string& key) { return between(" " + pixels, " " + key + "=\"", '"'); };
    for (const char* key : {"X", "XUnit", "Y", "YUnit", "Z", "ZUnit"}) {
      const std::string size = value(std::string("PhysicalSize") + key);
      tags.ome += size.empty() ? "" : fmt::format(" PhysicalSize{}=\"{}\"", key, size);
    }
    stack = {count_in(value("SizeZ")), std::max<int64_t>(1, count_in(value("SizeC")) / samples)};
    frames = count_in(value("SizeT"));
    stack.channels_first = value("DimensionOrder").find('C') < value("DimensionOrder").find(frames > 1 ? 'T' : 'Z');
  }
  if (stack.depth > 1 && frames > 1)
    fail<InputError>("has {} time points of {} slices; save each time point as a file", frames, stack.depth);
  stack.depth *= frames;
  if (stack.depth * stack.channels == 1) return dims == 3 ? Stack{pages, 1} : Stack{1, pages};
  if (stack.depth * stack.channels != pages) {
    fail<InputError>("has {} pages, but its description says {} slices of {} channels", pages, stack.depth,
                     stack.channels);
  }
  if (dims == 3 && stack.depth == 1)
    fail<InputError>("its description says that its {} pages are channels, but model.dims is 3", pages);
  return stack;
}

void read_tags(TIFF* tiff, TiffTags& tags) {
  tags.orientation = field<uint16_t>(tiff, TIFFTAG_ORIENTATION, ORIENTATION_TOPLEFT);
  tags.x_resolution = field<float>(tiff, TIFFTAG_XRESOLUTION);
  tags.y_resolution = field<float>(tiff, TIFFTAG_YRESOLUTION);
  tags.resolution_unit = field<uint16_t>(tiff, TIFFTAG_RESOLUTIONUNIT, RESUNIT_INCH);
  for (const GeoTag& geo : kGeoTags) {
    // libtiff gives tags that it does not know a 32-bit count.
    const TIFFField* known = TIFFFindField(tiff, geo.tag, geo.type);
    uint32_t count = 0;
    const char* data = nullptr;
    if (known != nullptr && TIFFFieldPassCount(known) != 0 && TIFFFieldReadCount(known) == TIFF_VARIABLE2 &&
        TIFFGetField(tiff, geo.tag, &count, &data) != 0 && data != nullptr) {
      tags.geo[geo.tag].assign(data, size_t{count} * TIFFDataWidth(geo.type));
    }
  }
}

std::vector<std::array<uint8_t, 3>> read_palette(TIFF* tiff, const Page& page) {
  std::array<uint16_t*, 3> maps{};
  if (field<uint16_t>(tiff, TIFFTAG_PHOTOMETRIC) != PHOTOMETRIC_PALETTE || page.bits > 8 ||
      page.format != SAMPLEFORMAT_UINT || TIFFGetField(tiff, TIFFTAG_COLORMAP, &maps[0], &maps[1], &maps[2]) == 0) {
    return {};
  }
  std::vector<std::array<uint8_t, 3>> palette(size_t{1} << page.bits);
  // Some writers store 8-bit colours where 16 bits belong.
  const auto is_wide = [&](const uint16_t* map) { return *std::max_element(map, map + palette.size()) > 255; };
  const int shift = std::ranges::any_of(maps, is_wide) ? 8 : 0;
  for (size_t i = 0; i < palette.size() * 3; ++i) palette[i / 3][i % 3] = maps[i % 3][i / 3] >> shift;
  return palette;
}

/// The most that a page's compression can shrink it by.
double best_ratio(TIFF* tiff) {
  switch (field<uint16_t>(tiff, TIFFTAG_COMPRESSION, COMPRESSION_NONE)) {
    case COMPRESSION_NONE:
      return 1;
    case COMPRESSION_PACKBITS:
      return 64;
    case COMPRESSION_DEFLATE:
    case COMPRESSION_ADOBE_DEFLATE:
      return kDeflateRatio;
    case COMPRESSION_LZW:
    case COMPRESSION_JPEG:
      return 4096;
    default:
      return 65536;
  }
}

/// Decodes the current page. The values grow as rows arrive, so that a header that lies costs no memory.
/// Sample `s` of the page's first pixel goes to `first + s * sample_step`.
void read_page(TIFF* tiff, const Placement& place, int64_t first, int64_t sample_step, std::vector<float>& values) {
  if (field<uint16_t>(tiff, TIFFTAG_PHOTOMETRIC) == PHOTOMETRIC_YCBCR &&
      (field<uint16_t>(tiff, TIFFTAG_COMPRESSION) != COMPRESSION_JPEG ||
       TIFFSetField(tiff, TIFFTAG_JPEGCOLORMODE, JPEGCOLORMODE_RGB) == 0)) {
    fail<InputError>("holds YCbCr without JPEG compression, which is not supported; save it as RGB");
  }
  if (field<uint32_t>(tiff, TIFFTAG_IMAGEDEPTH, 1) != 1)
    fail<InputError>("has 3-D tiles, which are not supported; save it as pages");
  const Page page(tiff);
  const Encoding encoding = page.encoding();
  const bool tiled = TIFFIsTiled(tiff) != 0;
  const int64_t together = field<uint16_t>(tiff, TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE ? 1 : page.samples;
  const int64_t block_width = tiled ? field<uint32_t>(tiff, TIFFTAG_TILEWIDTH) : page.width;
  const int64_t block_height = tiled ? field<uint32_t>(tiff, TIFFTAG_TILELENGTH)
                                     : std::min<int64_t>(field<uint32_t>(tiff, TIFFTAG_ROWSPERSTRIP, -1), page.height);
  check_claimed_size({block_height, block_width, together}, page.bits,
                     8 * best_ratio(tiff) * TIFFGetSizeProc(tiff)(TIFFClientdata(tiff)));
  const int64_t row_bytes = (block_width * together * page.bits + 7) / 8;
  const std::unique_ptr<char, void (*)(void*)> block(static_cast<char*>(std::calloc(block_height, row_bytes)),
                                                     std::free);
  if (!block) throw std::bad_alloc();

  uint32_t index = 0;
  for (int64_t plane = 0; plane < page.samples; plane += together) {
    for (int64_t top = 0; top < page.height; top += block_height) {
      for (int64_t left = 0; left < page.width; left += block_width, ++index) {
        const int64_t rows = std::min(block_height, page.height - top),
                      columns = std::min(block_width, page.width - left);
        const auto decode = tiled ? TIFFReadEncodedTile : TIFFReadEncodedStrip;
        if (decode(tiff, index, block.get(), block_height * row_bytes) < rows * row_bytes) fail_to_decode();
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t s = 0; s < together; ++s) {
            const int64_t at =
                first + (plane + s) * sample_step + (top + row) * place.stride[1] + left * place.stride[2];
            values.resize(std::max({std::ssize(values), at + 1, at + (columns - 1) * place.stride[2] + 1}));
            load_samples(encoding, block.get() + row * row_bytes, s, together, &values[at], place.stride[2], columns);
          }
        }
      }
    }
  }
}

}  // namespace

std::string& last_tiff_error() {
  thread_local std::string message;
  return message;
}

TiffFile open_tiff(const std::filesystem::path& file, const char* mode) {
  static std::once_flag quiet;
  std::call_once(quiet, [] {
    TIFFSetWarningHandler(nullptr);
    TIFFSetErrorHandler([](const char*, const char* format, va_list arguments) {
      std::array<char, 512> text{};
      std::vsnprintf(text.data(), text.size(), format, arguments);
      last_tiff_error() = text.data();
    });
  });
  last_tiff_error() = "its data ends early";
  return {TIFFOpen(file.c_str(), mode), TIFFClose};
}

Image read_tiff(const std::filesystem::path& file, int dims) {
  const TiffFile handle = open_tiff(file, "rm");
  TIFF* tiff = handle.get();
  if (tiff == nullptr) fail_to_decode();
  const std::string description = field<const char*>(tiff, TIFFTAG_IMAGEDESCRIPTION, "");
  const std::vector<uint64_t> offsets = find_pages(tiff);
  if (TIFFSetSubDirectory(tiff, offsets[0]) == 0) fail_to_decode();
  const Page page(tiff);
  const int64_t pages = std::ssize(offsets);
  check_claimed_size({pages, page.height, page.width, page.samples}, page.bits,
                     8 * best_ratio(tiff) * std::filesystem::file_size(file));
  TiffTags tags;
  read_tags(tiff, tags);
  const Stack stack = find_stack(description, pages, page.samples, dims, tags);
  // tifffile saves a volume of 3 or 4 slices as the planes of one colour page.
  const bool planes_are_slices =
      dims == 3 && pages == 1 && field<uint16_t>(tiff, TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE;

  const ImageGeometry geometry{Orientation::from_exif(tags.orientation),
                               {planes_are_slices ? page.samples : stack.depth, page.height, page.width},
                               tags.orientation != ORIENTATION_TOPLEFT,
                               {},
                               std::make_shared<TiffTags>(tags)};
  Image image{.channels = planes_are_slices ? 1 : stack.channels * page.samples,
              .type = page.encoding().type(),
              .source = {ImageFormat::Tiff, false, std::make_shared<ImageGeometry>(geometry)}};
  const Placement place(geometry.orientation, geometry.stored, image.channels);
  image.size = place.upright;
  if (image.channels == 1) image.palette = read_palette(tiff, page);
  image.values.reserve(image.pixels() * image.channels);
  for (int64_t i = 0; i < pages; ++i) {
    if (i > 0 && TIFFSetSubDirectory(tiff, offsets[i]) == 0) fail_to_decode();
    const int64_t slice = stack.channels_first ? i / stack.channels : i % stack.depth;
    const int64_t channel = stack.channels_first ? i % stack.channels : i / stack.depth;
    read_page(tiff, place, place.at(slice, 0) + channel * page.samples, planes_are_slices ? place.stride[0] : 1,
              image.values);
  }
  return image;
}

}  // namespace tapeline::images
