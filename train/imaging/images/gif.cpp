// GIF, through giflib.
#include <gif_lib.h>
#include <tapeline/check.h>
#include <tapeline/files.h>

#include "train/imaging/images/formats.h"

namespace tapeline::images {
namespace {

/// The most that GIF's LZW can shrink data by.
constexpr double kBestRatio = 4096;

int read_bytes(GifFileType* gif, GifByteType* to, int wanted) {
  auto& rest = *static_cast<std::string_view*>(gif->UserData);
  const size_t count = rest.copy(reinterpret_cast<char*>(to), wanted);
  rest.remove_prefix(count);
  return static_cast<int>(count);
}

[[noreturn]] void fail_to_decode(int error) {
  const char* cause = GifErrorString(error);
  fail<InputError>("is truncated or damaged: {}", cause != nullptr ? cause : "giflib gives no cause");
}

void check(GifFileType* gif, int status) {
  if (status != GIF_OK) fail_to_decode(gif->Error);
}

/// Decodes the frame that comes next. giflib's DGifSlurp would allocate whatever each header claims.
std::vector<uint8_t> read_frame(GifFileType* gif, size_t file_size, Picture& picture) {
  check(gif, DGifGetImageDesc(gif));
  const GifImageDesc& frame = gif->Image;
  picture.height = std::max(gif->SHeight, frame.Top + frame.Height);
  picture.width = std::max(gif->SWidth, frame.Left + frame.Width);
  check_claimed_size({picture.height, picture.width}, 1, kBestRatio * file_size);
  check_claimed_size({frame.Height, frame.Width}, 0, 0);
  std::vector<uint8_t> indices(picture.height * picture.width, static_cast<uint8_t>(gif->SBackGroundColor));
  // Each pass has a first row and a step.
  using Passes = std::vector<std::array<int64_t, 2>>;
  for (const auto& [first, step] : frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
    for (int64_t row = first; row < frame.Height; row += step)
      check(gif, DGifGetLine(gif, &indices[(frame.Top + row) * picture.width + frame.Left], frame.Width));
  }
  // Only the colours in use decide whether the picture is grey.
  const ColorMapObject* colors = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  if (colors == nullptr) fail<InputError>("is damaged: its palette is missing");
  picture.palette.resize(256);
  for (const uint8_t index : indices) {
    if (index >= colors->ColorCount) continue;
    const GifColorType& color = colors->Colors[index];
    picture.palette[index] = {color.Red, color.Green, color.Blue};
  }
  return indices;
}

}  // namespace

Image decode_gif(std::string_view bytes) {
  std::string_view rest = bytes;
  int error = 0;
  const std::unique_ptr<GifFileType, void (*)(GifFileType*)> handle(
      DGifOpen(&rest, read_bytes, &error), [](GifFileType* gif) { DGifCloseFile(gif, nullptr); });
  GifFileType* gif = handle.get();
  if (gif == nullptr) fail_to_decode(error);
  Picture picture;
  std::vector<uint8_t> indices;
  for (GifRecordType record = UNDEFINED_RECORD_TYPE; record != TERMINATE_RECORD_TYPE;) {
    check(gif, DGifGetRecordType(gif, &record));
    if (record == IMAGE_DESC_RECORD_TYPE) {
      if (!indices.empty())
        fail<InputError>("is an animated GIF, which is not supported; save its frames as a TIFF stack");
      indices = read_frame(gif, bytes.size(), picture);
    } else if (record == EXTENSION_RECORD_TYPE) {
      int code = 0;
      GifByteType* block = nullptr;
      check(gif, DGifGetExtension(gif, &code, &block));
      while (block != nullptr) check(gif, DGifGetExtensionNext(gif, &block));
    }
  }
  if (indices.empty()) fail<InputError>("is damaged: it holds no picture");
  Image image = picture.image(indices.data());
  resolve_palette(image, false);  // Encoders number the colours as they like, so the indices mean nothing.
  return image;
}

FileFormat gif_format() {
  const auto read = [](const std::filesystem::path& file, const Reading&) { return decode_gif(read_file(file)); };
  return {{".gif"}, read, {}, {"GIF8"}, picture_extension};
}

}  // namespace tapeline::images
