// Finds the images and targets in a download: pairs every likely set of files with every other, and takes the pair
// that accounts for the most.
#include <fmt/core.h>
#include <tapeline/text.h>

#include <set>

#include "train/imaging/data/listing.h"
#include "train/imaging/data/roles.h"
#include "train/imaging/inspect/inspect.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;
using Files = std::set<fs::path>;

/// These bound the search.
constexpr int kDeepestFolder = 6;
constexpr size_t kMostPlaces = 16, kMostFileKinds = 12;

/// The image files by their folder's path below the root, in which `*` stands for the folders of cases.
using Places = std::map<fs::path, std::vector<fs::path>>;

void gather(const fs::path& folder, const fs::path& place, int depth, Places& places) {
  const Contents contents(folder);
  for (const fs::path& file : contents.images) places[place].push_back(file);
  // Annotations among their images are found with those. A file that has many is a place of its own.
  for (const fs::path& file : contents.others) {
    for (const auto& [name, target] : targets_in(file)) {
      if (target != file || contents.images.empty())
        places[target != file ? place / file.filename() : place].push_back(target);
    }
  }
  // Folders that differ only in their numbers are cases, and so are those whose names say nothing.
  std::map<std::string, std::vector<std::string>> alike;
  unsigned roles = 0;
  for (size_t i = 0; i < contents.folders.size() && depth < kDeepestFolder; ++i) {
    const std::string name = contents.folders[i].filename().string();
    roles |= roles_in(name);
    alike[roles_in(name) == 0 ? "" : without_numbers(name)].push_back(name);
  }
  for (const auto& [kind, names] : alike) {
    // Beside "masks", "rgb" and "depth" are no cases, and nor are two raters' "masks1" and "masks2".
    const bool are_cases = names.size() > ((kind.empty() ? roles : roles_in(kind)) & kTargetRoles ? 4 : 1);
    std::string shared = alike.size() > 1 ? names[0].substr(0, names[0].find_first_of("0123456789")) : "";
    for (const std::string& name : names) shared.erase(std::ranges::mismatch(shared, name).in1, shared.end());
    for (const std::string& name : names)
      gather(folder / name, place / (are_cases ? shared + "*" : name), depth + 1, places);
  }
}

/// The split of any part, and the kind of the last part that has one.
unsigned roles_of_place(const fs::path& place) {
  unsigned split = 0, kind = 0;
  for (const fs::path& part : place) {
    const unsigned roles = roles_in(part.string());
    split |= roles & kSplitRoles;
    if ((roles & ~kSplitRoles) != 0) kind = roles & ((roles & kTargetRoles) != 0 ? kTargetRoles : kImageRole);
  }
  return split | kind;
}

bool is_for(unsigned roles, Role split) {
  const unsigned own = (roles & kUnusedRole) != 0                      ? kUnusedRole
                       : (roles & (kTrainRole | kValRole)) == kValRole ? kValRole
                                                                       : kTrainRole;
  return own == split;
}

/// Folders or patterns below the root that may hold the images, or the targets.
struct Source {
  std::vector<fs::path> paths;
  unsigned roles = 0;
};

