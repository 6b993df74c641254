#include "train/imaging/images/voxels.h"

#include <tapeline/check.h>
#include <zlib.h>

#include <fstream>

namespace tapeline::images {
namespace {

namespace fs = std::filesystem;

/// Inflates gzip or zlib data that starts within a file. zlib's own `gzread` knows only the first.
class Inflater {
 public:
  Inflater(const fs::path& file, int64_t offset) : file_(file, std::ios::binary) {
    file_.seekg(offset);
    constexpr int kEitherHeader = 32;
    if (inflateInit2(&stream_, MAX_WBITS + kEitherHeader) != Z_OK) throw std::bad_alloc();
  }
  Inflater(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  void read(void* to, size_t bytes) {
    stream_.next_out = static_cast<Bytef*>(to);
    for (size_t wanted = 0; bytes > 0; bytes -= wanted - stream_.avail_out) {
      if (ended_) inflateReset(&stream_);  // Gzip data may have several members.
      stream_.avail_out = wanted = std::min<size_t>(bytes, 1 << 30);
      step();
    }
  }

  /// Reaches the checksum.
  void finish() {
    for (Bytef more = 0; !ended_;) {
      stream_.next_out = &more;
      stream_.avail_out = 1;
      step();
      if (stream_.avail_out == 0) fail<InputError>("holds more voxels than its header says");
    }
  }

 private:
  void step() {
    if (stream_.avail_in == 0) {
      stream_.avail_in = file_.read(buffer_.data(), std::ssize(buffer_)).gcount();
      stream_.next_in = reinterpret_cast<Bytef*>(buffer_.data());
    }
    const int status = inflate(&stream_, Z_NO_FLUSH);
    ended_ = status == Z_STREAM_END;
    if (status != Z_OK && !ended_) fail<InputError>("is truncated or damaged");
  }

  std::ifstream file_;
  std::vector<char> buffer_ = std::vector<char>(1 << 16);
  z_stream stream_{};
  bool ended_ = false;
};

}  // namespace

Image Voxels::read(const Reading& reading, const std::function<void(void*, size_t)>& next) const {
  ImageGeometry found = geometry;
  found.kind = ImageGeometry::Voxels;
  found.grid = with_slice_step(found.grid);
  found.orientation = Orientation::of(found.grid);
  const Shape& size = found.stored;
  // The formats do not tell channels from time points, but the model does.
  const bool flat_series =
      reading.dims == 2 && reading.stacks && std::ranges::count(size, 1) > 0 && reading.channels != 0;
  const bool series = (flat_series || reading.series) && reading.channels != volumes * samples &&
                      (flat_series || reading.channels <= samples);
  found.time_points = series ? volumes : 1;
  Image image{.channels = series ? samples : volumes * samples, .type = encoding.type(), .source = source};
  image.source.geometry = std::make_shared<ImageGeometry>(found);
  const Placement place(found.orientation, size, image.channels);
  image.size = place.upright;
  image.size[0] *= found.time_points;
  image.values.resize(image.pixels() * image.channels);

  const int64_t sample_bytes = encoding.bits / 8;
  std::vector<char> bytes(size[2] * samples * sample_bytes);
  for (int64_t volume = 0; volume < volumes; ++volume) {
    for (int64_t row = 0; row < size[0] * size[1]; ++row) {
      next(bytes.data(), bytes.size());
      for (auto sample = bytes.begin(); swapped && sample != bytes.end(); sample += sample_bytes)
        std::reverse(sample, sample + sample_bytes);
      float* to =
          &image.values[place.at(row / size[1], row % size[1]) + volume * samples * (series ? size.product() : 1)];
      for (int64_t s = 0; s < samples; ++s)
        load_samples(encoding, bytes.data(), s, samples, to + s, place.stride[2], size[2]);
    }
  }
  return image;
}

Image Voxels::read(const Reading& reading, const fs::path& file, int64_t offset) const {
  const Shape& size = geometry.stored;
  const auto file_size = static_cast<int64_t>(fs::file_size(file));
  check_claimed_size({volumes, size[0], size[1], size[2], samples}, encoding.bits,
                     8 * (source.gzipped ? kDeflateRatio : 1) * (file_size - std::max<int64_t>(offset, 0)));
  const int64_t values = volumes * size.product() * samples, bytes = values * encoding.bits / 8;
  if (!source.gzipped) {
    std::ifstream stream(file, std::ios::binary);
    stream.seekg(offset < 0 ? file_size - bytes : offset);
    return read(reading, [&](void* to, size_t count) {
      if (!stream.read(static_cast<char*>(to), static_cast<std::streamsize>(count))) fail<InputError>("cannot be read");
    });
  }
  if (offset < 0) fail<InputError>("its header does not say where the compressed voxels start");
  // A large image in a small file is first skimmed, so that a header that lies costs no memory.
  if (values > 1 << 25 && values / 8 > file_size) {
    Inflater skimmer(file, offset);
    std::vector<char> unused(1 << 16);
    for (int64_t left = bytes; left > 0; left -= std::ssize(unused))
      skimmer.read(unused.data(), std::min(left, std::ssize(unused)));
  }
  Inflater inflater(file, offset);
  Image image = read(reading, [&](void* to, size_t count) { inflater.read(to, count); });
  inflater.finish();
  return image;
}

std::string read_text_header(const fs::path& file) {
  std::string text(std::min<size_t>(fs::file_size(file), kMaxHeaderBytes), '\0');
  text.resize(std::ifstream(file, std::ios::binary).read(text.data(), std::ssize(text)).gcount());
  return text;
}

fs::path data_file(const fs::path& header, std::string_view name) {
  const fs::path file = header.parent_path() / name;
  if (std::error_code error; fs::is_regular_file(file, error)) return file;
  if (name.starts_with("LIST") || name.find('%') != std::string_view::npos)
    fail<InputError>("spreads its voxels over several files, which is not supported; save it as one");
  fail<InputError>("names the data file {:.300}, which is missing", file.string());
}

Grid flipped_between_lps_and_ras(Grid grid) {
  if (grid.space != Grid::Space::Patient) return grid;
  for (Grid::Vector* part : {&grid.steps[0], &grid.steps[1], &grid.steps[2], &grid.origin})
    *part = {0 - (*part)[0], 0 - (*part)[1], (*part)[2]};  // A plain minus would make -0.
  return grid;
}

ImageGeometry layout_of_volume(const Image& image) {
  return layout_of_result(image, image.source.geometry && image.source.geometry->kind == ImageGeometry::Voxels);
}

// Masks of bytes are runs, and floats are noise: a search for other matches doubles the time, and finds little.
std::string gzip_mode(const Image& image, bool compressed) {
  const Encoding encoding = stored_encoding(image);
  return !compressed ? "T" : encoding.bits <= 8 || encoding.kind == Encoding::Real ? "1R" : "1";
}

void write_voxels(const Image& image, const ImageGeometry& layout, int64_t together,
                  const std::function<void(std::string_view)>& write) {
  const Shape& size = layout.stored;
  const Placement place(layout.orientation, size, image.channels);
  const int64_t sample_bytes = stored_encoding(image).bits / 8;
  std::string slice(size[1] * size[2] * together * sample_bytes, '\0');
  for (int64_t first = 0; first < image.channels; first += together) {
    for (int64_t page = 0; page < layout.time_points * size[0]; ++page) {
      const float* volume = &image.values[page / size[0] * size.product() * image.channels + first];
      for (int64_t row = 0; row < size[1]; ++row) {
        for (int64_t c = 0; c < together; ++c) {
          store_samples(image.type, volume + place.at(page % size[0], row) + c, place.stride[2],
                        &slice[(row * size[2] * together + c) * sample_bytes], together, size[2]);
        }
      }
      write(slice);
    }
  }
}

}  // namespace tapeline::images
