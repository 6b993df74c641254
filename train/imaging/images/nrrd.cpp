// NRRD. teem interprets the header. Raw and gzip voxels stream past it, because it serves one thread at a time, and
// would hold a second copy of them.
#include <fmt/ranges.h>
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <tapeline/text.h>
#include <teem/nrrd.h>
#include <zlib.h>

#include <bit>
#include <cstring>
#include <fstream>
#include <mutex>
#include <utility>

#include "train/imaging/images/voxels.h"

namespace tapeline::images {
namespace {

namespace fs = std::filesystem;

/// teem's error messages are global.
std::mutex teem_mutex;

/// The cause is the last line, after the name of teem's function.
[[noreturn]] void fail_in_teem() {
  const std::unique_ptr<char, void (*)(void*)> report(biffGetDone(NRRD), std::free);
  const std::string_view lines = trimmed(report.get()), cause = lines.substr(lines.rfind('\n') + 1);
  fail<InputError>("is truncated or damaged: {:.200}", trimmed(cause.substr(cause.find(':') + 1)));
}

struct NrrdHeader {
  explicit NrrdHeader(const fs::path& file) : data(file) {
    const std::string text = read_text_header(file);
    // teem gets only the standard fields, which are short. It would open the data files that they name, and its
    // messages have a fixed length.
    std::string fields;
    for (bool ended = false; !ended;) {
      const size_t end = text.find('\n', offset);
      if (end == std::string::npos && text.size() == kMaxHeaderBytes) fail<InputError>("its header exceeds 1 MiB");
      const std::string_view line = trimmed(std::string_view(text).substr(offset, end - offset));
      offset = std::min(end, text.size() - 1) + 1;
      ended = line.empty() || end == std::string::npos;
      const size_t colon = std::min(line.find(':'), line.size());
      const std::string key = lower_case(line.substr(0, colon));
      if (line.substr(colon).starts_with(":=")) {
        pairs[std::string(line.substr(0, colon))] = line.substr(colon + 2);
      } else if (key == "data file" || key == "datafile") {
        data = data_file(file, trimmed(line.substr(std::min(colon + 1, line.size()))));
      } else if (!line.empty() && line[0] != '#' && key != "content" && key != "labels") {
        if (line.size() > kMaxFieldBytes) fail<InputError>("is damaged: its field '{:.40}' is too long", key);
        std::string field(line);
        if (key == "spacings") std::ranges::replace(field, ',', '.');  // teem would stop at a decimal comma.
        fields += field + '\n';
      }
    }
    if (data != file) offset = 0;
    if (offset == text.size() && offset < kMaxHeaderBytes)
      fail<InputError>("is truncated: no voxels follow its header");
    const std::scoped_lock lock(teem_mutex);
    nrrdStateVerboseIO = 0;
    io->skipData = AIR_TRUE;
    if (nrrdStringRead(nrrd.get(), fields.c_str(), io.get()) != 0) fail_in_teem();
    if (io->format != nrrdFormatNRRD) fail<InputError>("is damaged: it does not start with NRRD0001 to NRRD0006");
  }

  std::string pair(const std::string& key) const { return pairs.contains(key) ? pairs.at(key) : ""; }

