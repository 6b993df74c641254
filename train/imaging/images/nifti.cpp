// NIfTI. nifti_clib interprets and makes the headers. The voxels stream through zlib, because its own loader would hold
// a second copy of them, and turns values that are not finite into 0.
#include <nifti2_io.h>
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <tapeline/text.h>
#include <zlib.h>

#include <cerrno>
#include <cmath>
#include <cstring>
#include <mutex>

#include "train/imaging/images/voxels.h"

namespace tapeline::images {

struct NiftiHeader {
  std::shared_ptr<nifti_image> fields;
  int version = 1;
};

namespace {

using GzFile = std::unique_ptr<gzFile_s, int (*)(gzFile)>;

struct VoxelType {
  int code;
  Encoding::Kind kind;
  int bits;
  int samples = 1;
};
constexpr std::array<VoxelType, 12> kVoxelTypes = {{{DT_UINT8, Encoding::Unsigned, 8},
                                                    {DT_INT8, Encoding::Signed, 8},
                                                    {DT_UINT16, Encoding::Unsigned, 16},
                                                    {DT_INT16, Encoding::Signed, 16},
                                                    {DT_UINT32, Encoding::Unsigned, 32},
                                                    {DT_INT32, Encoding::Signed, 32},
                                                    {DT_UINT64, Encoding::Unsigned, 64},
                                                    {DT_INT64, Encoding::Signed, 64},
                                                    {DT_FLOAT32, Encoding::Real, 32},
                                                    {DT_FLOAT64, Encoding::Real, 64},
                                                    {DT_RGB24, Encoding::Unsigned, 8, 3},
                                                    {DT_RGBA32, Encoding::Unsigned, 8, 4}}};

const VoxelType& voxel_type(int code) {
  const auto* found = std::ranges::find(kVoxelTypes, code, &VoxelType::code);
  if (found == kVoxelTypes.end())
    fail<InputError>("has voxels of type {}, which is not supported", nifti_datatype_to_string(code));
  return *found;
}

void read_exactly(gzFile file, void* to, size_t bytes) {
  if (gzfread(to, bytes, 1, file) != 1) fail<InputError>("is truncated or damaged");
}

/// Checks first what nifti_clib would complain of on standard error, or overflow on.
template <class Header>
std::shared_ptr<nifti_image> read_fields(gzFile file, bool swapped, int version,
                                         nifti_image* (*convert)(Header, const char*)) {
  Header stored{};
  read_exactly(file, &stored, sizeof stored);
  Header header = stored;
  if (swapped) swap_nifti_header(&header, version);
  if (NIFTI_VERSION(header) != version || !NIFTI_ONEFILE(header) || header.dim[0] < 1 || header.dim[0] > 7 ||
      !(header.vox_offset >= 0 && header.vox_offset < 1 << 30)) {
    fail<InputError>("is damaged, or not a single-file NIfTI image");
  }
  const auto extent = [&](int axis) -> int64_t { return axis <= header.dim[0] ? header.dim[axis] : 1; };
  check_claimed_size({extent(1), extent(2), extent(3), extent(4), extent(5), extent(6), extent(7),
                      voxel_type(header.datatype).samples},
                     0, 0);
  for (int axis = 1; axis < 8; ++axis) header.dim[axis] = extent(axis);
  nifti_image* fields = convert(header, nullptr);
  if (fields == nullptr) fail<InputError>("has a damaged header");
  fields->iname_offset = std::max<int64_t>(header.vox_offset, sizeof header + 4);
  return {fields, nifti_image_free};
}

NiftiHeader read_header(gzFile file, bool& swapped) {
  static std::once_flag quiet;
  std::call_once(quiet, nifti_set_debug_level, 0);
  uint32_t size = 0;
  read_exactly(file, &size, sizeof size);
  gzrewind(file);
  swapped = size > 0xffff;
  if (swapped) nifti_swap_4bytes(1, &size);
  if (size == sizeof(nifti_1_header)) return {read_fields(file, swapped, 1, nifti_convert_n1hdr2nim), 1};
  if (size == sizeof(nifti_2_header)) return {read_fields(file, swapped, 2, nifti_convert_n2hdr2nim), 2};
  fail<InputError>("is damaged, or not a NIfTI file");
}

constexpr std::array<std::string_view, 4> kUnits = {"", "m", "mm", "um"};  // By NIfTI's code.

Grid find_grid(const nifti_image& fields, bool from_sform) {
  const std::string_view unit = fields.xyz_units < std::ssize(kUnits) ? kUnits[fields.xyz_units] : "";
  if (fields.sform_code <= 0 && fields.qform_code <= 0)
    return Grid::scaled({std::abs(fields.dz), std::abs(fields.dy), std::abs(fields.dx)}, unit);
  const nifti_dmat44& affine = from_sform ? fields.sto_xyz : fields.qto_xyz;
  Grid grid{.space = Grid::Space::Patient, .unit = std::string(unit)};
  for (int x = 0; x < 3; ++x) {
    grid.origin[x] = affine.m[x][3];
    for (int i = 0; i < 3; ++i) grid.steps[i][x] = affine.m[x][2 - i];
  }
  return grid;
}

/// ITK prefers the qform to an sform that is not the scanner's, or that shears.
std::optional<Grid> second_grid(const nifti_image& fields) {
  bool differs = false;
  for (int i = 0; i < 12; ++i)
    differs = differs || std::abs(fields.sto_xyz.m[i / 4][i % 4] - fields.qto_xyz.m[i / 4][i % 4]) > 1e-3;
  return differs && fields.sform_code > 0 && fields.qform_code > 0 ? std::optional(find_grid(fields, false))
                                                                   : std::nullopt;
}

/// The fields for an image that did not come from a NIfTI file.
nifti_image fields_of(const Grid& any_unit) {
  const Grid grid = std::ranges::count(kUnits, any_unit.unit) > 0 ? any_unit : any_unit.in_unit("mm");
  const Grid::Vector spacing = grid.spacing();
  nifti_image f{};
  std::tie(f.dz, f.dy, f.dx, f.dt) = std::tuple(spacing[0], spacing[1], spacing[2], 1);
  f.xyz_units = static_cast<int>((std::ranges::find(kUnits, grid.unit) - kUnits.begin()) % kUnits.size());
  if (grid.space != Grid::Space::Patient) return f;
  f.sform_code = NIFTI_XFORM_SCANNER_ANAT;
  for (int x = 0; x < 3; ++x) {
    f.sto_xyz.m[x][3] = grid.origin[x];
    for (int i = 0; i < 3; ++i) f.sto_xyz.m[x][2 - i] = grid.steps[i][x];
  }
  return f;
}

template <class Header>
std::string header_bytes(nifti_image fields, int (*convert)(const nifti_image*, Header*), std::string_view magic) {
  Header header{};
  fields.iname_offset = sizeof header + 4;
  TAPELINE_CHECK(convert(&fields, &header) == 0, "write_image: NIfTI cannot describe this image");
  std::ranges::copy(magic, header.magic);
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + std::string(4, '\0');
}

std::string result_header(const ImageGeometry& layout, int64_t channels, const Encoding& encoding) {
  const NiftiHeader* source = layout.nifti.get();
  nifti_image f = source != nullptr ? *source->fields : fields_of(layout.grid);
  const bool series = layout.time_points > 1;
  f.nx = layout.stored[2];
  f.ny = layout.stored[1];
  f.nz = layout.stored[0];
  f.nt = series ? layout.time_points : channels;
  f.nu = series ? channels : 1;
  f.nv = f.nw = 1;
  f.ndim = f.nu > 1 ? 5 : f.nt > 1 ? 4 : f.ndim == 2 ? 2 : 3;
  if (!series) f.dt = 1;
  f.datatype = std::ranges::find_if(kVoxelTypes, [&](const VoxelType& type) {
                 return type.kind == encoding.kind && type.bits == encoding.bits;
               })->code;
  f.nbyper = encoding.bits / 8;
  f.scl_slope = 1;
  f.scl_inter = f.cal_min = f.cal_max = 0;
  f.intent_code = NIFTI_INTENT_NONE;
  f.intent_name[0] = f.aux_file[0] = f.descrip[0] = '\0';
  const bool second = (source != nullptr && source->version == 2) || std::max({f.nx, f.ny, f.nz, f.nt}) > INT16_MAX;
  f.nifti_type = second ? NIFTI_FTYPE_NIFTI2_1 : NIFTI_FTYPE_NIFTI1_1;
  return second ? header_bytes(f, nifti_convert_nim2n2hdr, {"n+2\0\r\n\032\n", 8})
                : header_bytes(f, nifti_convert_nim2n1hdr, {"n+1\0", 4});
}

Image read_nifti(const std::filesystem::path& file, const Reading& reading) {
  const GzFile stream(gzopen(file.c_str(), "rb"), gzclose);
  if (!stream) fail<InputError>("cannot be opened");
  bool swapped = false;
  const NiftiHeader header = read_header(stream.get(), swapped);
  const nifti_image& fields = *header.fields;
  const VoxelType& type = voxel_type(fields.datatype);
  Encoding encoding{type.kind, type.bits};
  if (fields.scl_slope != 0 && type.samples == 1) encoding = {type.kind, type.bits, fields.scl_slope, fields.scl_inter};
  const bool gzipped = gzdirect(stream.get()) == 0;
  const int64_t volumes = fields.nt * fields.nu * fields.nv * fields.nw;
  check_claimed_size({fields.nz, fields.ny, fields.nx, volumes * type.samples}, type.bits,
                     8 * (gzipped ? kDeflateRatio : 1) * std::filesystem::file_size(file));

  // A large image in a small file is first skimmed, so that a header that lies costs no memory.
  const int64_t values = fields.nvox * type.samples;
  if (values > 1 << 25 && values / 8 > std::filesystem::file_size(file)) {
    char last = 0;
    gzseek(stream.get(), fields.iname_offset + values * type.bits / 8 - 1, SEEK_SET);
    read_exactly(stream.get(), &last, 1);
  }

  const Voxels voxels{.geometry = {.stored = {fields.nz, fields.ny, fields.nx},
                                   .grid = find_grid(fields, fields.sform_code > 0),
                                   .second_grid = second_grid(fields),
                                   .nifti = std::make_shared<NiftiHeader>(header)},
                      .source = {.gzipped = gzipped},
                      .encoding = encoding,
                      .swapped = swapped,
                      .samples = type.samples,
                      .volumes = volumes};
  gzseek(stream.get(), fields.iname_offset, SEEK_SET);
  Image image = voxels.read(reading, [&](void* to, size_t bytes) { read_exactly(stream.get(), to, bytes); });
  int status = Z_OK;
  gzgetc(stream.get());  // Reaches the checksum.
  gzerror(stream.get(), &status);
  if (status != Z_OK) fail<InputError>("is truncated or damaged");
  return image;
}

void write_nifti(const std::filesystem::path& file, const Image& image) {
  const ImageGeometry layout = layout_of_volume(image);
  errno = 0;
  GzFile stream(gzopen(file.c_str(), ("wb" + gzip_mode(image, lower_case(file.extension().string()) == ".gz")).c_str()),
                gzclose);
  const auto write = [&](std::string_view bytes) {
    if (!stream || gzfwrite(bytes.data(), bytes.size(), 1, stream.get()) != 1) fail_to_write(file, errno);
  };
  write(result_header(layout, image.channels, stored_encoding(image)));
  write_voxels(image, layout, 1, write);
  if (gzclose(stream.release()) != Z_OK) fail_to_write(file, errno);
}

}  // namespace

FileFormat nifti_format() {
  using namespace std::string_literals;
  // gzip, or the size of either header in either byte order.
  return {{".nii", ".nii.gz"},
          read_nifti,
          write_nifti,
          {"\x1f\x8b", "\x5c\x01\0\0"s, "\0\0\x01\x5c"s, "\x1c\x02\0\0"s, "\0\0\x02\x1c"s},
          [](const Image& result) { return result.source.gzipped ? ".nii.gz" : ".nii"; }};
}

}  // namespace tapeline::images
