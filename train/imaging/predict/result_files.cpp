#include "train/imaging/predict/result_files.h"

#include <tapeline/files.h>
#include <tapeline/run_folder.h>
#include <xxhash.h>

#include <climits>
#include <set>

#include "train/imaging/config/task_rules.h"
#include "train/imaging/data/data_spec.h"
#include "train/imaging/images/reading.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// The folders that a run's config names, or that its patterns reach.
std::set<fs::path> data_folders(const fs::path& run) {
  std::vector<Folders> splits;
  bool masks = true;
  try {
    const RunFolder folder(run);
    if (!folder.holds_run()) return {};
    const DataConfig data = Config(load_config(folder.config)).data;
    masks = task_rules(data.task).has_masks;
    splits.push_back(data.train);
    if (const auto* val = std::get_if<Folders>(&data.val)) splits.push_back(*val);
  } catch (const InputError&) {
    return {};  // The model file is all that prediction needs, and each file is still safe from `write_result`.
  }
  std::set<fs::path> folders;
  for (const Folders& split : splits) {
    if (!split.source.type.empty()) continue;
    folders.insert(split.images.begin(), split.images.end());
    folders.insert({split.targets, split.scored});
    Findings ignored;
    for (const CaseFiles& files : find_cases(split, ignored, masks)) {
      for (const fs::path& file : files.images) folders.insert(file.parent_path());
      for (const fs::path& file : files.targets) folders.insert(file.parent_path());
      folders.insert(files.scored.parent_path());
    }
  }
  return folders;
}

bool is_same_folder(const fs::path& first, const fs::path& second) {
  std::error_code missing;
  return fs::equivalent(first, second, missing);
}

/// A name that the extension makes too long ends in a hash of itself instead.
std::string file_name(std::string stem, const std::string& extension) {
  if (stem.size() + extension.size() <= NAME_MAX) return stem + extension;
  const std::string end = fmt::format("~{:016x}{}", XXH3_64bits(stem.data(), stem.size()), extension);
  size_t length = NAME_MAX - end.size();
  while (length > 0 && (static_cast<uint8_t>(stem[length]) & 0xc0) == 0x80) --length;  // Not inside a UTF-8 letter.
  return stem.substr(0, length) + end;
}

}  // namespace

void require_safe_outputs(const std::vector<CaseFiles>& cases, const std::vector<fs::path>& folders,
                          const fs::path& run) {
  std::map<std::string, fs::path> by_name;
  for (const CaseFiles& files : cases) {
    const auto [other, is_new] = by_name.emplace(files.name, files.images[0]);
    if (!is_new)
      fail<InputError>("{} and {} would have the same result file", other->second.string(), files.images[0].string());
  }
  for (const fs::path& given : folders) {
    std::error_code unknown;
    const fs::path folder = fs::weakly_canonical(given, unknown);
    if (!fs::exists(folder, unknown)) continue;
    for (const CaseFiles& files : cases) {
      for (const fs::path& file : files.images) {
        if (!is_same_folder(fs::absolute(file).parent_path(), folder) &&
            !is_same_folder(fs::canonical(file, unknown).parent_path(), folder))
          continue;
        fail<InputError>("{} holds the input {}, which a result could overwrite: choose another folder for --out",
                         given.string(), file.string());
      }
    }
    for (const fs::path& data : data_folders(run)) {
      if (!is_same_folder(data, folder)) continue;
      fail<InputError>("{} holds data of the run {}, and results would mix with it: choose another folder for --out",
                       given.string(), run.string());
    }
  }
}

fs::path result_path(const fs::path& folder, const std::string& name, const Image& result) {
  const fs::path stem = folder / name;
  return stem.parent_path() / file_name(stem.filename().string(), result_extension(result));
}

bool write_result(const fs::path& file, const Image& result) {
  return write_output_with(file, [&](const fs::path& draft) { write_draft(draft, result); });
}

bool remove_result(const fs::path& file) {
  std::error_code gone;
  return is_replaceable(file) && fs::remove(file, gone);
}

}  // namespace tapeline