  static constexpr size_t kMaxFieldBytes = 512;
  std::unique_ptr<Nrrd, Nrrd* (*)(Nrrd*)> nrrd{nrrdNew(), nrrdNuke};
  std::unique_ptr<NrrdIoState, NrrdIoState* (*)(NrrdIoState*)> io{nrrdIoStateNew(), nrrdIoStateNix};
  std::map<std::string, std::string> pairs;
  fs::path data;
  size_t offset = 0;
};

Encoding find_encoding(const Nrrd& nrrd) {
  if (nrrd.type == nrrdTypeBlock) fail<InputError>("has voxels of type block, which is not supported");
  const Encoding::Kind kind = nrrdTypeIsIntegral[nrrd.type] == 0   ? Encoding::Real
                              : nrrdTypeIsUnsigned[nrrd.type] != 0 ? Encoding::Unsigned
                                                                   : Encoding::Signed;
  return {kind, static_cast<int>(8 * nrrdTypeSize[nrrd.type])};
}

bool is_spatial(const Nrrd& nrrd, unsigned index) {
  const NrrdAxisInfo& axis = nrrd.axis[index];
  const auto has_direction = [](const NrrdAxisInfo& each) { return std::isfinite(each.spaceDirection[0]); };
  if (nrrd.spaceDim > 0 && std::any_of(nrrd.axis, nrrd.axis + nrrd.dim, has_direction)) return has_direction(axis);
  return axis.kind == nrrdKindUnknown || axis.kind == nrrdKindDomain || axis.kind == nrrdKindSpace;
}

/// Like ITK, this takes three dimensions that have no anatomical name for LPS.
Grid find_grid(const Nrrd& nrrd, std::span<const NrrdAxisInfo> axes) {
  if (nrrd.spaceDim < 2 || !std::isfinite(axes[0].spaceDirection[0])) {
    const double slices = axes.size() == 3 ? axes[2].spacing : axes[0].spacing;
    return Grid::scaled({std::abs(slices), std::abs(axes[1].spacing), std::abs(axes[0].spacing)},
                        axes[0].units != nullptr ? axes[0].units : "");
  }
  const bool ras = nrrd.space == nrrdSpaceRightAnteriorSuperior || nrrd.space == nrrdSpaceRightAnteriorSuperiorTime;
  const bool las = nrrd.space == nrrdSpaceLeftAnteriorSuperior || nrrd.space == nrrdSpaceLeftAnteriorSuperiorTime;
  const bool patient = nrrd.spaceDim >= 3;
  Grid grid{.space = patient ? Grid::Space::Patient : Grid::Space::Local,
            .unit = unit_name(nrrd.spaceUnits[0] != nullptr ? nrrd.spaceUnits[0] : "")};
  for (unsigned x = 0; x < std::min(nrrd.spaceDim, 3U); ++x) {
    const double sign = patient && !ras && (x == 0 || (x == 1 && !las)) ? -1 : 1;
    grid.origin[x] = std::isnan(nrrd.spaceOrigin[x]) ? 0 : sign * nrrd.spaceOrigin[x];
    for (size_t i = 0; i < axes.size(); ++i) grid.steps[2 - i][x] = sign * axes[i].spaceDirection[x];
  }
  if (axes.size() == 2) grid.steps[0] = {};
  return grid;
}

Voxels find_voxels(const NrrdHeader& header) {
  const Nrrd& nrrd = *header.nrrd;
  Voxels voxels{.geometry = {.stored = {1, 1, 1}},
                .source = {.gzipped = header.io->encoding == nrrdEncodingGzip},
                .encoding = find_encoding(nrrd),
                .swapped = header.io->encoding->endianMatters != 0 && header.io->endian != airMyEndian()};
  std::vector<NrrdAxisInfo> axes;
  for (unsigned i = 0; i < nrrd.dim; ++i) {
    const auto size = static_cast<int64_t>(std::min<size_t>(nrrd.axis[i].size, INT64_MAX));
    check_claimed_size({voxels.volumes, voxels.geometry.stored.product(), voxels.samples, size}, 0, 0);
    if (axes.size() == 3 || !is_spatial(nrrd, i)) {
      (axes.empty() ? voxels.samples : voxels.volumes) *= size;
    } else if (voxels.volumes > 1) {
      fail<InputError>("has an axis of channels between its spatial ones, which is not supported");
    } else {
      voxels.geometry.stored[2 - std::ssize(axes)] = size;
      axes.push_back(nrrd.axis[i]);
    }
  }
  if (axes.size() < 2) fail<InputError>("has {} spatial axes, and an image needs 2 or 3", axes.size());
  voxels.geometry.two_axes = axes.size() == 2 && nrrd.spaceDim < 3;
  voxels.geometry.grid = find_grid(nrrd, axes);
  return voxels;
}

Image read_voxels(const NrrdHeader& header, const Voxels& voxels, const Reading& reading) {
  const NrrdIoState& io = *header.io;
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(header.data.c_str(), "rb"), std::fclose);
  if (!file || std::fseek(file.get(), static_cast<long>(header.offset), SEEK_SET) != 0)
    fail<InputError>("cannot be read");
  std::unique_lock lock(teem_mutex);
  if (nrrdLineSkip(file.get(), header.io.get()) != 0) fail_in_teem();
  const auto file_size = static_cast<int64_t>(fs::file_size(header.data));
  if (io.encoding == nrrdEncodingRaw || (io.encoding == nrrdEncodingGzip && io.byteSkip == 0)) {
    lock.unlock();
    return voxels.read(reading, header.data,
                       io.byteSkip < 0 ? -1 : std::ftell(file.get()) + std::min<int64_t>(io.byteSkip, file_size));
  }
  if (io.byteSkip != 0) fail<InputError>("has a byte skip within encoded voxels, which is not supported");
  if (io.encoding != nrrdEncodingAscii && io.encoding != nrrdEncodingBzip2)
    fail<InputError>("has the encoding {}, which is not supported; save it as gzip", io.encoding->name);
  const size_t count = nrrdElementNumber(header.nrrd.get());
  check_claimed_size({static_cast<int64_t>(count)}, 1, (io.encoding == nrrdEncodingAscii ? 1 : 1e6) * file_size);
  const std::unique_ptr<char, void (*)(void*)> bytes(static_cast<char*>(std::calloc(count, voxels.encoding.bits / 8)),
                                                     std::free);
  if (!bytes) throw std::bad_alloc();
  if (io.encoding->read(file.get(), bytes.get(), count, header.nrrd.get(), header.io.get()) != 0) fail_in_teem();
  lock.unlock();
  const char* next = bytes.get();
  return voxels.read(reading, [&](void* to, size_t size) { std::memcpy(to, std::exchange(next, next + size), size); });
}

/// Makes one label map of a 3D Slicer segmentation. Segments that overlap are in layers, each of which counts its
/// labels from 1, so then a segment's label is its place in the list.
void merge_segments(const NrrdHeader& header, Image& image, std::vector<std::string>& warnings) {
  ImageGeometry geometry = *image.source.geometry;
  const int64_t layers = image.channels;
  std::map<std::pair<double, double>, float> labels;  // By layer and stored value.
  for (int64_t i = 0; header.pairs.contains(fmt::format("Segment{}_ID", i)); ++i) {
    const auto field = [&](const char* name) { return header.pair(fmt::format("Segment{}_{}", i, name)); };
    // Old files have a layer for each segment, and neither field.
    const double layer = number_in(field("Layer")).value_or(i), value = number_in(field("LabelValue")).value_or(1);
    if (!(layer >= 0 && value >= 0 && value < 1 << 24)) fail<InputError>("is damaged: segment {} has no label", i);
    const int64_t label = layers == 1 ? static_cast<int64_t>(value) : i + 1;
    labels[{layer, value}] = static_cast<float>(label);
    geometry.label_names[label] = field("Name");
  }
  geometry.segmentation =
      !labels.empty() || (layers == 1 && header.pairs.contains("Segmentation_ConversionParameters"));
  image.source.geometry = std::make_shared<ImageGeometry>(std::move(geometry));
  if (layers == 1 || labels.empty()) return;
  int64_t overlapping = 0;
  for (int64_t pixel = 0; pixel < image.pixels(); ++pixel) {
    float label = 0;
    for (int64_t layer = 0; layer < layers; ++layer) {
      const float value = image.values[pixel * layers + layer];
      const auto found = value > 0 ? labels.find({layer, value}) : labels.end();
      if (found == labels.end()) continue;
      overlapping += label > 0 ? 1 : 0;
      label = std::max(label, found->second);
    }
    image.values[pixel] = label;
  }
  image.values.resize(image.pixels());
  image.channels = 1;
  if (overlapping > 0)
    warnings.push_back(fmt::format("its segments overlap in {} voxels, where the later one counts", overlapping));
}

std::string result_header(const Image& image, const ImageGeometry& layout, bool compressed) {
  const Grid grid = flipped_between_lps_and_ras(layout.grid);
  const int dims = layout.two_axes ? 2 : 3;
  const auto vector = [&](const Grid::Vector& values) {
    return fmt::format("({})", fmt::join(values.begin(), values.begin() + dims, ","));
  };
  std::vector<std::string> sizes, kinds, steps, units;
  const auto add_axis = [&](int64_t size, const char* kind, int spatial = -1) {
    sizes.push_back(std::to_string(size));
    kinds.emplace_back(kind);
    if (grid.has_place()) {
      steps.push_back(spatial < 0 ? "none" : vector(grid.steps[spatial]));
    } else {
      steps.push_back(spatial < 0 ? "nan" : fmt::format("{}", grid.spacing()[spatial]));
    }
    if (spatial >= 0 || !grid.has_place()) units.push_back(fmt::format("\"{}\"", spatial < 0 ? "" : grid.unit));
  };
  if (image.channels > 1) add_axis(image.channels, "vector");
  for (int axis = 2; axis >= 3 - dims; --axis) add_axis(layout.stored[axis], "domain", axis);
  if (layout.time_points > 1) add_axis(layout.time_points, "list");  // ITK reads no "time".

  std::string text =
      fmt::format("NRRD0004\ntype: {}\ndimension: {}\nsizes: {}\nkinds: {}\nendian: {}\nencoding: {}\n",
                  stored_encoding(image).name(), sizes.size(), join(sizes, " "), join(kinds, " "),
                  std::endian::native == std::endian::big ? "big" : "little", compressed ? "gzip" : "raw");
  if (grid.has_place()) {
    text += grid.space == Grid::Space::Patient && dims == 3 ? "space: left-posterior-superior\n"
                                                            : fmt::format("space dimension: {}\n", dims);
    text += fmt::format("space directions: {}\nspace origin: {}\n", join(steps, " "), vector(grid.origin));
  } else if (grid.has_spacing()) {
    text += fmt::format("spacings: {}\n", join(steps, " "));
  }
  if (!grid.unit.empty()) text += fmt::format("{}units: {}\n", grid.has_place() ? "space " : "", join(units, " "));
  return text;
}

Image read_nrrd(const fs::path& file, const Reading& reading) {
  const NrrdHeader header(file);
  Image image = read_voxels(header, find_voxels(header), reading);
  merge_segments(header, image, *reading.warnings);
  return image;
}

void write_nrrd(const fs::path& file, const Image& image) {
  const ImageGeometry layout = layout_of_volume(image);
  // Measured floats hardly shrink.
  const bool compressed = stored_encoding(image).kind != Encoding::Real;
  errno = 0;
  std::ofstream header(file, std::ios::binary);
  header << result_header(image, layout, compressed) << '\n';
  header.close();
  std::unique_ptr<gzFile_s, int (*)(gzFile)> stream(gzopen(file.c_str(), ("ab" + gzip_mode(image, compressed)).c_str()),
                                                    gzclose);
  if (!header || !stream) fail_to_write(file, errno);
  write_voxels(image, layout, image.channels, [&](std::string_view slice) {
    if (gzfwrite(slice.data(), slice.size(), 1, stream.get()) != 1) fail_to_write(file, errno);
  });
  if (gzclose(stream.release()) != Z_OK) fail_to_write(file, errno);
}

}  // namespace

FileFormat nrrd_format() { return {{".nrrd", ".nhdr"}, read_nrrd, write_nrrd, {"NRRD"}}; }

}  // namespace tapeline::images
