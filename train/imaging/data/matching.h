#pragma once

#include <span>

#include "train/imaging/data/listing.h"

/// How the files of two listings are paired by name.
namespace tapeline {

/// The start and end that all names of one side share, and that are left out to pair them.
struct Affix {
  std::string before;
  std::string after;

  std::string_view strip(std::string_view name) const {
    return name.substr(before.size(), name.size() - before.size() - after.size());
  }
  std::string around(std::string_view middle) const { return before + std::string(middle) + after; }
  bool operator==(const Affix&) const = default;
};

/// One way to gather a listing's files by case.
struct Grouping {
  std::map<std::string, std::vector<ListedFile>> files;
  /// Whether the names have no affix, since a pattern's `{id}` gave them.
  bool whole = false;
};

/// The likeliest first: by key. A folder's files may also be channels that are numbered `_0000`, `_0001` and so on, and
/// those in subfolders may go by their own names, by their folders', or by the names that a pattern's stars match.
std::vector<Grouping> groupings(const Listing& listing, bool may_be_channels);

struct AffixPair {
  Affix first;
  Affix second;
  size_t paired = 0;
};

struct Pairing {
  Grouping first, second;
  AffixPair affixes;

  size_t orphans() const { return first.files.size() + second.files.size() - 2 * affixes.paired; }
};

/// The groupings and affixes that leave the fewest orphans. No affix is preferred, then one that ends at a separator.
Pairing best_pairing(const std::vector<Grouping>& firsts, const std::vector<Grouping>& seconds);

/// Leaves no file in listings of two kinds. Throws InputError if the names do not tell images from targets.
void separate_kinds(std::span<Listing> images, Listing& targets, Listing* scored, bool masks);

}  // namespace tapeline
