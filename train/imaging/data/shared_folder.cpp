// Tells images from targets where their folders or patterns hold the same files.
#include <tapeline/check.h>
#include <tapeline/text.h>

#include <functional>
#include <set>

#include "train/imaging/data/matching.h"
#include "train/imaging/data/roles.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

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
      "{}: is given for both images and targets, and the names do not tell which is which. Give each kind a folder or "
      "a pattern, {}",
      images.source.string(), advice);
}

/// Files that both listings hold stay with the one that has no others. Returns false if neither is so.
bool separate(Listing& first, Listing& second) {
  const auto identities = [](const Listing& listing) {
    std::error_code unknown;
    std::vector<std::string> paths;
    for (const ListedFile& file : listing.files) paths.push_back(fs::weakly_canonical(file.path, unknown));
    return paths;
  };
  const std::array paths = {identities(first), identities(second)};
  const std::array<std::set<std::string>, 2> sets = {
      {{paths[0].begin(), paths[0].end()}, {paths[1].begin(), paths[1].end()}}};
  const size_t shared = std::ranges::count_if(sets[0], [&](const std::string& path) { return sets[1].contains(path); });
  if (shared == 0) return true;
  if ((shared == sets[0].size()) == (shared == sets[1].size())) return false;
  const int wider = shared == sets[0].size() ? 1 : 0;
  std::vector<ListedFile>& files = (wider == 0 ? first : second).files;
  std::vector<ListedFile> kept;
  for (size_t i = 0; i < files.size(); ++i) {
    if (!sets[1 - wider].contains(paths[wider][i])) kept.push_back(files[i]);
  }
  files = std::move(kept);
  return true;
}

}  // namespace

void separate_kinds(std::span<Listing> images, Listing& targets, Listing* scored, bool masks) {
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
}

}  // namespace tapeline
