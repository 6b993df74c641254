// Matches the files of two listings by name: by whole stem, then without the start and end that all of one side share,
// in each of `groupings`. Where both listings hold the same files, one word in the names divides them.
#include <tapeline/check.h>
#include <tapeline/text.h>

#include <set>
#include <unordered_set>

#include "train/imaging/data/listing.h"
#include "train/imaging/data/roles.h"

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

/// Of the words in one folder's names, which bounds the search for the one that marks targets.
constexpr size_t kMaxWordsTried = 12;

std::set<std::string> words_of(const ListedFile& file) {
  const std::vector<std::string> words = words_in(lower_case(file.key + file.path.extension().string()));
  return {words.begin(), words.end()};
}

/// In the order in which words are tried.
enum class Marks { Targets, Images, Either };

Marks marked_by(const std::string& word, bool masks) {
  if ((roles_in(word) & kTargetRoles) != 0) return Marks::Targets;
  return (roles_in(word) & kImageRole) != 0 || (masks && (word == "jpg" || word == "jpeg")) ? Marks::Images
                                                                                            : Marks::Either;
}

/// Divides the files that both listings hold by the word that pairs them best.
void divide_by_word(Listing& images, Listing& targets, bool masks) {
  std::map<std::string, int64_t> counts;
  for (const ListedFile& file : images.files) {
    for (const std::string& word : words_of(file)) ++counts[word];
  }
  std::vector<std::tuple<Marks, int64_t, std::string>> words;
  for (const auto& [word, count] : counts) {
    if (count < std::ssize(images.files))
      words.emplace_back(marked_by(word, masks), std::abs(2 * count - std::ssize(images.files)), word);
  }
  std::ranges::sort(words);
  words.resize(std::min(words.size(), kMaxWordsTried));

  std::string advice = "such as {id}.png and {id}_mask.png";
  for (const auto& [role, imbalance, word] : words) {
    Listing first = images, second = targets;
    const auto is_target = [marks_images = role == Marks::Images, marker = word](const ListedFile& file) {
      return words_of(file).contains(marker) != marks_images;
    };
    std::erase_if(first.files, is_target);
    std::erase_if(second.files, std::not_fn(is_target));
    const Pairing pairing = best_pairing(groupings(first, true), groupings(second, false));
    if (pairing.orphans() >= 2 * pairing.affixes.paired) continue;
    // A mask is named after its image. A regression's image may as well be named after its target.
    if (role != Marks::Either || (masks && pairing.affixes.first == Affix() && pairing.affixes.second != Affix())) {
      std::tie(images, targets) = std::pair(first, second);
      return;
    }
    advice = fmt::format("here {}{} and {}{} or the reverse", pairing.affixes.first.around(kIdMark),
                         first.files[0].path.extension().string(), pairing.affixes.second.around(kIdMark),
                         second.files[0].path.extension().string());
    break;
  }
  fail<InputError>(
      "{}: would have to hold both images and targets, but the names do not tell which is which. "
      "Give each kind a folder or a pattern, {}",
      images.source.string(), advice);
}

/// Files that both listings hold stay with the one that has no others. Returns false if neither is so.
bool separate(Listing& first, Listing& second) {
  const auto identity = [](const ListedFile& file) {
    std::error_code unknown;
    return std::filesystem::weakly_canonical(file.path, unknown).string();
  };
  std::array<std::set<std::string>, 2> sets;
  for (const ListedFile& file : first.files) sets[0].insert(identity(file));
  for (const ListedFile& file : second.files) sets[1].insert(identity(file));
  const size_t shared = std::ranges::count_if(sets[0], [&](const std::string& path) { return sets[1].contains(path); });
  if (shared == 0) return true;
  if ((shared == sets[0].size()) == (shared == sets[1].size())) return false;
  const int narrower = shared == sets[0].size() ? 0 : 1;
  std::erase_if((narrower == 0 ? second : first).files,
                [&](const auto& file) { return sets[narrower].contains(identity(file)); });
  return true;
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

void separate_kinds(std::span<Listing> images, Listing& targets, Listing* scored, bool masks) try {
  if (scored != nullptr) separate(targets, *scored);
  for (Listing& listing : images) {
    if (scored != nullptr) separate(listing, *scored);
    if (separate(listing, targets)) continue;
    if (listing.has_ids() || targets.has_ids() || listing.files.size() != targets.files.size()) {
      fail<InputError>("{} and {} match the same files, and no file may be among both images and targets",
                       listing.source.string(), targets.source.string());
    }
    divide_by_word(listing, targets, masks);
  }
} catch (const InputError&) {
  if (targets.annotations.empty()) throw;
  targets.files = targets.annotations;  // They lie among their images.
}

}  // namespace tapeline
