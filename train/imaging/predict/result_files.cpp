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
    folders.insert({split.images, split.targets, split.scored});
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

/// The same for an image and for what is read from its file.
std::string pixel_hash(const Image& image) {
  constexpr size_t kPart = 1 << 14;
  uint64_t hash = 0;
  std::vector<float> part;
  for (size_t first = 0; first < image.values.size(); first += kPart) {
    const std::span<const float> values =
        std::span(image.values).subspan(first, std::min(kPart, image.values.size() - first));
    part.assign(values.begin(), values.end());
    round_as_stored(part, image.type);
    for (float& value : part) value = std::isnan(value) ? NAN : value + 0;  // One NaN, and one zero.
    hash = XXH3_64bits_withSeed(part.data(), part.size() * sizeof(float), hash);
  }
  return fmt::format("tapeline result {:016x}", hash);
}

bool may_replace(const fs::path& file, const Image& result, const std::string& result_hash) {
  const auto is_there = [](const fs::path& path) {
    std::error_code unknown;
    return fs::exists(fs::symlink_status(path, unknown));
  };
  if (!is_there(file)) {
    // A MetaImage header has its voxels in a second file.
    return file.extension() != ".mhd" || (!is_there(fs::path(file).replace_extension(".raw")) &&
                                          !is_there(fs::path(file).replace_extension(".zraw")));
  }
  Reading reading{{.keep_palette = true}};
  reading.stacks = true;
  reading.channels = result.channels;
  reading.nodata = NAN;
  try {
    const Image existing = read_image_as(file, reading);
    const std::string hash = pixel_hash(existing);
    return hash == signature_of(existing) || hash == result_hash;
  } catch (const InputError&) {
    return false;
  }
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

fs::path write_result(const fs::path& folder, const std::string& name, const Image& result) {
  const fs::path stem = folder / name;
  fs::path file = stem.parent_path() / file_name(stem.filename().string(), result_extension(result));
  const std::string hash = pixel_hash(result);
  if (!may_replace(file, result, hash)) {
    fail<InputError>(
        "{}: is kept, since tapeline did not write it, or it was edited since: move it, or choose another folder for "
        "--out",
        file.string());
  }
  create_folder(file.parent_path());
  write_signed_image(file, result, hash);
  return file;
}

}  // namespace tapeline
