// Reads TIFF, through libtiff.
#include <tapeline/check.h>

#include <cstdio>
#include <mutex>

#include "train/imaging/images/tiff.h"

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

void read_tags(TIFF* tiff, TiffTags& tags) {
  tags.orientation = field<uint16_t>(tiff, TIFFTAG_ORIENTATION, ORIENTATION_TOPLEFT);
  tags.x_resolution = field<float>(tiff, TIFFTAG_XRESOLUTION);
  tags.y_resolution = field<float>(tiff, TIFFTAG_YRESOLUTION);
  tags.resolution_unit = field<uint16_t>(tiff, TIFFTAG_RESOLUTIONUNIT, RESUNIT_INCH);
  read_geo_tags(tiff, tags);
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

/// The sample that holds alpha, if there is one.
std::optional<int64_t> find_alpha(TIFF* tiff, const Page& page) {
  uint16_t count = 0;
  const uint16_t* kinds = nullptr;
  TIFFGetField(tiff, TIFFTAG_EXTRASAMPLES, &count, &kinds);
  for (int i = 0; i < count && count < page.samples; ++i) {
    if (kinds[i] == EXTRASAMPLE_ASSOCALPHA || kinds[i] == EXTRASAMPLE_UNASSALPHA) return page.samples - count + i;
  }
  return std::nullopt;
}

/// GDAL and tifffile may leave out strips and tiles that hold nothing.
bool is_missing(TIFF* tiff, uint32_t block) {
  return TIFFGetStrileOffset(tiff, block) == 0 && TIFFGetStrileByteCount(tiff, block) == 0;
}

/// The most that a page's compression, or its missing blocks, can shrink it by.
double best_ratio(TIFF* tiff) {
  constexpr double kHighest = 65536;
  const uint32_t blocks = TIFFIsTiled(tiff) != 0 ? TIFFNumberOfTiles(tiff) : TIFFNumberOfStrips(tiff);
  for (uint32_t block = 0; block < blocks; ++block) {
    if (is_missing(tiff, block)) return kHighest;
  }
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
      return kHighest;
  }
}

/// How far apart the values of a file's axes lie in the upright image.
struct Strides {
  int64_t start = 0;
  std::vector<int64_t> pages;
  int64_t sample = 0, row = 0, column = 0;

  int64_t page_start(const TiffAxes& axes, int64_t page) const {
    int64_t at = start;
    for (size_t i = pages.size(); i-- > 0; page /= axes.pages[i].size) at += page % axes.pages[i].size * pages[i];
    return at;
  }
};

/// Also gives the image its size and channels, and the geometry its order of axes.
Strides arrange(const TiffAxes& axes, const TiffPages& pages, ImageGeometry& geometry, Image& image) {
  Strides strides{.pages = std::vector<int64_t>(axes.pages.size())};
  std::vector<std::pair<TiffAxis, int64_t*>> all;
  for (size_t i = 0; i < axes.pages.size(); ++i) all.emplace_back(axes.pages[i], &strides.pages[i]);
  all.push_back({{axes.row, pages.height}, &strides.row});
  all.push_back({{axes.column, pages.width}, &strides.column});
  all.insert(all.end() - (pages.planar ? 2 : 0), {{axes.sample, pages.samples}, &strides.sample});

  std::map<char, int64_t> extent = {{'T', 1}, {'Z', 1}, {'C', 1}, {'Y', 1}, {'X', 1}};
  std::string order;
  for (auto& [axis, stride] : all) {
    if (axis.name == 'S') axis.name = 'C';
    if (axis.size > 1 && extent[axis.name] == 1 && axis.name >= 'X') order += axis.name;
    extent[axis.name] *= axis.size;
  }
  if (std::ranges::is_sorted(order, std::greater())) {
    order = "ZYX";
  } else {
    for (const char name : {'X', 'Y', 'Z'}) order.insert(0, extent[name] == 1 ? 1 : 0, name);
    geometry.orientation = {.axis = {'Z' - order[0], 'Z' - order[1], 'Z' - order[2]}};
    if (geometry.turned) fail<InputError>("has both an orientation tag and axes in another order than ZYX");
  }
  geometry.stored = {extent[order[0]], extent[order[1]], extent[order[2]]};
  geometry.time_points = extent['T'];
  image.channels = extent['C'];
  const Placement place(geometry.orientation, geometry.stored, image.channels);
  image.size = place.upright;
  image.size[0] *= geometry.time_points;

  // Axes of one name nest.
  std::map<char, int64_t> next = {{'T', geometry.stored.product() * image.channels}, {'C', 1}};
  for (int i = 0; i < 3; ++i) next[order[i]] = place.stride[i];
  for (auto each = all.rbegin(); each != all.rend(); ++each) {
    *each->second = next[each->first.name];
    next[each->first.name] *= each->first.size;
  }
  strides.start = place.start;
  return strides;
}

