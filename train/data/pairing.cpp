#include "train/data/pairing.h"

#include <tapeline/image.h>

#include <unordered_set>

#include "framework/base/check.h"
#include "framework/base/text.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxCuts = 4;
constexpr size_t kMaxListed = 200;

struct Affix {
  size_t before = 0;
  size_t after = 0;

  std::string_view strip(std::string_view stem) const { return stem.substr(before, stem.size() - before - after); }
};

/// The image files of one folder.
struct Side {
  std::vector<fs::path> files;
  std::vector<std::string> stems;

  Side(const fs::path& folder, Findings& findings) {
    try {
      for (const fs::path& file : list_images(folder)) {
        if (!stems.empty() && stems.back() == image_stem(file)) {
          findings.problems.push_back(
              fmt::format("{}: has the same stem as {}", file.string(), files.back().filename().string()));
          continue;
        }
        files.push_back(file);
        stems.push_back(image_stem(file));
      }
      if (files.empty())
        fail<InputError>("{}: holds no PNG, JPEG, BMP, TIFF or NIfTI file (subfolders are not searched)",
                         folder.string());
    } catch (const InputError& error) {
      findings.problems.emplace_back(error.what());
    }
  }

  /// 0, and the lengths of the longest starts or ends that all stems share and that stop at a separator.
  std::vector<size_t> cuts(bool at_end) const {
    std::vector<size_t> lengths;
    for (size_t i = 0;; ++i) {
      const auto letter = [&](const std::string& stem) { return stem[at_end ? stem.size() - 1 - i : i]; };
      if (!std::ranges::all_of(
              stems, [&](const std::string& stem) { return i < stem.size() && letter(stem) == letter(stems[0]); }))
        break;
      if (std::string_view("_-.").find(letter(stems[0])) != std::string_view::npos) lengths.push_back(i + 1);
    }
    if (lengths.size() > kMaxCuts) lengths.erase(lengths.begin() + kMaxCuts / 2, lengths.end() - kMaxCuts / 2);
    lengths.insert(lengths.begin(), 0);
    return lengths;
  }

  std::vector<Affix> affixes() const {
    const size_t shortest = std::ranges::min_element(stems, {}, &std::string::size)->size();
    std::vector<Affix> result;
    for (const size_t before : cuts(false)) {
      for (const size_t after : cuts(true)) {
        if (before + after < shortest) result.push_back({before, after});
      }
    }
    return result;
  }

  std::string pattern(const Affix& affix) const {
    return stems[0].substr(0, affix.before) + "*" + stems[0].substr(stems[0].size() - affix.after);
  }
};

/// The affixes that pair the most files; the first tried is none at all.
std::array<Affix, 2> best_affixes(const Side& images, const Side& targets) {
  std::array<Affix, 2> best{};
  size_t most = 0;
  const std::vector<Affix> target_affixes = targets.affixes();
  for (const Affix& image_affix : images.affixes()) {
    std::unordered_set<std::string_view> keys;
    for (const std::string& stem : images.stems) keys.insert(image_affix.strip(stem));
    for (const Affix& affix : target_affixes) {
      const size_t paired = std::ranges::count_if(
          targets.stems, [&](const std::string& stem) { return keys.contains(affix.strip(stem)); });
      if (paired > most) best = {image_affix, affix};
      most = std::max(most, paired);
      if (most == std::min(images.stems.size(), targets.stems.size())) return best;
    }
  }
  return best;
}

}  // namespace

void Findings::fail_on_problems() const {
  if (problems.size() == 1) throw InputError(problems[0]);
  if (!problems.empty())
    fail<InputError>("the data has {} problems:\n  {}", problems.size(), join(problems, "\n  ", kMaxListed));
}

std::vector<CaseFiles> find_cases(const Folders& folders, Findings& findings) {
  const Side images(folders.images, findings), targets(folders.targets, findings);
  if (images.files.empty() || targets.files.empty()) return {};
  const auto [image_affix, target_affix] = best_affixes(images, targets);
  if (images.pattern(image_affix) != targets.pattern(target_affix)) {
    findings.notes.push_back(fmt::format("images named {} are paired with targets named {} in {}",
                                         images.pattern(image_affix), targets.pattern(target_affix),
                                         folders.targets.string()));
  }
  struct Pair {
    fs::path image, target;
  };
  std::map<std::string, Pair> by_stem;
  for (size_t i = 0; i < images.files.size(); ++i)
    by_stem[std::string(image_affix.strip(images.stems[i]))].image = images.files[i];
  for (size_t i = 0; i < targets.files.size(); ++i)
    by_stem[std::string(target_affix.strip(targets.stems[i]))].target = targets.files[i];
  std::vector<CaseFiles> pairs;
  for (const auto& [stem, pair] : by_stem) {
    if (pair.target.empty()) {
      findings.problems.push_back(
          fmt::format("{}: has no target in {}", pair.image.string(), folders.targets.string()));
    } else if (pair.image.empty()) {
      findings.problems.push_back(fmt::format("{}: has no image in {}", pair.target.string(), folders.images.string()));
    } else {
      pairs.push_back({stem, {pair.image}, {pair.target}});
    }
  }
  return pairs;
}

std::vector<CaseFiles> find_inputs(const std::vector<fs::path>& inputs,
                                   const std::vector<std::string>& /*channel_files*/, Findings& findings) {
  std::vector<CaseFiles> cases;
  for (const fs::path& input : inputs) {
    const std::vector<fs::path> found = fs::is_directory(input) ? list_images(input) : std::vector{input};
    if (found.empty()) findings.problems.push_back(input.string() + ": holds no images");
    for (const fs::path& file : found) cases.push_back({image_stem(file), {file}});
  }
  return cases;
}

}  // namespace tapeline
