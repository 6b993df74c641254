// The image files that a folder or a pattern stands for.
#pragma once

#include "train/imaging/data/pairing.h"

namespace tapeline {

inline constexpr std::string_view kIdMark = "{id}";

/// What a path gives a pattern's `{id}` and `*`.
struct PatternMatch {
  std::string id;
  /// The pattern, with the text that each `*` stood for in its place.
  std::string variant;
  /// Those texts alone.
  std::string starred;
};

/// Neither `{id}` nor `*` reaches over a slash. Every `{id}` stands for the same text, which is as long as it can be.
std::optional<PatternMatch> match_pattern(std::string_view pattern, std::string_view path);

/// With slashes, and without an image's extension.
std::string without_extension(const std::filesystem::path& path);

struct ListedFile {
  /// Its `{id}`, or else its path below the listing's `base`, without the extension.
  std::string key;
  std::filesystem::path path;
  /// As in PatternMatch, but `starred` without the extension.
  std::string variant, starred;
};

/// The image files that a folder, a pattern or a file's own path stands for. Hidden files are never among them.
struct Listing {
  /// If it finds no image, that is a problem.
  Listing(const std::filesystem::path& source, Findings& findings);

  bool has_ids() const { return pattern.find(kIdMark) != std::string::npos; }

  std::filesystem::path source;
  std::filesystem::path base;
  /// Below `base`; empty for a folder.
  std::string pattern;
  /// In byte order of their keys.
  std::vector<ListedFile> files;
  /// Images that a pattern does not match, or that lie in a subfolder which is not searched.
  std::vector<std::filesystem::path> passed_over;
  /// Files in an image format that is not read.
  std::vector<std::filesystem::path> unreadable;
};

/// Counts and names what the listings skipped, except for the files that `cases` use.
void report_skipped(const std::vector<Listing>& listings, const std::vector<CaseFiles>& cases, Findings& findings);

}  // namespace tapeline
