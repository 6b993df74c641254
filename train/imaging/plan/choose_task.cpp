// Tells masks, numbered objects and images apart, and pictures from volumes.
#include <tapeline/text.h>

#include <cmath>
#include <set>

#include "train/imaging/data/data_spec.h"
#include "train/imaging/images/reading.h"
#include "train/imaging/plan/layout.h"
#include "train/imaging/tasks/instance_shapes.h"

namespace tapeline::plan {
namespace {

constexpr size_t kCasesRead = 12;
/// More values than this are not guessed to be classes.
constexpr size_t kMostClasses = 64;

/// What a few targets hold.
class Glance {
 public:
  void add(const Image& target) {
    is_jpeg_ = is_jpeg_ || target.source.format == "jpeg";
    const ChannelStatistics all = measure_channels(target.values, 1)[0];
    highest_ = std::max(highest_, all.high);
    const double margin = (all.high - all.low) / 8;
    int64_t changes = 0, between = 0, fractions = 0;
    for (int64_t i = target.channels; i < std::ssize(target.values); ++i) {
      const float value = target.values[i];
      if (!(value > all.low)) continue;
      if (value > all.low + margin) ++(value < all.high - margin ? grey_ : white_);
      if (value == all.high) continue;
      ++between;
      const float jump = std::abs(value - target.values[i - target.channels]);
      changes += jump > 0 ? 1 : 0;
      small_changes_ += jump > 0 && jump <= 2 ? 1 : 0;
      fractions += std::abs(value - std::rint(value)) > 0.04F ? 1 : 0;
    }
    between_ += between;
    changes_ += changes;
    has_fractions_ = has_fractions_ || fractions > 0;
    if (has_fractions_ || is_jpeg_ || target.channels > 4) return;
    std::set<MaskValue> own;
    for (const auto& [value, count] : ClassMap().census(target).counts) {
      own.insert(value);
      if (value != MaskValue(0)) (value == MaskValue(255) ? at_255_ : not_at_255_) += count;
    }
    own.erase(0);
    values_.insert(own.begin(), own.end());
    if (own.size() < 2) return;
    counts_.insert(own.size());
    has_gaps_ = has_gaps_ || *own.rbegin() != MaskValue(std::ssize(own));
    has_255_among_others_ = has_255_among_others_ || own.contains(255);
    if (2 * changes > between || *own.begin() < MaskValue(0)) return;
    const std::vector<int32_t> objects = read_objects(target, {});
    std::vector<int16_t> tags = object_tags(objects);
    objects_ += std::ranges::max(objects);
    parts_ += mark_cores(tags, {as_volume(target.size), {1, 1, 1}, true});
  }

  /// Labels come in patches, while neighbours in an image differ often, or else gently.
  bool has_shades() const {
    return is_jpeg_ || has_fractions_ ||
           (values_.size() > kMostClasses / 4 && (2 * changes_ > between_ || 5 * small_changes_ > 4 * changes_));
  }
  bool is_black_and_white() const { return white_ > grey_; }
  double highest() const { return highest_; }

  /// Organs are one part each too, but cases have nearly the same ones.
  bool has_object_ids() const {
    if (objects_ == 0 || 2 * parts_ > 3 * objects_ || *counts_.rbegin() < 4) return false;
    return values_.size() > kMostClasses || (!has_gaps_ && counts_.size() >= 3);
  }

  /// As Pascal VOC and Cityscapes mark what is not labelled.
  bool ignores_255() const {
    return has_255_among_others_ && not_at_255_ > at_255_ && *values_.rbegin() == MaskValue(255) &&
           *std::next(values_.rbegin()) < MaskValue(int64_t{kMostClasses / 2 + 8});
  }