/// Adds each way in which a place's files may be images, and each in which they may be targets.
void add_sources(const fs::path& place, const std::vector<fs::path>& files, std::vector<Source>& images,
                 std::vector<Source>& targets) {
  const unsigned named = roles_of_place(place), split = named & kSplitRoles;
  const unsigned roles = annotation_format(files[0]) != nullptr ? split | kMaskRole : named;
  const bool are_targets = (roles & kTargetRoles) != 0;
  std::string by_case = place.string();
  const size_t star = by_case.rfind('*');
  if (star != std::string::npos) by_case.replace(star, 1, "{id}");
  // Among images, a star would take targets for channels.
  if (star != std::string::npos && (are_targets || !place.string().ends_with('*')))
    (are_targets ? targets : images).push_back({{fs::path(by_case) / "*"}, roles});
  const fs::path whole = star == std::string::npos ? place : place / "*";
  if (!are_targets) images.push_back({{whole}, roles});
  targets.push_back({{whole}, roles});
  if (are_targets && star != std::string::npos) targets.push_back({{place / "{id}"}, roles});

  // Kinds of file: those that each case's folder has, as "{id}_t1.nii", and the ends that mark targets, as "_gt.png".
  std::map<std::string, size_t> in_folders;
  std::set<std::string> ends;
  Files folders;
  for (const fs::path& file : files) {
    std::string name = file.filename().string();
    for (size_t at = name.find_first_of("_-. "); at != std::string::npos && ends.size() <= kMostFileKinds;
         at = name.find_first_of("_-. ", at + 1)) {
      if ((roles_in(name.substr(at, name.find_first_of("_-. ", at + 1) - at)) & kTargetRoles) == 0) continue;
      ends.insert(name.substr(at));
      break;
    }
    const std::string folder = file.parent_path().filename().string();
    if (name.starts_with(folder)) name.replace(0, folder.size(), fs::path(by_case).filename().string());
    ++in_folders[name];
    folders.insert(file.parent_path());
  }
  for (std::string end : ends.size() <= kMostFileKinds ? ends : std::set<std::string>()) {
    // "_mask_1.png" holds more of what "_mask.png" does.
    const auto is_alike = [&](const std::string& other) { return without_numbers(other) == without_numbers(end); };
    if (std::ranges::count_if(ends, is_alike) > 1) end = end.substr(0, end.find_first_of("_-. 0123456789", 2)) + "*";
    targets.push_back({{place / ("{id}" + end)}, split | (roles_in(end) & kTargetRoles)});
  }
  if (are_targets || !place.string().ends_with('*')) return;
  if (ends.empty() && files.size() == folders.size()) images.push_back({{fs::path(by_case) / "*"}, roles});
  if (in_folders.size() > kMostFileKinds) return;
  Source channels{{}, roles};
  for (const auto& [name, count] : in_folders) {
    if ((roles_in(name) & kUnusedRole) != 0) continue;
    if (const unsigned own = roles_in(name) & kTargetRoles) {
      targets.insert(targets.begin(), {{fs::path(by_case) / name}, split | own});
    } else if (2 * count > folders.size()) {
      channels.paths.push_back(fs::path(by_case) / name);
    }
  }
  if (!channels.paths.empty()) images.insert(images.begin(), channels);
}

/// One pair of sources, and the files that it would use.
struct Layout {
  Folders folders;
  unsigned image_roles = 0, target_roles = 0;
  Files images, targets;
  size_t cases = 0;
  std::vector<std::string> problems;

  size_t files() const { return images.size() + targets.size(); }
  Answer as_answer(const std::string& key) const {
    std::vector<std::string> paths;
    for (const fs::path& path : folders.images) paths.push_back(yaml_text(path.string()));
    return {{{key + ".images", paths.size() == 1 ? paths[0] : "[" + join(paths, ", ") + "]"},
             {key + ".targets", yaml_text(folders.targets.string())}},
            fmt::format("these {} cases are meant{}", cases, paths.size() > 1 ? ", with a channel from each" : "")};
  }
  /// As an entry of a list of splits.
  std::string as_set() const {
    const auto settings = as_answer("").settings;
    return fmt::format("{{images: {}, targets: {}}}", settings[0].second, settings[1].second);
  }
  /// What a layout for validation shares with the one for training.
  std::vector<std::string> words(const fs::path& root) const {
    std::vector<std::string> all =
        words_in((folders.images[0].lexically_relative(root) / folders.targets.lexically_relative(root)).string());
    std::erase_if(all, [](const std::string& word) { return (roles_in(word) & kSplitRoles) != 0; });
    return all;
  }
};

bool meet(const Files& first, const Files& second) {
  return std::ranges::any_of(first, [&](const fs::path& file) { return second.contains(file); });
}

/// Those that use the most images first. Of those, more cases count for more than more targets.
std::vector<Layout> layouts_for(Role split, const fs::path& root, const Places& places, const Folders& given,
                                bool masks) {
  std::vector<const Places::value_type*> largest;
  Files others;
  for (const auto& entry : places) {
    is_for(roles_of_place(entry.first), split) ? largest.push_back(&entry)
                                               : others.insert(entry.second.begin(), entry.second.end());
  }
  std::ranges::stable_sort(largest, std::greater(), [](const auto* entry) { return entry->second.size(); });
  std::vector<Source> images, targets;
  for (size_t i = 0; i < std::min(largest.size(), kMostPlaces); ++i)
    add_sources(largest[i]->first, largest[i]->second, images, targets);
  if (!given.images.empty()) images = {{given.images}};
  if (!given.targets.empty()) targets = {{{given.targets}, kTruthRole}};

  std::vector<Layout> layouts;
  const auto below_root = [&](const fs::path& path) { return path.empty() ? root : root / path; };
  for (const Source& image : images) {
    for (const Source& target : targets) {
      // Files whose place is not named as one of targets may still lie among their images.
      if ((target.roles & kTargetRoles) == 0 && image.paths != target.paths) continue;
      Layout layout{{.targets = below_root(target.paths[0])}, image.roles, target.roles};
      for (const fs::path& path : image.paths) layout.folders.images.push_back(below_root(path));
      Findings findings;
      for (const CaseFiles& files : find_cases(layout.folders, findings, masks)) {
        layout.images.insert(files.images.begin(), files.images.end());
        layout.targets.insert(files.targets.begin(), files.targets.end());
        ++layout.cases;
      }
      layout.problems = std::move(findings.problems);
      if (given.images.empty() && meet(layout.images, others)) continue;
      layouts.push_back(std::move(layout));
    }
  }
  std::ranges::stable_sort(layouts, std::greater(), [](const Layout& one) {
    return std::tuple(one.images.size(), one.problems.empty(), one.cases, one.targets.size());
  });
  return layouts;
}

