// Tells images from targets where their folders or patterns hold the same files.
#include <tapeline/check.h>
#include <tapeline/text.h>

#include <functional>
#include <set>
#include <utility>

#include "train/imaging/data/matching.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// Of the words in one folder's names, which bounds the search for the one that marks targets.
constexpr size_t kMaxWordsTried = 12;

/// The runs of letters in a file's path below its folder, in lower case.
std::set<std::string> words_of(const ListedFile& file) {
  std::set<std::string> words;
  std::string word;
  for (const char c : lower_case(file.key + file.path.extension().string() + ".")) {
    if (c >= 'a' && c <= 'z') {
      word += c;
    } else if (!word.empty()) {
      words.insert(std::exchange(word, ""));
    }
  }
  return words;
}

enum class Role { Target, Image, Unknown };

Role role_of(const std::string& word, bool masks) {
  const auto starts_with_any = [&](std::initializer_list<std::string_view> starts) {
    return std::ranges::any_of(starts, [&](std::string_view start) { return word.starts_with(start); });
  };
  if (starts_with_any(
          {"anno", "clean", "ground", "gt", "label", "lbl", "manual", "mask", "mean", "seg", "target", "truth"}))
    return Role::Target;
  if (starts_with_any({"image", "img", "input", "nois", "raw"}) || (masks && starts_with_any({"jpg", "jpeg"})))
    return Role::Image;
  return Role::Unknown;
}

/// Divides the files that both listings hold by the word that pairs them best.
void divide_by_word(Listing& images, Listing& targets, bool masks) {
  std::map<std::string, int64_t> counts;
  for (const ListedFile& file : images.files) {
    for (const std::string& word : words_of(file)) ++counts[word];
  }
  std::vector<std::tuple<Role, int64_t, std::string>> words;
  for (const auto& [word, count] : counts) {
    if (count < std::ssize(images.files))
      words.emplace_back(role_of(word, masks), std::abs(2 * count - std::ssize(images.files)), word);
  }
  std::ranges::sort(words);
  words.resize(std::min(words.size(), kMaxWordsTried));

  std::string advice = "such as {id}.png and {id}_mask.png";
  for (const auto& [role, imbalance, word] : words) {
    Listing first = images, second = targets;
    const auto is_target = [marks_images = role == Role::Image, marker = word](const ListedFile& file) {
      return words_of(file).contains(marker) != marks_images;
    };
    std::erase_if(first.files, is_target);
    std::erase_if(second.files, std::not_fn(is_target));
    const Pairing pairing = best_pairing(groupings(first, true), groupings(second, false));
    if (pairing.orphans() >= 2 * pairing.affixes.paired) continue;
    // A mask is named after its image. A regression's image may as well be named after its target.
    if (role != Role::Unknown || (masks && pairing.affixes.first == Affix() && pairing.affixes.second != Affix())) {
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
