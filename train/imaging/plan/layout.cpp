#include "train/imaging/plan/layout.h"

#include <tapeline/check.h>
#include <tapeline/image.h>
#include <tapeline/text.h>

#include <algorithm>
#include <set>

namespace tapeline::plan {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

// Without a plural's s. Of several folders, the one with the earliest word is taken.
const Words kImageWords = {"image", "img",    "jpegimage", "volume", "scan", "photo",
                           "raw",   "source", "input",     "noisy",  "low",  "x"};
const Words kTargetWords = {"manual",   "label",  "groundtruth",  "truth", "gt",         "segmentationclass",
                            "mask",     "seg",    "segmentation", "annot", "annotation", "ann",
                            "instance", "target", "clean",        "high",  "y"};
const Words kTrainWords = {"train", "training", "tr"};
const Words kValWords = {"val", "valid", "validation"};
const Words kTestWords = {"test", "testing", "ts"};

std::vector<fs::path> subfolders(const fs::path& folder) {
  std::vector<fs::path> found;
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    if (entry.is_directory(unreadable) && !entry.path().filename().string().starts_with('.')) found.push_back(entry);
  }
  std::ranges::sort(found);
  return found;
}

/// "imagesTr/2" has "image" and "tr".
Words words_of(const std::string& name) {
  Words words(1);
  for (size_t i = 0; i < name.size(); ++i) {
    const bool is_upper = name[i] >= 'A' && name[i] <= 'Z', is_letter = is_upper || (name[i] >= 'a' && name[i] <= 'z');
    if (!is_letter || (is_upper && i > 0 && name[i - 1] >= 'a')) words.emplace_back();
    if (is_letter) words.back() += name[i];
  }
  for (std::string& word : words) {
    word = lower_case(word);
    if (word.size() > 2 && word.ends_with('s') && !word.ends_with("ss")) word.pop_back();
  }
  return words;
}

/// The place in `known` of its first entry that is among the words, or else its size.
size_t rank_in(const Words& known, const Words& words) {
  return std::ranges::find_first_of(known, words) - known.begin();
}
bool has_any(const Words& known, const Words& words) { return rank_in(known, words) < known.size(); }

/// So that "masks" comes before "predicted_labels".
size_t unknown_words(const Words& words) {
  return std::ranges::count_if(words, [](const std::string& word) {
    const auto lists = {&kImageWords, &kTargetWords, &kTrainWords, &kValWords};
    return word.size() > 2 && std::ranges::none_of(lists, [&](const Words* known) { return has_any(*known, {word}); });
  });
}

/// The folders of one split, the likeliest first.
struct Candidates {
  std::vector<fs::path> images, targets;

  bool has_both() const { return !images.empty() && !targets.empty(); }
};

/// Among `folders`, which lie below `root`: those whose names have a word of `split`, or if it is empty, of no split.
Candidates find_candidates(const fs::path& root, const std::vector<fs::path>& folders, const Words& split,
                           bool wants_instances) {
  std::array<std::set<std::tuple<size_t, size_t, size_t, fs::path>>, 2> ranked;
  for (const fs::path& folder : folders) {
    const Words words = words_of(folder.lexically_relative(root).string());
    const bool in_a_split = has_any(kTrainWords, words) || has_any(kValWords, words) || has_any(kTestWords, words);
    if (split.empty() ? in_a_split || folder.parent_path() != root : !has_any(split, words)) continue;
    const bool is_target = has_any(kTargetWords, words);
    if ((is_target || has_any(kImageWords, words)) && list_images(folder).empty() && subfolders(folder).empty())
      continue;
    if (is_target) {
      const bool preferred = wants_instances && has_any({"instance"}, words);
      ranked[1].emplace(unknown_words(words), preferred ? 0 : 1 + rank_in(kTargetWords, words), words.size(), folder);
    } else if (has_any(kImageWords, words) || (!split.empty() && !list_images(folder).empty())) {
      ranked[0].emplace(unknown_words(words), rank_in(kImageWords, words), words.size(), folder);
    }
  }
  Candidates found;
  for (int kind = 0; kind < 2; ++kind) {
    std::vector<fs::path>& kept = kind == 0 ? found.images : found.targets;
    for (const auto& [unknown, rank, length, folder] : ranked[kind]) {
      if (std::ranges::count(kept, folder.parent_path()) == 0) kept.push_back(folder);
    }
  }
  return found;
}

void choose_path(const std::string& key, const std::vector<fs::path>& candidates, Draft& draft, Monitor& monitor) {
  if (candidates.size() > 1 && draft.given(key) == nullptr) {
    monitor.note(fmt::format("{} is {}, and not {}; give the key to change that", key, candidates[0].string(),
                             candidates[1].string()));
  }
  draft.choose(key, quoted_text(candidates[0].string()), "found by its name");
}

}  // namespace

void choose_folders(const fs::path& root, Draft& draft, Monitor& monitor) {
  if (draft.given("data.train.source") != nullptr ||
      (draft.given("data.train.images") != nullptr && draft.given("data.train.targets") != nullptr))
    return;
  const config::YamlNode* task = draft.given("data.task");
  const bool wants_instances = task != nullptr && lower_case(task->text) == "instances";
  const std::vector<fs::path> top = subfolders(root);
  std::vector<fs::path> folders = top;
  for (const fs::path& folder : top) std::ranges::copy(subfolders(folder), std::back_inserter(folders));

  Candidates train = find_candidates(root, folders, kTrainWords, wants_instances);
  if (!train.has_both()) train = find_candidates(root, folders, {}, wants_instances);
  const auto count_named = [&](const Words& split) {
    return std::ranges::count_if(top, [&](const fs::path& folder) {
      return has_any(split, words_of(folder.filename().string())) &&
             find_candidates(folder, subfolders(folder), {}, false).has_both();
    });
  };
  if (count_named(kTrainWords) > 1) train = {};  // As train_01, train_02 and so on.
  if (!train.has_both() && !top.empty() && count_named(kValWords) + count_named(kTestWords) == 0) {
    // A folder for each case.
    if (Candidates inner = find_candidates(top[0], subfolders(top[0]), {}, wants_instances); inner.has_both()) {
      const fs::path base = top.size() > 1 ? root / "{id}" : top[0];
      const auto place = [&](const fs::path& own) { return base / own.filename() / (top.size() > 1 ? "*" : ""); };
      train = {{place(inner.images[0])}, {place(inner.targets[0])}};
    }
  }
  const bool shares_folder = !list_images(root).empty();
  if (train.images.empty() && shares_folder) train.images = {root};
  if (train.targets.empty() && shares_folder) train.targets = {root};
  for (const auto& [key, candidates] :
       {std::pair("data.train.images", train.images), std::pair("data.train.targets", train.targets)}) {
    if (!candidates.empty()) {
      choose_path(key, candidates, draft, monitor);
    } else if (draft.given(key) == nullptr) {
      fail<InputError>(
          "{} has no folders with usual names, such as images and masks, or imagesTr and labelsTr. Add "
          "data.train.images=FOLDER and data.train.targets=FOLDER, or patterns with {{id}}",
          root.string());
    }
  }
  const Candidates val = find_candidates(root, folders, kValWords, wants_instances);
  if (!val.has_both() || val.targets == train.targets || draft.given("data.val") != nullptr ||
      draft.given("data.train") != nullptr)
    return;
  choose_path("data.val.images", val.images, draft, Monitor::silent());
  choose_path("data.val.targets", val.targets, draft, Monitor::silent());
}

}  // namespace tapeline::plan
