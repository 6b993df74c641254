#pragma once

#include <functional>

#include "train/imaging/images/formats.h"

/// What NIfTI, NRRD and MetaImage share: a header, then the voxels one after another.
namespace tapeline::images {

/// The most that a text header may hold.
inline constexpr size_t kMaxHeaderBytes = 1 << 20;

/// What a header says of its voxels.
struct Voxels {
  ImageGeometry geometry;  ///< Its orientation follows from its grid.
  ImageSource source;
  Encoding encoding;
  bool swapped = false;  ///< Whether the byte order is not this machine's.
  int64_t samples = 1;   ///< Values side by side in each voxel.
  int64_t volumes = 1;   ///< Whole volumes that follow each other: channels, or time points.

  /// `next` gives the following bytes, or throws.
  Image read(const Reading& reading, const std::function<void(void* to, size_t bytes)>& next) const;
  /// From `offset` in a file, or for -1 from its end. `source.gzipped` means a gzip or zlib stream there.
  Image read(const Reading& reading, const std::filesystem::path& file, int64_t offset) const;
};

/// The start of a file, as far as a header may reach.
std::string read_text_header(const std::filesystem::path& file);
/// The data file that a header names.
std::filesystem::path data_file(const std::filesystem::path& header, std::string_view name);

/// Turns a grid between LPS, which ITK's formats use, and RAS. A grid in another space stays as it is.
Grid flipped_between_lps_and_ras(Grid grid);

/// As its source was stored, if that was in one of these formats.
ImageGeometry layout_of_volume(const Image& image);
/// The end of zlib's file mode for an image's voxels.
std::string gzip_mode(const Image& image, bool compressed);
/// Gives the stored bytes, slice by slice, with `together` channels side by side: one, or all.
void write_voxels(const Image& image, const ImageGeometry& layout, int64_t together,
                  const std::function<void(std::string_view)>& write);

}  // namespace tapeline::images
