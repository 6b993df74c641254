#include "train/data/dataset.h"

#include <xxhash.h>

#include <mutex>

#include "framework/base/check.h"
#include "framework/base/layout.h"
#include "framework/base/text.h"
#include "train/data/augment.h"
#include "train/data/split.h"

namespace tapeline {
namespace {

constexpr int64_t kForegroundPixelsKept = 256;

void check_against_config(const DataSpec& spec, const Config& config, Findings& findings) {
  const int64_t needed = spec.out_channels();
  if (needed == 0) return;
  const char* what = spec.learns_labels() ? "classes, background included" : "target channels";
  if (config.model.out_channels.value_or(needed) != needed) {
    findings.problems.push_back(fmt::format("{} is {}, but the data has {} {}", config.where("model.out_channels"),
                                            *config.model.out_channels, needed, what));
  }
  for (const LossTerm& term : config.loss) {
    if (term.type != "cross_entropy" || !term.options.has("class_weights")) continue;
    if (const int64_t given = std::ssize(term.options.numbers("class_weights")); given != needed) {
      findings.problems.push_back(fmt::format("{} has {} weights, but the data has {} {}",
                                              config.where("loss.cross_entropy.class_weights"), given, needed, what));
    }
  }
}

/// Adds a mask to the summary if it is for training. Returns whether it has foreground.
bool count_classes(const Surveyed& pair, const ClassMap& classes, DataSummary& summary) {
  bool foreground = false;
  if (pair.training) summary.ignored_pixels += pair.mask.nodata_pixels;
  for (const auto& [value, count] : pair.mask.counts) {
    const int16_t label = classes.label_of(value, pair.mask.palette).value_or(kIgnoredLabel);
    foreground = foreground || label > 0;
    if (pair.training) (label == kIgnoredLabel ? summary.ignored_pixels : summary.class_pixels[label]) += count;
  }
  return foreground;
}

void measure_sizes(const std::vector<DataFile>& files, DataSummary& summary) {
  std::vector<int64_t> extents(files.size());
  for (int axis = 0; axis < files[0].size.size(); ++axis) {
    for (size_t i = 0; i < files.size(); ++i) extents[i] = files[i].size[axis];
    std::ranges::sort(extents);
    summary.smallest.push_back(extents.front());
    summary.median.push_back(extents[extents.size() / 2]);
    summary.largest.push_back(extents.back());
  }
}

int64_t example_bytes(const DataSpec& spec, const Shape& size) {
  return size.product() * (4 * spec.in_channels + (spec.learns_labels() ? 2 : 4 * spec.target.channels));
}

/// Evenly spaced among each class's pixels.
std::vector<std::vector<int64_t>> find_foreground(const std::vector<int16_t>& labels, int64_t classes) {
  std::vector<int64_t> total(classes), seen(classes);
  for (const int16_t label : labels) total[std::max<int16_t>(label, 0)] += label > 0 ? 1 : 0;
  std::vector<std::vector<int64_t>> pixels(classes);
  for (int64_t i = 0; i < std::ssize(labels); ++i) {
    const int16_t label = labels[i];
    if (label > 0 && seen[label]++ * kForegroundPixelsKept >= std::ssize(pixels[label]) * total[label])
      pixels[label].push_back(i);
  }
  std::erase_if(pixels, [](const auto& some) { return some.empty(); });
  return pixels;
}

}  // namespace

/// Keeps the first examples that fit. Every epoch visits every file, so evicting one for another would gain nothing.
class Dataset::Cache {
 public:
  explicit Cache(const DataConfig& config) : config(config), free_bytes_(config.cache_mib << 20) {}

  std::shared_ptr<const Example> find(const DataFile* file) {
    const std::scoped_lock lock(mutex_);
    const auto found = kept_.find(file);
    return found != kept_.end() ? found->second : latest_.first == file ? latest_.second : nullptr;
  }

  void offer(const DataFile* file, const std::shared_ptr<const Example>& example, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    if (bytes > free_bytes_) {
      latest_ = {file, example};
    } else if (kept_.emplace(file, example).second) {
      free_bytes_ -= bytes;
    }
  }

  const DataConfig config;