/// The layouts that each read other files than those before, the likeliest first. `unfit` counts what speaks against
/// one.
std::vector<Layout> distinct(std::vector<Layout> layouts, const std::function<int(const Layout&)>& unfit) {
  std::vector<Layout> kept;
  for (Layout& layout : layouts) {
    const auto is_same = [&](const Layout& other) {
      return meet(layout.targets, other.targets) && meet(layout.images, other.images);
    };
    if (layout.cases > 0 && std::ranges::none_of(kept, is_same)) kept.push_back(std::move(layout));
  }
  // Of two sets side by side, each has its own targets.
  const auto closeness = [](const Layout& layout) {
    const std::string &image = layout.images.begin()->native(), &target = layout.targets.begin()->native();
    const auto [own, other] = std::ranges::mismatch(image, target);
    const auto is_gap = [](char c) { return c == '/' || c == '_' || c == '-'; };
    return std::count_if(image.begin(), own, is_gap) + (is_gap(*own) && is_gap(*other) ? 1 : 0);
  };
  const std::vector<Layout> all = kept;
  std::erase_if(kept, [&](const Layout& layout) {
    return std::ranges::any_of(all, [&](const Layout& other) {
      return other.cases >= layout.cases && closeness(other) > closeness(layout) && meet(other.images, layout.images);
    });
  });
  size_t most = 0;
  for (const Layout& layout : kept) most = std::max(most, layout.cases);
  std::erase_if(kept, [&](const Layout& layout) { return 4 * layout.cases < most; });
  std::ranges::stable_sort(kept, {}, unfit);
  return kept;
}

/// Further readings of the likeliest layout: with its rivals as channels or classes, or without doubtful channels.
std::vector<Layout> variants_of(const std::vector<Layout>& rivals) {
  const Layout& best = rivals[0];
  Layout channels = best, classes = best, named = best;
  for (const Layout& other : std::span(rivals).subspan(1)) {
    const fs::path parent = best.folders.targets.parent_path();
    if (other.targets == best.targets) channels.folders.images.push_back(other.folders.images[0]);
    if (other.images == best.images && other.folders.targets.parent_path() == parent &&
        (roles_in(parent.filename()) & kMaskRole) != 0)
      classes.folders.targets = parent / "*/{id}";
  }
  std::erase_if(named.folders.images,
                [](const fs::path& path) { return (roles_in(path.filename()) & kImageRole) == 0; });
  std::vector<Layout> variants = {channels, classes, named};
  std::erase_if(variants, [&](const Layout& one) {
    return one.folders.images.empty() ||
           (one.folders.images == best.folders.images && one.folders.targets == best.folders.targets);
  });
  return variants;
}

}  // namespace