/// Reads a block of the page that lies `ahead` pages after the current one, in a stack with one directory.
tmsize_t read_block_ahead(TIFF* tiff, uint32_t block, int64_t ahead, char* to, int bits) {
  const uint64_t page_bytes = TIFFScanlineSize64(tiff) * field<uint32_t>(tiff, TIFFTAG_IMAGELENGTH) *
                              (field<uint16_t>(tiff, TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE
                                   ? field<uint16_t>(tiff, TIFFTAG_SAMPLESPERPIXEL, 1)
                                   : 1);
  TIFFGetSeekProc(tiff)(TIFFClientdata(tiff), TIFFGetStrileOffset(tiff, block) + ahead * page_bytes, SEEK_SET);
  const tmsize_t size = TIFFGetReadProc(tiff)(TIFFClientdata(tiff), to, TIFFStripSize(tiff));
  for (tmsize_t at = 0; TIFFIsByteSwapped(tiff) != 0 && bits >= 16 && at + bits / 8 <= size; at += bits / 8)
    std::reverse(to + at, to + at + bits / 8);
  return size;
}

/// Decodes the current page, or one `ahead` of it, into the values from `first`. They grow as rows arrive, so that a
/// header that lies costs no memory. Missing blocks hold the no-data value, or 0.
void read_page(TIFF* tiff, int64_t ahead, const Strides& strides, int64_t first, Image& image) {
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

  std::vector<float>& values = image.values;
  const float filling = image.palette.empty() ? image.nodata.value_or(0) : 0;
  uint32_t index = 0;
  for (int64_t plane = 0; plane < page.samples; plane += together) {
    for (int64_t top = 0; top < page.height; top += block_height) {
      for (int64_t left = 0; left < page.width; left += block_width, ++index) {
        const int64_t rows = std::min(block_height, page.height - top),
                      columns = std::min(block_width, page.width - left);
        const auto decode = tiled ? TIFFReadEncodedTile : TIFFReadEncodedStrip;
        const bool missing = is_missing(tiff, index);
        if (!missing && (ahead > 0 ? read_block_ahead(tiff, index, ahead, block.get(), page.bits)
                                   : decode(tiff, index, block.get(), block_height * row_bytes)) < rows * row_bytes) {
          fail_to_decode();
        }
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t s = 0; s < together; ++s) {
            const int64_t at = first + (plane + s) * strides.sample + (top + row) * strides.row + left * strides.column;
            values.resize(std::max({std::ssize(values), at + 1, at + (columns - 1) * strides.column + 1}), filling);
            if (!missing)
              load_samples(encoding, block.get() + row * row_bytes, s, together, &values[at], strides.column, columns);
          }
        }
      }
    }
  }
}

