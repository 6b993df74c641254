// How cases are resampled, normalised, sampled and augmented.
#include <fmt/format.h>
#include <tapeline/text.h>

#include <cmath>

#include "train/imaging/plan/rules.h"

namespace tapeline::plan {
namespace {

/// Slices that are this many times as thick as their pixels are wide tell little of one another.
constexpr double kUnrelatedSlices = 8;
/// Fewer slices leave a 3-D model nothing to pool, and much padding.
constexpr double kFewestSlices = 8;
/// Resampling leaves the thinnest class at least this many pixels across.
constexpr double kLeastThickness = 10;

void choose_slices(const Facts& facts, Draft& draft) {
  const Config config = draft.config();
  if (config.model.dims != 3 || config.data.task == ImageTaskKind::Instances || !config.model.init_from.empty()) return;
  for (const char* key :
       {"model.dims", "model.strides", "model.kernels", "data.slices", "data.patch", "data.spacing"}) {
    if (draft.given(key) != nullptr) return;
  }
  const PerAxis spacing = facts.spacing.value_or(PerAxis{1, 1, 1});
  const double ratio = spacing[0] / std::max(spacing[1], spacing[2]);
  const bool is_thick = ratio >= kUnrelatedSlices && !facts.has_twins[0];
  if (!is_thick && (facts.size[0] >= kFewestSlices || ratio < 1)) return;
  draft.choose("model.dims", "2",
               is_thick ? fmt::format("slices are {:.2g} times as thick as pixels are wide, so 3-D adds little", ratio)
                        : fmt::format("{:.0f} slices are too few for a 3-D model", facts.size[0]));
  draft.choose("data.slices", "true", "trains on slices, but splits and scores whole volumes");
}

/// Coarsens the finest axes first, while the classes stay thick and cases are too large for the time.
PerAxis coarser_spacing(const Facts& facts, const PerAxis& median, double work, int first_axis) {
  // A run should see its data several times, and a patch much of a case.
  const double pixels_wanted = std::max(work / 2000, first_axis == 0 ? 64.0 * 64 * 64 : 256.0 * 256);
  const double frames = first_axis == 0 ? 1 : facts.size[0];
  PerAxis spacing = median;
  double pixels = product(facts.size) / frames;
  for (double length = *std::min_element(median.begin() + first_axis, median.end()); pixels > pixels_wanted;) {
    length *= 1.25;
    PerAxis next = spacing;
    for (int axis = first_axis; axis < 3; ++axis) {
      if (length <= median[axis]) continue;
      if (facts.thickness[axis] * median[axis] / length < kLeastThickness) return spacing;
      next[axis] = length;
    }
    pixels *= product(spacing) / product(next);
    spacing = next;
  }
  return spacing;
}

void choose_spacing(Facts& facts, double work, Draft& draft) {
  // Starting weights bring their own.
  if (draft.given("data.spacing") != nullptr || std::filesystem::is_directory(draft.config().model.init_from)) return;
  if (!facts.spacing) return draft.choose("data.spacing", "null", "the files give no pixel size");
  const PerAxis median = *facts.spacing;
  const int first_axis = 3 - static_cast<int>(draft.config().model.dims);
  const PerAxis spacing = coarser_spacing(facts, median, work, first_axis);
  const std::string text = fmt::format("[{:.5g}]", fmt::join(spacing.begin() + first_axis, spacing.end(), ", "));
  if (spacing != median) {
    draft.choose("data.spacing", text,
                 fmt::format("{} times fewer pixels than at the median; every class stays {} pixels thick",
                             about(product(spacing) / product(median)), kLeastThickness));
  } else if (facts.spacing_range > 1.1) {
    draft.choose("data.spacing", text,
                 fmt::format("the median, since cases differ by a factor of {:.2g}", facts.spacing_range));
  } else if (facts.spacing_range > 1.001) {
    draft.choose("data.spacing", "null", "the spacing hardly varies, and resampling would blur");
  } else {
    draft.choose("data.spacing", text, "that of all cases; later inputs are resampled to it");
  }
  for (int axis = 0; axis < 3; ++axis) {
    for (PerAxis* lengths : {&facts.size, &facts.thickness, &facts.extent})
      (*lengths)[axis] *= median[axis] / spacing[axis];
  }
  facts.spacing = spacing;
}

void choose_classes(const Facts& facts, Draft& draft) {
  Config config = draft.config();
  if (facts.classes.size() == 0 || config.data.threshold) return;
  facts.classes.describe_in(config.data);
  const std::map<std::string, std::string> found = flatten(config);
  const auto choose = [&](const char* key, const char* reason) {
    if (!draft.has(key)) draft.choose(key, found.at(key), reason);
  };
  if (!facts.classes.layers.empty())
    choose("data.mask_layers", "each marks one class, and has its number as its value");
  choose("data.classes", facts.classes.overlap ? "they overlap, so each has an output and a score of its own"
                                               : "the values in the masks; the first is background");
  if (!config.data.ignore.empty()) choose("data.ignore", "dataset.json marks what is not labelled with it");
}

/// nnU-Net takes a channel's name for its method.
std::string method_for(const std::string& channel_name, const std::string& for_ct) {
  const std::string name = lower_case(channel_name);
  if (name == "ct") return for_ct;
  if (name == "nonorm") return "none";
  if (name == "zscore") return "zscore";
  if (name == "rescale_to_0_1") return "percentile";
  return name == "rgb_to_0_1" ? "{mean: 0, std: 255}" : "auto";
}

void choose_normalization(const Facts& facts, Draft& draft) {
  const Config config = draft.config();
  // `ct` clips to the foreground's range, which a regression must not, and a flat foreground cannot.
  const std::string for_ct =
      facts.foreground_varies && config.data.task != ImageTaskKind::Regression ? "ct" : "dataset";
  std::vector<std::string> methods;
  for (const std::string& name : facts.channel_names) methods.push_back(method_for(name, for_ct));
  const bool are_named = std::ssize(methods) == facts.channels || methods.size() == 1;
  if (!config.model.init_from.empty() || !are_named || std::ranges::count(methods, "auto") == std::ssize(methods))
    return draft.choose("data.normalize", "auto", "fitted to the training set, or taken over with starting weights");
  draft.choose("data.normalize", methods.size() == 1 ? methods[0] : fmt::format("[{}]", join(methods, ", ")),
               fmt::format("dataset.json calls the channels {:.60}", join(facts.channel_names, ", ")));
}

void choose_flips(const Facts& facts, const Config& config, Draft& draft) {
  const bool is_sided = std::any_of(facts.is_sided.end() - config.model.dims, facts.is_sided.end(), std::identity());
  if (!is_sided && !facts.is_photo && !facts.is_anatomy) {
    draft.choose("data.augment.flip", "true", "no class keeps to one side, and flips cost nothing");
    draft.choose("data.augment.rotate90", "true", "likewise");
    return;
  }
  draft.choose("data.augment.flip", "false",
               is_sided         ? "a class keeps to one side, so mirror images would mislead"
               : facts.is_photo ? "photos have a top and a bottom"
                                : "anatomy has a top and a front");
  draft.choose("data.augment.flip_width", facts.is_sided[2] || !facts.width_is_across ? "false" : "true",
               !facts.width_is_across ? "the last axis does not run from left to right"
               : facts.is_sided[2]    ? "a class keeps to the left or the right"
                                      : "no class keeps to the left or the right");
}

/// They delay learning by heart, but blur, and slow down all other learning.
void choose_distortions(const Facts& facts, const Config& config, double passes, Draft& draft) {
  const std::string seen = fmt::format("the run sees each pixel about {} times", about(passes));
  const auto choose = [&](const char* name, double value, const std::string& reason) {
    draft.choose(fmt::format("data.augment.{}", name), fmt::format("{}", value), reason);
  };
  if (config.data.task == ImageTaskKind::Regression)
    return;  // They would change the noise or blur that is to be undone.
  const bool are_few = facts.cases < 20;
  if (passes < (are_few ? 2 : 8)) return choose("rotate", 0, seen + ", too seldom to need distortions");
  const bool strong = passes >= (are_few ? 12 : 50);
  const PerAxis spacing = facts.spacing.value_or(PerAxis{1, 1, 1});
  const bool is_thick = config.model.dims == 3 && std::ranges::max(spacing) > 3 * std::ranges::min(spacing);
  const double thickness = std::min(facts.thickness[1], facts.thickness[2]);
  const bool is_thin = thickness > 0 && thickness < 4;
  choose("rotate",
         is_thick ? 0
         : strong ? 20
                  : 10,
         is_thick  ? "tilting would smear the thick slices"
         : are_few ? fmt::format("{} cases show little variety", facts.cases)
                   : seen + ", so it needs variety");
  choose("scale", strong ? 0.2 : 0.1, "sizes vary between cases");
  choose("warp_share", strong && !is_thin ? 0.5 : 0.25,
         is_thin ? fmt::format("warps blur lines that are {:.2g} pixels thick", thickness)
                 : "the other patches stay as sharp as later inputs");
  const bool has_units = config.data.normalize[0].method == Normalization::Ct || facts.looks_like_ct;
  choose("contrast", strong && !has_units ? 0.25 : 0.1, has_units ? "little, as values have units" : "exposure varies");
  if (facts.is_photo) choose("brightness", 0.3, "light varies");
  if (!has_units) choose("gamma", strong ? 0.3 : 0.15, "so does the instrument's response");
  if (strong) choose("noise", 0.1, "keeps the model from learning the noise by heart");
}

}  // namespace

Facts choose_data(Facts facts, double work, const Budget& budget, Draft& draft) {
  choose_slices(facts, draft);
  choose_spacing(facts, work, draft);
  choose_classes(facts, draft);
  choose_normalization(facts, draft);
  const double mib = static_cast<double>(facts.cases + facts.val_cases) * product(facts.size) *
                     static_cast<double>(8 * facts.channels + 2) / (1 << 20);
  if (const double most = static_cast<double>(budget.memory_bytes >> 21); std::min(mib, most) > 2048) {
    draft.choose("data.cache_mib", fmt::format("{:.0f}", std::min(mib, most)),
                 "room for the decoded cases, within half of the memory");
  }
  return facts;
}

void choose_sampling(const Facts& facts, double work, Draft& draft) {
  const Config config = draft.config();
  if (config.data.task != ImageTaskKind::Regression) {
    const bool is_rare = facts.rarest_share < 0.003 || facts.empty_share > 0.5;
    draft.choose("data.foreground_share", is_rare ? "0.6" : "0.33",
                 fmt::format("the rarest class has {}% of the pixels{}", about(100 * facts.rarest_share),
                             is_rare ? ", so most random patches would miss it" : ""));
  }
  choose_flips(facts, config, draft);
  choose_distortions(facts, config, work / static_cast<double>(facts.cases) / product(facts.size), draft);
}

}  // namespace tapeline::plan
