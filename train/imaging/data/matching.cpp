#include "train/imaging/data/matching.h"

#include <unordered_set>

namespace tapeline {
namespace {

/// At each end of a name, which bounds the search.
constexpr size_t kMaxCuts = 4;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// 0, and the lengths of the starts or ends that all names share, and that stop at a separator or, `at_digits`, where a
/// number begins.
std::vector<size_t> cuts(const std::vector<std::string>& names, bool at_end, bool at_digits) {
  const auto letter = [&](const std::string& name, size_t i) {
    return i < name.size() ? name[at_end ? name.size() - 1 - i : i] : '\0';
  };
  std::vector<size_t> lengths;
  for (size_t i = 0; i < names[0].size(); ++i) {
    const char shared = letter(names[0], i);
    if (!std::ranges::all_of(names, [&](const std::string& name) { return letter(name, i) == shared; })) break;
    const bool before_number = at_digits && !is_digit(shared) && (is_digit(letter(names[0], i + 1)) || shared == ' ');
    if (before_number || std::string_view("_-./").find(shared) != std::string_view::npos) lengths.push_back(i + 1);
  }
  if (lengths.size() > kMaxCuts) lengths.erase(lengths.begin() + kMaxCuts / 2, lengths.end() - kMaxCuts / 2);
  lengths.insert(lengths.begin(), 0);
  return lengths;
}

std::vector<Affix> affixes(const Grouping& side, bool at_digits) {
  if (side.whole) return {Affix()};
  std::vector<std::string> names;
  for (const auto& entry : side.files) names.push_back(entry.first);
  const std::string& shortest = *std::ranges::min_element(names, {}, &std::string::size);
  std::vector<Affix> result;
  for (const size_t before : cuts(names, false, at_digits)) {
    for (const size_t after : cuts(names, true, at_digits)) {
      if (before + after < shortest.size())
        result.push_back({shortest.substr(0, before), shortest.substr(shortest.size() - after)});
    }
  }
  return result;
}

AffixPair best_affixes(const Grouping& first, const Grouping& second) {
  AffixPair best;
  for (const bool at_digits : {false, true}) {
    const std::vector<Affix> second_affixes = affixes(second, at_digits);
    for (const Affix& first_affix : affixes(first, at_digits)) {
      std::unordered_set<std::string_view> stripped;
      for (const auto& entry : first.files) stripped.insert(first_affix.strip(entry.first));
      for (const Affix& affix : second_affixes) {
        const size_t paired = std::ranges::count_if(
            second.files, [&](const auto& entry) { return stripped.contains(affix.strip(entry.first)); });
        if (paired > best.paired) best = {first_affix, affix, paired};
        if (best.paired == std::min(first.files.size(), second.files.size())) return best;
      }
    }
  }
  return best;
}

}  // namespace

std::vector<Grouping> groupings(const Listing& listing, bool may_be_channels) {
  Grouping by_key{.whole = listing.has_ids()}, by_stem, by_folder, by_number, by_stars;
  bool numbered = may_be_channels;
  for (const ListedFile& file : listing.files) {
    const std::filesystem::path key = file.key;
    by_key.files[file.key].push_back(file);
    by_stem.files[key.filename()].push_back(file);
    by_folder.files[key.parent_path()].push_back(file);
    std::filesystem::path starred;
    auto name = key.begin();
    for (const auto& part : std::filesystem::path(by_key.whole ? "" : listing.pattern)) {
      if (part.string().find('*') != std::string::npos) starred /= *name;
      ++name;
    }
    by_stars.files[starred].push_back(file);
    const size_t cut = file.key.size() - std::min<size_t>(file.key.size(), 5);
    numbered = numbered && cut > 0 && file.key[cut] == '_' &&
               file.key.find_first_not_of("0123456789", cut + 1) == std::string::npos;
    by_number.files[file.key.substr(0, cut)].push_back(
        {file.key, file.path, std::string(kIdMark) + file.key.substr(cut)});
  }
  const size_t count = listing.files.size();
  const bool nested = !by_folder.files.contains("");
  std::vector<Grouping> possible = {by_key};
  if (nested && by_stem.files.size() == count) possible.push_back(by_stem);
  if (nested && by_folder.files.size() == count) possible.push_back(by_folder);
  if (!by_key.whole && numbered && by_number.files.size() < count) possible.push_back(by_number);
  if (nested && !by_stars.files.contains("") && by_stars.files.size() == count) possible.push_back(by_stars);
  return possible;
}

Pairing best_pairing(const std::vector<Grouping>& firsts, const std::vector<Grouping>& seconds) {
  std::optional<Pairing> best;
  for (const Grouping& first : firsts) {
    for (const Grouping& second : seconds) {
      Pairing pairing{first, second, best_affixes(first, second)};
      if (!best || (pairing.affixes.paired > 0 && pairing.orphans() < best->orphans())) best = std::move(pairing);
      if (best->orphans() == 0) return *best;
    }
  }
  return *best;
}

}  // namespace tapeline
