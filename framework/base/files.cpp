
#include <fcntl.h>
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <unistd.h>
#include <xxhash.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <memory>

namespace tapeline {
namespace {

namespace fs = std::filesystem;

std::string describe(int error_number) { return std::generic_category().message(error_number); }

/// Returns `errno`, or 0.
int sync_path(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return errno;
  const int error = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  return error == EINVAL || error == ENOTSUP ? 0 : error;  // Some file systems have no sync.
}

}  // namespace

std::string read_file(const fs::path& file, uint64_t max_bytes) {
  const std::unique_ptr<FILE, int (*)(FILE*)> stream(std::fopen(file.c_str(), "rbe"), std::fclose);
  if (!stream) fail<InputError>("{}: cannot be read: {}", file.string(), describe(errno));
  std::error_code no_size;  // A pipe has none, and is read to its end.
  const uint64_t size = fs::file_size(file, no_size);
  std::string bytes;
  for (uint64_t piece = no_size ? 1 << 16 : size + 1; !std::feof(stream.get()); piece = 1 << 16) {
    const size_t filled = bytes.size();
    if (std::max<uint64_t>(filled, no_size ? 0 : size) > max_bytes) break;
    bytes.resize(filled + piece);
    bytes.resize(filled + std::fread(bytes.data() + filled, 1, piece, stream.get()));
    if (std::ferror(stream.get())) fail<InputError>("{}: cannot be read: {}", file.string(), describe(errno));
  }
  if (!std::feof(stream.get()) || bytes.size() > max_bytes) {
    fail<InputError>("{}: is larger than the limit of {} bytes", file.string(), max_bytes);
  }
  return bytes;
}

void fail_to_write(const fs::path& file, int error_number) {
  const bool full = error_number == ENOSPC || error_number == EDQUOT;
  fail<SystemError>("cannot write {}: {}{}", file.string(), full ? "the disk is full: " : "",
                    describe(error_number == 0 ? EIO : error_number));
}

void replace_file_with(const fs::path& file, const std::function<void(const fs::path&)>& write) {
  // A fixed name, so that what a killed process left behind is reused; and a short one, whatever the file's length.
  const std::string name = file.filename().string();
  const fs::path temporary =
      file.parent_path() / fmt::format(".tapeline-{:016x}.part", XXH3_64bits(name.data(), name.size()));
  ::unlink(temporary.c_str());
  try {
    write(temporary);
    if (const int error = sync_path(temporary)) fail_to_write(file, error);
    if (std::rename(temporary.c_str(), file.c_str()) != 0) fail_to_write(file, errno);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
  if (const int error = sync_path(file.has_parent_path() ? file.parent_path() : ".")) fail_to_write(file, error);
}

void replace_file_by_stream(const fs::path& file, const std::function<void(std::ostream&)>& write) {
  replace_file_with(file, [&](const fs::path& temporary) {
    std::ofstream stream;
    stream.exceptions(std::ios::failbit | std::ios::badbit);
    try {
      stream.open(temporary, std::ios::binary);
      write(stream);
      stream.close();
    } catch (const std::ios::failure&) {
      fail_to_write(file, errno);
    }
  });
}

void replace_file(const fs::path& file, std::string_view bytes) {
  replace_file_by_stream(file, [&](std::ostream& stream) { stream << bytes; });
}

bool is_taken(const fs::path& path) {
  std::error_code unknown;
  return fs::exists(fs::symlink_status(path, unknown));
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error.value() == ENOSPC || error.value() == EDQUOT || error.value() == EIO) fail_to_write(folder, error.value());
  if (error) fail<InputError>("cannot make the folder {}: {}", folder.string(), error.message());
}

}  // namespace tapeline
