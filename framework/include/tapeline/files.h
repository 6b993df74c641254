#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <limits>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)

namespace tapeline {

/// Throws InputError, naming the file, if it cannot be read or has more than `max_bytes`.
std::string read_file(const std::filesystem::path& file, uint64_t max_bytes = std::numeric_limits<uint64_t>::max());

/// Writes a hidden neighbour, syncs it and renames it, so that a crash leaves the old file or the new one.
/// Throws SystemError, naming the file and the cause, such as a full disk; the old file is then untouched.
void replace_file(const std::filesystem::path& file, std::string_view bytes);

/// The same, for contents that are not in memory at once. The first write that fails ends `write`.
void replace_file_by_stream(const std::filesystem::path& file, const std::function<void(std::ostream&)>& write);

/// The same, for a writer that wants a path.
void replace_file_with(const std::filesystem::path& file,
                       const std::function<void(const std::filesystem::path& temporary)>& write);

/// Whether anything has that name, even a link that leads nowhere.
bool is_taken(const std::filesystem::path& path);

/// Makes the folder and its parents. Throws InputError for a path that cannot be one, SystemError for a failing disk.
void create_folder(const std::filesystem::path& folder);

/// Throws the SystemError for a write that failed with this `errno`.
[[noreturn]] void fail_to_write(const std::filesystem::path& file, int error_number);

}  // namespace tapeline

#pragma GCC visibility pop
