#include "train/data/split.h"

#include <xxhash.h>

#include <cmath>

#include "framework/base/text.h"
#include "train/config/task_rules.h"

namespace tapeline {
namespace {

/// Chosen by a hash of the stems: the same for every seed, and nearly the same after files are added.
void hold_out(std::vector<Surveyed>& pairs, double share, Findings& findings) {
  if (share == 0 || pairs.empty()) return;
  if (pairs.size() == 1) {
    findings.warnings.emplace_back("there is only one image, so none is held out for validation");
    return;
  }
  std::vector<std::pair<uint64_t, size_t>> order;
  order.reserve(pairs.size());
  for (const Surveyed& pair : pairs)
    order.emplace_back(XXH64(pair.files.name.data(), pair.files.name.size(), 0), order.size());
  std::ranges::sort(order);
  const auto wanted = static_cast<size_t>(std::floor(share * static_cast<double>(pairs.size()) + 0.5));
  for (size_t i = 0; i < std::clamp<size_t>(wanted, 1, pairs.size() - 1); ++i) pairs[order[i].second].training = false;
}

}  // namespace

std::vector<Surveyed> find_pairs(const DataConfig& data, Findings& findings) {
  std::vector<Surveyed> pairs;
  const auto add = [&](const Folders& folders, bool training) {
    if (task_rules(data.task).has_masks && folders.images == folders.targets) {
      findings.problems.push_back(folders.images.string() +
                                  ": is given for both images and targets; masks need a folder of their own");
      return;
    }
    for (CaseFiles& files : find_cases(folders, findings)) pairs.push_back({std::move(files), training});
  };
  add(data.train, true);
  if (const auto* folders = std::get_if<Folders>(&data.val)) {
    add(*folders, false);
  } else {
    hold_out(pairs, std::get<double>(data.val), findings);
  }
  return pairs;
}

void warn_of_leaks(const std::vector<Surveyed>& pairs, Findings& findings) {
  std::map<uint64_t, const Surveyed*> training;
  for (const Surveyed& pair : pairs) {
    if (pair.training) training.emplace(pair.image_digest, &pair);
  }
  std::vector<std::string> names;
  for (const Surveyed& pair : pairs) {
    if (!pair.training && training.contains(pair.image_digest))
      names.push_back(pair.files.images[0].filename().string());
  }
  if (!names.empty())
    findings.warnings.push_back("some validation images are also training images, which flatters the score: " +
                                join(names, ", ", 5));
}

}  // namespace tapeline