 private:
  bool is_jpeg_ = false, has_fractions_ = false, has_gaps_ = false, has_255_among_others_ = false;
  double highest_ = 0;
  /// Values near their target's highest, and those far from both ends.
  int64_t white_ = 0, grey_ = 0;
  /// Values between the lowest and the highest, and those of them that differ from the pixel before.
  int64_t between_ = 0, changes_ = 0, small_changes_ = 0;
  int64_t at_255_ = 0, not_at_255_ = 0;
  int64_t objects_ = 0, parts_ = 0;
  std::set<MaskValue> values_;
  /// Of the values in each target.
  std::set<size_t> counts_;
};

/// What the user's settings say of the model's axes, or 0.
int given_dims(const Draft& draft) {
  if (const config::YamlNode* dims = draft.given("model.dims"); dims != nullptr && !dims->text.empty())
    return dims->text == "3" ? 3 : 2;
  for (const char* key : {"data.patch", "data.spacing"}) {
    const config::YamlNode* sizes = draft.given(key);
    if (sizes != nullptr && sizes->children.size() > 1) return sizes->children.size() == 3 ? 3 : 2;
  }
  const config::YamlNode* type = draft.given("model.type");
  return type != nullptr && type->text == "resnet_unet" ? 2 : 0;
}

void choose_dims(const Image& target, bool given_slices, Draft& draft) {
  const bool is_stack = target.size.size() == 3 && std::ranges::min(target.size) > 1;
  if (!is_stack) {
    draft.choose("model.dims", "2", "the cases are pictures");
  } else if (given_slices || given_dims(draft) == 2 || is_time_series(target)) {
    draft.choose("model.dims", "2",
                 is_time_series(target) ? "the cases are time series" : "as the given settings need");
    draft.choose("data.slices", "true", "a 2-D model learns from stacks frame by frame");
  } else {
    draft.choose("model.dims", "3", "the cases are volumes");
  }
}

}  // namespace

void choose_task(Draft& draft, bool has_classes) {
  // Without the settings that must agree with what is chosen here.
  Config config = draft.config({"model=null", "data.patch=auto", "data.spacing=null"});
  const DataConfig& data = config.data;
  if (!data.train.source.type.empty()) return;  // It has no files to go by.
  Findings findings;
  const std::vector<CaseFiles> cases = find_cases(data.train, findings);
  findings.fail_on_problems();

  Reading reading{{.keep_palette = true}};
  reading.stacks = true;
  reading.nodata = data.nodata;
  const Image first = read_image_as(cases[0].targets[0], reading);
  choose_dims(first, data.slices, draft);

  if (has_classes || !data.classes.empty() || data.threshold) {
    draft.choose("data.task", "segmentation", "the classes are known");
  } else if (std::ranges::any_of(cases, [](const CaseFiles& files) { return files.targets.size() > 1; })) {
    draft.choose("data.task", "instances", "a case has a file for each object; segmentation would merge them");
  } else if (data.mask_channel) {
    draft.choose("data.task", "segmentation", "a channel of the masks holds the labels");
  } else if (data.task == ImageTaskKind::Segmentation) {
    Glance glance;
    const size_t count = std::min(cases.size(), kCasesRead);
    for (size_t i = 0; i < count; ++i) {
      const std::filesystem::path& file = cases[i * cases.size() / count].targets[0];
      Image target = read_image_as(file, reading);
      mark_nodata(target);
      naming(file, [&] { glance.add(target); });
    }
    const bool is_free = draft.given("data.task") == nullptr;
    const std::string name = lower_case(data.train.targets.filename().string());
    const auto is_named = [&](std::initializer_list<const char*> words) {
      return std::ranges::any_of(words, [&](const char* word) { return name.find(word) != std::string::npos; });
    };
    const bool are_masks = is_named({"mask", "label", "seg", "manual", "annot", "instance"});
    if (is_free && !are_masks && is_named({"clean", "high", "depth", "height"})) {
      draft.choose("data.task", "regression", "the targets' folder is named as one of images");
    } else if (glance.has_shades() && glance.is_black_and_white()) {
      draft.choose("data.task", "segmentation", "the targets are masks");
      draft.choose("data.threshold", fmt::format("{:g}", glance.highest() / 2),
                   "the masks are black and white, with blurred edges");
    } else if (is_free && glance.has_shades() && !are_masks) {
      draft.choose("data.task", "regression", "the targets are images, not masks");
    } else if (is_free && (is_named({"instance"}) || (!glance.has_shades() && glance.has_object_ids()))) {
      draft.choose("data.task", "instances", "the masks number objects; if the values are classes, set segmentation");
    } else {
      draft.choose("data.task", "segmentation", "the masks' values look like classes; for object ids, set instances");
      if (glance.ignores_255() && data.classes.empty())
        draft.choose("data.ignore", "255", "beside small labels, it usually marks what is not labelled");
    }
  }
}

}  // namespace tapeline::plan