 private:
  std::mutex mutex_;
  int64_t free_bytes_;
  std::map<const DataFile*, std::shared_ptr<const Example>> kept_;
  /// So that a single file larger than the cache is not read for every patch.
  std::pair<const DataFile*, std::shared_ptr<const Example>> latest_;
};

Dataset::Dataset(const Config& config, const TaskTargets& task, int threads)
    : task_(&task), cache_(std::make_unique<Cache>(config.data)) {
  spec_ = {.task = config.data.task,
           .dims = static_cast<int>(config.model.dims),
           .normalization = config.data.normalize,
           .classes = ClassMap::of(config.data)};
  Findings findings;
  const std::vector<Surveyed> pairs = survey(find_pairs(config.data, findings), spec_, task, threads, findings);
  if (!pairs.empty()) {
    spec_.in_channels = choose_channels(pairs, config, findings);
    task.fit(pairs, config, spec_, findings);
    check_against_config(spec_, config, findings);
    if (spec_.dims == 3 && std::ranges::all_of(pairs, [](const Surveyed& pair) { return pair.size[0] == 1; })) {
      findings.problems.push_back(fmt::format("{} is 3, but every image in {} has a single slice",
                                              config.where("model.dims"), config.data.train.images.string()));
    }
  }
  findings.fail_on_problems();

  uint64_t digest = 0;
  summary_.class_pixels.resize(spec_.classes.size());
  for (const Surveyed& pair : pairs) {
    files_[pair.training ? 0 : 1].push_back(
        {pair.files, pair.size, count_classes(pair, spec_.classes, summary_), pair.digest});
    summary_.bytes += example_bytes(spec_, pair.size);
    digest = XXH64(&pair.digest, sizeof pair.digest, digest + (pair.training ? 0 : 1));
  }
  summary_.digest = fmt::format("{:016x}", digest);
  measure_sizes(files(Split::Train), summary_);

  warn_of_leaks(pairs, findings);
  std::vector<std::string> absent;
  for (int64_t label = 0; label < spec_.classes.size(); ++label) {
    if (summary_.class_pixels[label] == 0) absent.push_back(spec_.classes.name(label));
  }
  if (!absent.empty()) findings.warnings.push_back("no training mask has " + join(absent, ", ", 10));
  if (summary_.bytes > config.data.cache_mib << 20) {
    findings.notes.push_back(fmt::format(
        "the data takes {} MiB once decoded and data.cache_mib is {}, so some files are read again in each epoch",
        (summary_.bytes >> 20) + 1, config.data.cache_mib));
  }
  summary_.warnings = std::move(findings.warnings);
  summary_.notes = std::move(findings.notes);
}

Dataset::~Dataset() = default;

std::shared_ptr<const Example> Dataset::example(Split split, int64_t index) const {
  const DataFile& file = files(split).at(index);
  if (auto cached = cache_->find(&file)) return cached;
  RawCase pair = spec_.read_case(file);
  if (digest_of(pair) != file.digest)
    fail<InputError>("{} or {} has changed since the run began", file.images[0].string(), file.targets[0].string());
  const auto example = std::make_shared<Example>(spec_.make_example(std::move(pair), file, *task_));
  if (split == Split::Train) {
    if (changes_intensity(cache_->config.augment)) example->statistics = measure_channels(example->image);
    if (cache_->config.foreground_share > 0)
      example->foreground = find_foreground(example->labels, spec_.classes.size());
  }
  cache_->offer(&file, example, example_bytes(spec_, file.size));
  return example;
}

Shape Dataset::auto_patch(int64_t stride) const {
  TAPELINE_CHECK(stride > 0, "auto_patch: the stride must be positive, not {}", stride);
  Shape patch = summary_.median;
  // At least two strides, so that the coarsest level's norms see more than one value.
  for (int64_t& extent : patch) extent = std::max<int64_t>(2, divide_up(extent, stride)) * stride;
  while (patch.product() > (spec_.dims == 2 ? 256 * 256 : 64 * 64 * 64)) {
    int64_t& longest = *std::ranges::max_element(patch);
    if (longest == 2 * stride) break;
    longest -= stride;
  }
  return patch;
}

}  // namespace tapeline