Question find_layout(const fs::path& root, const Folders& given, ImageTaskKind task, Findings& findings) {
  if (const auto described = DatasetJson::of_targets(root / "*"); described && !described->cases.empty())
    return {"listed in dataset.json", {Layout{{described->file, described->file}}.as_answer("data.train")}, true};
  Places places;
  gather(root, "", 0, places);
  const bool masks = task != ImageTaskKind::Regression;
  const auto unfit = [&](const Layout& layout) {
    const bool suits_task = masks ? ((layout.target_roles & kObjectsRole) != 0) == (task == ImageTaskKind::Instances)
                                  : (layout.target_roles & (kMaskRole | kObjectsRole)) == 0;
    return (suits_task ? 0 : 2) + ((layout.image_roles & kImageRole) != 0 ? 0 : 1);
  };
  const std::vector<Layout> tried = layouts_for(kTrainRole, root, places, given, masks),
                            layouts = distinct(tried, unfit);
  if (layouts.empty()) {
    auto shared = std::ranges::find_if(tried, [](const Layout& one) { return (one.target_roles & kTargetRoles) != 0; });
    if (shared == tried.end()) shared = tried.begin();
    fail<InputError>(
        "{}: no images with matching targets were found. Give the folder that holds the folders images and masks, "
        "or add data.train.images=FOLDER and data.train.targets=FOLDER, or patterns with {{id}}{}{}",
        root.string(), advice_on_formats(),
        shared == tried.end() || shared->problems.empty() ? "" : "\n" + shared->problems[0]);
  }

  const Layout& best = layouts[0];
  Question question{"found by name", {}, true};
  Files explained;
  const auto explain = [&](const Layout& layout) {
    for (const Files* files : {&layout.images, &layout.targets}) explained.insert(files->begin(), files->end());
  };
  std::vector<Layout> rivals;
  for (const Layout& layout : layouts) {
    explain(layout);
    const bool shares_images = meet(layout.images, best.images);
    if (unfit(layout) == unfit(best) || (!shares_images && !meet(layout.targets, best.targets))) {
      rivals.push_back(layout);
    } else {
      findings.notes.push_back(fmt::format("{} is not used; to use it, give {}",
                                           (shares_images ? layout.folders.targets : layout.folders.images[0]).string(),
                                           layout.as_answer("data.train").arguments()));
    }
  }
  if (given.images.empty() && given.targets.empty()) std::ranges::copy(variants_of(rivals), std::back_inserter(rivals));
  const std::vector<Layout> for_validation = layouts_for(kValRole, root, places, {}, masks);
  // Rivals that share no file with those before may be sets side by side.
  Layout both;
  std::map<std::string, std::vector<std::string>> sets;
  for (const Layout& layout : rivals) {
    const bool is_new_set = !meet(layout.images, both.images) && !meet(layout.targets, both.targets);
    if (is_new_set) {
      sets["data.train"].push_back(layout.as_set());
      both.images.insert(layout.images.begin(), layout.images.end());
      both.targets.insert(layout.targets.begin(), layout.targets.end());
    }
    Answer& answer = question.answers.emplace_back(layout.as_answer("data.train"));
    const auto val = std::ranges::find_if(
        for_validation, [&](const Layout& one) { return one.cases > 0 && one.words(root) == layout.words(root); });
    if (val == for_validation.end()) continue;
    std::ranges::copy(val->as_answer("data.val").settings, std::back_inserter(answer.settings));
    explain(*val);
    if (is_new_set && std::ranges::count(sets["data.val"], val->as_set()) == 0)
      sets["data.val"].push_back(val->as_set());
  }
  const size_t ways = question.answers.size(), set_count = sets["data.train"].size();
  if (set_count > 1) {
    Answer& all =
        question.answers.emplace_back(Answer{{}, set_count == 2 ? "both sets are meant" : "all sets are meant"});
    for (const auto& [key, listed] : sets) all.settings.emplace_back(key, "[" + join(listed, ", ") + "]");
  }
  std::vector<fs::path> left, set_aside, tests;
  for (const auto& [place, files] : places) {
    std::ranges::copy_if(files, std::back_inserter(is_for(roles_of_place(place), kTrainRole) ? left : set_aside),
                         [&](const fs::path& file) { return !explained.contains(file); });
  }
  if (!set_aside.empty())
    findings.notes.push_back(
        fmt::format("leaving out {}, since folders that are named for tests, validation or results are not trained on",
                    count_and_name(set_aside, "image")));
  std::ranges::copy_if(best.images, std::back_inserter(tests),
                       [](const fs::path& file) { return (roles_in(file.filename()) & kUnusedRole) != 0; });
  std::ranges::sort(left);
  if (question.answers.size() > 1) {
    question = {fmt::format("{}: its images can be matched to targets in {} ways", root.string(), ways),
                question.answers};
  } else if (!tests.empty() && tests.size() < best.images.size()) {
    question = {fmt::format("{}: its training images include {}, which are named as tests; patterns such as "
                            "train_{{id}}.png would leave them out",
                            root.string(), count_and_name(tests, "file")),
                question.answers};
  } else if (left.size() > best.files() && best.problems.empty()) {
    question = {
        fmt::format("{}: only {} files have names that match an image to its target, and there is no match for {}",
                    root.string(), best.files(), count_and_name(left, "image")),
        question.answers};
  } else if (!left.empty() && best.problems.empty()) {
    findings.notes.push_back(
        fmt::format("leaving out {}, for which no mask or other target was found", count_and_name(left, "image")));
  }
  return question;
}

}  // namespace tapeline
