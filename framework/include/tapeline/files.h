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

/// Writes a draft, syncs it and renames it, so that a crash leaves the old file or the new one. Writers of one file
/// take turns. Throws SystemError, naming the file and the cause, such as a full disk; the old file is then untouched.
void replace_file(const std::filesystem::path& file, std::string_view bytes);

/// The same, for contents that are not in memory at once. The first write that fails ends `write`.
void replace_file_by_stream(const std::filesystem::path& file, const std::function<void(std::ostream&)>& write);

/// Makes `draft`, which has the name of the file that it will become, in a folder of its own. Files that it puts beside
/// the draft end up beside that file.
using FileWriter = std::function<void(const std::filesystem::path& draft)>;
void replace_file_with(const std::filesystem::path& file, const FileWriter& write);

/// For a FileWriter: writes in place, and throws SystemError.
void write_stream(const std::filesystem::path& file, const std::function<void(std::ostream&)>& write);

/// Writes to a place that a user chose, and makes its folder. It replaces only what these two functions wrote and
/// nobody has changed since, and throws InputError for any other file, unless that has the new contents already.
void write_output(const std::filesystem::path& file, std::string_view bytes);
/// Returns whether anything changed.
bool write_output_with(const std::filesystem::path& file, const FileWriter& write);

/// Whether the name is free, or is that of an empty file or an unchanged output.
bool is_replaceable(const std::filesystem::path& file);
/// Throws `write_output`'s error, before the work that would lead up to it.
void require_replaceable(const std::filesystem::path& file);

/// Whether anything has that name, even a link that leads nowhere.
bool is_taken(const std::filesystem::path& path);

/// Makes the folder and its parents. Throws InputError for a path that cannot be one, SystemError for a failing disk.
void create_folder(const std::filesystem::path& folder);

/// Throws the SystemError for a write that failed with this `errno`.
[[noreturn]] void fail_to_write(const std::filesystem::path& file, int error_number);

}  // namespace tapeline

#pragma GCC visibility pop