/// Makes white the highest value, as it is in all other files.
void invert(Image& image, const Encoding& encoding, std::optional<int64_t> alpha) {
  const double white = encoding.kind == Encoding::Unsigned ? std::ldexp(1.0, encoding.bits) - 1
                       : encoding.kind == Encoding::Signed ? -1
                                                           : 1;
  for (int64_t i = 0; i < std::ssize(image.values); ++i) {
    if (i % image.channels != alpha) image.values[i] = static_cast<float>(white - image.values[i]);
  }
  if (image.nodata) image.nodata = static_cast<float>(white - *image.nodata);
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

Image read_tiff(const std::filesystem::path& file, const Reading& reading) {
  const TiffFile handle = open_tiff(file, "rm");
  TIFF* tiff = handle.get();
  if (tiff == nullptr) fail_to_decode();
  const std::string description = field<const char*>(tiff, TIFFTAG_IMAGEDESCRIPTION, "");
  const std::vector<uint64_t> offsets = find_pages(tiff);
  if (TIFFSetSubDirectory(tiff, offsets[0]) == 0) fail_to_decode();
  const Page page(tiff);
  const TiffPages pages{std::ssize(offsets), page.height, page.width, page.samples,
                        page.samples > 1 && field<uint16_t>(tiff, TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE};
  TiffTags tags;
  read_tags(tiff, tags);
  const TiffAxes axes = find_axes(description, pages, reading, tags);
  const bool one_directory = axes.page_count() > pages.count;
  if (one_directory && (TIFFIsTiled(tiff) != 0 || best_ratio(tiff) > 1))
    fail<InputError>("has one page, but its description says {}", axes.page_count());
  check_claimed_size({axes.page_count(), page.height, page.width, page.samples}, page.bits,
                     8 * best_ratio(tiff) * std::filesystem::file_size(file));

  ImageGeometry geometry{.orientation = Orientation::from_exif(tags.orientation),
                         .turned = tags.orientation != ORIENTATION_TOPLEFT,
                         .grid = map_grid(tags).value_or(axes.grid),
                         .knows_slice_spacing = axes.knows_slice_spacing,
                         .tiff = std::make_shared<TiffTags>(tags)};
  Image image{.type = page.encoding().type(), .nodata = read_nodata(tiff)};
  const Strides strides = arrange(axes, pages, geometry, image);
  // tifffile marks the last of any four channels as alpha, even of floats.
  if (axes.sample == 'S' && image.channels == page.samples && image.channels != reading.channels &&
      !reading.as_stored && (axes.dialect != Dialect::Tifffile || page.format == SAMPLEFORMAT_UINT)) {
    geometry.alpha = find_alpha(tiff, page);
  }
  // ImageJ's colours are only for display. tifffile calls any array of truth values white-is-zero.
  const bool is_tifffiles = std::string_view(field<const char*>(tiff, TIFFTAG_SOFTWARE, "")) == "tifffile.py";
  const bool displayed = axes.dialect != Dialect::ImageJ || reading.as_stored;
  if (displayed && image.channels == (geometry.alpha ? 2 : 1)) image.palette = read_palette(tiff, page);
  const bool inverted = displayed && !reading.as_stored && !(page.bits == 1 && is_tifffiles) &&
                        field<uint16_t>(tiff, TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK) == PHOTOMETRIC_MINISWHITE;

  image.values.reserve(image.pixels() * image.channels);
  for (int64_t i = 0; i < axes.page_count(); ++i) {
    if (pages.count > 1 && TIFFSetSubDirectory(tiff, offsets[axes.page_order.empty() ? i : axes.page_order[i]]) == 0)
      fail_to_decode();
    read_page(tiff, one_directory ? i : 0, strides, strides.page_start(axes, i), image);
  }
  geometry.is_rgb = page.samples >= 3 && field<uint16_t>(tiff, TIFFTAG_PHOTOMETRIC) > PHOTOMETRIC_MINISBLACK;
  if (inverted) invert(image, page.encoding(), geometry.alpha);
  image.source.geometry = std::make_shared<ImageGeometry>(std::move(geometry));
  return image;
}

}  // namespace tapeline::images
