// MetaImage: lines of "Key = value", of which ElementDataFile is the last. Debian ships MetaIO only within ITK and VTK.
#include <fmt/ranges.h>
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <tapeline/text.h>
#include <zlib.h>

#include <bit>
#include <ostream>

#include "train/imaging/images/voxels.h"

namespace tapeline::images {
namespace {

struct ElementType {
  std::string_view name;
  Encoding::Kind kind;
  int bits;
};
constexpr std::array<ElementType, 12> kElementTypes = {{{"MET_UCHAR", Encoding::Unsigned, 8},
                                                        {"MET_CHAR", Encoding::Signed, 8},
                                                        {"MET_USHORT", Encoding::Unsigned, 16},
                                                        {"MET_SHORT", Encoding::Signed, 16},
                                                        {"MET_UINT", Encoding::Unsigned, 32},
                                                        {"MET_INT", Encoding::Signed, 32},
                                                        {"MET_ULONG", Encoding::Unsigned, 32},
                                                        {"MET_LONG", Encoding::Signed, 32},
                                                        {"MET_ULONG_LONG", Encoding::Unsigned, 64},
                                                        {"MET_LONG_LONG", Encoding::Signed, 64},
                                                        {"MET_FLOAT", Encoding::Real, 32},
                                                        {"MET_DOUBLE", Encoding::Real, 64}}};
constexpr bool kBigEndian = std::endian::native == std::endian::big;

class Header {
 public:
  /// A field's names, the usual one first.
  using Keys = std::initializer_list<std::string_view>;

  explicit Header(std::string_view text) {
    while (!fields_.contains("ElementDataFile")) {
      if (bytes >= text.size()) fail<InputError>("is damaged: its header has no ElementDataFile in the first MiB");
      const std::string_view line = text.substr(bytes, text.find('\n', bytes) - bytes);
      bytes += line.size() + 1;
      if (const size_t sign = line.find_first_of("=:"); sign != std::string_view::npos)
        fields_[trimmed(line.substr(0, sign))] = trimmed(line.substr(sign + 1));
    }
  }

  std::string_view text(Keys keys) const {
    for (const std::string_view key : keys) {
      if (fields_.contains(key)) return fields_.at(key);
    }
    return "";
  }

  bool flag(Keys keys, bool otherwise = false) const {
    return text(keys).empty() ? otherwise : text(keys).find_first_of("Tt1") == 0;
  }

  /// As many as `otherwise` has, which stands in for a missing field.
  std::vector<double> numbers(Keys keys, std::vector<double> otherwise) const {
    std::string_view rest = text(keys);
    if (rest.empty()) return otherwise;
    for (double& value : otherwise) {
      value = number_in(rest).value_or(NAN);
      if (!(std::abs(value) < 1e15))
        fail<InputError>("is damaged: its {} does not hold {} numbers", *keys.begin(), otherwise.size());
      rest = trimmed(rest.substr(std::min(rest.find_first_of(" \t"), rest.size())));
    }
    return otherwise;
  }

  int64_t whole(std::string_view key, double otherwise) const {
    return static_cast<int64_t>(numbers({key}, {otherwise})[0]);
  }

  size_t bytes = 0;

 private:
  std::map<std::string_view, std::string_view> fields_;
};

Encoding find_encoding(const Header& header) {
  const std::string_view name = header.text({"ElementType"});
  const auto* type = std::ranges::find(kElementTypes, name.substr(0, name.find("_ARRAY")), &ElementType::name);
  if (type == kElementTypes.end()) fail<InputError>("has voxels of type '{:.40}', which is not supported", name);
  if (!header.flag({"BinaryData"}, true)) fail<InputError>("holds its voxels as text, which is not supported");
  return {type->kind, type->bits};
}

std::vector<double> identity(int64_t dims) {
  std::vector<double> matrix(dims * dims);
  for (int64_t i = 0; i < dims; ++i) matrix[i * dims + i] = 1;
  return matrix;
}

/// Each row of the matrix is the direction of an axis. Like ITK, this ignores AnatomicalOrientation.
Grid find_grid(const Header& header, int64_t dims) {
  const std::vector<double> spacing = header.numbers({"ElementSpacing", "ElementSize"}, std::vector<double>(dims, 1));
  const std::vector<double> origin = header.numbers({"Offset", "Position", "Origin"}, std::vector<double>(dims));
  const std::vector<double> matrix = header.numbers({"TransformMatrix", "Orientation", "Rotation"}, identity(dims));
  Grid grid{.space = dims == 2 ? Grid::Space::Local : Grid::Space::Patient, .unit = "mm"};
  for (int64_t axis = 0; axis < std::min<int64_t>(dims, 3); ++axis) {
    grid.origin[axis] = origin[axis];
    for (int64_t x = 0; x < std::min<int64_t>(dims, 3); ++x)
      grid.steps[2 - axis][x] = matrix[axis * dims + x] * spacing[axis];
  }
  return flipped_between_lps_and_ras(grid);
}

std::string describe_grid(const ImageGeometry& layout) {
  const Grid grid = flipped_between_lps_and_ras(layout.grid.in_unit("mm"));
  const int64_t dims = layout.time_points > 1 ? 4 : layout.two_axes ? 2 : 3;
  std::vector<double> matrix = identity(dims), origin(dims), spacing(dims, 1);
  std::vector<int64_t> size(dims, layout.time_points);
  for (int64_t axis = 0; axis < std::min<int64_t>(dims, 3); ++axis) {
    size[axis] = layout.stored[2 - axis];
    origin[axis] = grid.origin[axis];
    spacing[axis] = grid.spacing()[2 - axis];
    for (int64_t x = 0; x < std::min<int64_t>(dims, 3); ++x)
      matrix[axis * dims + x] = grid.steps[2 - axis][x] / spacing[axis];
  }
  return fmt::format("NDims = {}\nTransformMatrix = {}\nOffset = {}\nElementSpacing = {}\nDimSize = {}\n", dims,
                     fmt::join(matrix, " "), fmt::join(origin, " "), fmt::join(spacing, " "), fmt::join(size, " "));
}

std::string compressed_voxels(const Image& image, const ImageGeometry& layout) {
  std::string plain;
  write_voxels(image, layout, image.channels, [&](std::string_view slice) { plain += slice; });
  uLongf size = compressBound(plain.size());
  std::string packed(size, '\0');
  if (compress2(reinterpret_cast<Bytef*>(packed.data()), &size, reinterpret_cast<const Bytef*>(plain.data()),
                plain.size(), Z_BEST_SPEED) != Z_OK) {
    throw std::bad_alloc();
  }
  return packed.substr(0, size);
}

Image read_metaimage(const std::filesystem::path& file, const Reading& reading) {
  const std::string text = read_text_header(file);
  const Header header(text);
  const int64_t dims = header.whole("NDims", 0);
  if (dims < 2 || dims > 4) fail<InputError>("has {} dimensions, and only 2 to 4 are supported", dims);
  std::vector<int64_t> size(4, 1);
  std::ranges::copy(header.numbers({"DimSize"}, std::vector<double>(dims)), size.begin());
  const std::string_view name = header.text({"ElementDataFile"});
  const bool local = name == "LOCAL" || name == "Local" || name == "local";
  const Voxels voxels{.geometry = {.stored = {size[2], size[1], size[0]},
                                   .grid = find_grid(header, dims),
                                   .two_axes = dims == 2,
                                   .detached = !local},
                      .source = {.gzipped = header.flag({"CompressedData"})},
                      .encoding = find_encoding(header),
                      .swapped = header.flag({"BinaryDataByteOrderMSB", "ElementByteOrderMSB"}) != kBigEndian,
                      .samples = header.whole("ElementNumberOfChannels", 1),
                      .volumes = size[3]};
  const int64_t skipped = header.whole("HeaderSize", 0);
  return voxels.read(reading, local ? file : data_file(file, name),
                     local && skipped == 0 ? static_cast<int64_t>(header.bytes) : skipped);
}

void write_metaimage(const std::filesystem::path& file, const Image& image) {
  const ImageGeometry layout = layout_of_volume(image);
  const Encoding encoding = stored_encoding(image);
  // Measured floats hardly shrink.
  const bool compressed = encoding.kind != Encoding::Real, detached = lower_case(file.extension().string()) == ".mhd";
  const std::string packed = compressed ? compressed_voxels(image, layout) : "";
  const std::filesystem::path data = std::filesystem::path(file).replace_extension(compressed ? ".zraw" : ".raw");
  const auto* type = std::ranges::find_if(
      kElementTypes, [&](const ElementType& each) { return each.kind == encoding.kind && each.bits == encoding.bits; });
  const std::string header = fmt::format(
      "ObjectType = Image\n{}BinaryData = True\nBinaryDataByteOrderMSB = {}\nCompressedData = {}\n"
      "ElementNumberOfChannels = {}\nElementType = {}\nElementDataFile = {}\n",
      describe_grid(layout), kBigEndian ? "True" : "False",
      compressed ? fmt::format("True\nCompressedDataSize = {}", packed.size()) : "False", image.channels, type->name,
      detached ? data.filename().string() : "LOCAL");
  const auto write_data = [&](std::ostream& stream) {
    stream << packed;
    if (!compressed) write_voxels(image, layout, image.channels, [&](std::string_view slice) { stream << slice; });
  };
  if (detached) write_stream(data, write_data);
  write_stream(file, [&](std::ostream& stream) {
    stream << header;
    if (!detached) write_data(stream);
  });
}

}  // namespace

FileFormat metaimage_format() {
  return {{".mha", ".mhd"}, read_metaimage, write_metaimage, {"ObjectTy"}, [](const Image& result) {
            return result.source.geometry && result.source.geometry->detached ? ".mhd" : ".mha";
          }};
}

}  // namespace tapeline::images
