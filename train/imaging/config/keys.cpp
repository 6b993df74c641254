#include "train/imaging/config/keys.h"

#include <fmt/core.h>
#include <tapeline/data.h>
#include <tapeline/scores.h>

#include "train/imaging/config/task_rules.h"

namespace tapeline::config {
namespace {

using namespace option;

/// A list of splits, each with the keys that a single one has.
Field parts(Folders& all) {
  const auto fields = [](Folders& part) {
    return std::map<std::string, Field>{{"images", images(part)},
                                        {"targets", path(part.targets)},
                                        {"scored", path(part.scored)},
                                        {"source", component(part.source, data_sources())}};
  };
  const auto read = [=, &all](const YamlNode& list) {
    return !list.children.empty() && std::ranges::all_of(list.children, [&](const YamlNode& part) {
      const std::map<std::string, Field> own = fields(all.parts.emplace_back());
      return std::ranges::all_of(part.children, [&](const YamlNode& entry) {
        return own.contains(entry.key) && (is_null(entry) || own.at(entry.key).read(entry));
      });
    });
  };
  const auto write = [=, &all] {
    YamlNode list{.kind = YamlNode::List};
    for (Folders& part : all.parts) {
      YamlNode& map = list.children.emplace_back(YamlNode{.kind = YamlNode::Map});
      for (const auto& [key, field] : fields(part)) {
        if (const std::optional<YamlNode> value = field.write()) map.add(key, *value);
      }
    }
    return all.parts.empty() ? std::nullopt : std::optional(list);
  };
  return {"a list of {images, targets}", read, write};
}

bool is_list(const YamlNode* node) { return node != nullptr && node->kind == YamlNode::List; }

void add_data(Table& t, DataConfig& d, const YamlNode& written) {
  // Rows that do not apply are never read, and need only something to refer to.
  static double no_share;
  static Folders no_folders;
  static Fold no_fold;
  double* share = std::get_if<double>(&d.val);
  const bool has_folders = std::holds_alternative<Folders>(d.val), has_fold = std::holds_alternative<Fold>(d.val);
  Folders& val = has_folders ? std::get<Folders>(d.val) : no_folders;
  Fold& fold = has_fold ? std::get<Fold>(d.val) : no_fold;
  const bool one_train = d.train.parts.empty() && !is_list(written.at("data.train"));
  const bool val_list = !val.parts.empty() || is_list(written.at("data.val")), one_val = has_folders && !val_list;
  Field val_share = config::share(share != nullptr ? *share : no_share);
  val_share.values += ", {images, targets}, a list of those, or {folds, fold}";

  t.section("data");
  const size_t first_path = t.settings.size();
  t.add("train", parts(d.train), "In place of the next keys: several sets, such as old and new cases", !one_train);
  t.add("train.images", images(d.train), "Required: the folder of training images, or a pattern", one_train);
  t.add("train.targets", path(d.train.targets), "Required: the folder of their masks or target images, or a pattern",
        one_train);
  t.add("train.scored", or_unset(d.train.scored, "null", path(d.train.scored)),
        "A folder or pattern of masks: only pixels that are not 0 in them count", one_train);
  t.add("train.source", component(d.train.source, data_sources()),
        "In place of files: cases that a plugin or a program gives", one_train);
  t.add("val", val_list ? parts(val) : val_share,
        "The share of `train` held out for validation, the same files for every seed; 0 for none",
        share != nullptr || val_list);
  t.add("val.images", images(val), "The folder of validation images, or a pattern", one_val);
  t.add("val.targets", path(val.targets), "The folder of their masks or target images, or a pattern", one_val);
  t.add("val.scored", or_unset(val.scored, "null", path(val.scored)), "As `train.scored`", one_val);
  t.add("val.source", component(val.source, data_sources()), "As `train.source`", one_val);
  for (Setting& setting : std::span(t.settings).subspan(first_path)) {
    if (setting.key != "data.val" || val_list) setting.on_resume = OnResume::MayMove;
  }
  t.add("val.folds", typed(&fold.folds, whole(2, kMaxFolds)), "Divides `train` into so many parts of like size",
        has_fold);
  t.add("val.fold", typed(&fold.fold, whole(0, kMaxFolds - 1)), "The part that is held out, from 0", has_fold);
  t.add("group_by", or_unset(d.group_by, "null", text(d.group_by)),
        "A regular expression over the cases' names. Cases with the same first capture stay on one side of the split");
  t.add("spacing", or_unset(d.spacing, "null", spacing(d.spacing)),
        "Cases are resampled to it, and results back. auto: the training set's median");
  t.add("scale", &d.scale, number({.low = 0.001, .high = 8}),
        "Multiplies the pixels along each axis, after `spacing` and also without one. Results have the input's size");
  t.add("axes", enumeration(d.axes, {"auto", "ras", "stored"}),
        "How volumes are turned. auto: to the training set's frame, with thick slices first");
  t.add("slices", &d.slices, flag(), "A 2-D model trains on the slices of volumes, which are split and scored whole");
  t.add("channels", &d.channels, list_of(whole(0, 65535), 1, 1024), "null",
        "The images' channels that the model takes, in this order, counted from 0. null: all");
  t.add("nodata", nodata(d),
        "Pixels with this value take no part in normalisation, losses or scores. auto: what each file declares");
  t.add("patch", &d.patch, list_of(whole(1, 16384), 1, 3), "auto",
        "The size of random crops, [H, W] or [D, H, W]. auto: the median image, shrunk to at most 256² or 64³ pixels, "
        "in multiples of the model's stride");
  t.add("shuffle", &d.shuffle, flag(), "A new order in each epoch. false: byte order of the stems");
  t.add(
      "normalize", normalization(d),
      "How values reach the model: see preprocessing.md. auto is fitted to the training set, and the run's config has "
      "what it chose");
  t.add("normalize_targets", enumeration(d.normalize_targets, {"auto", "like_image", "dataset"}),
        "Regression: scale each target as its image, or by the mean and deviation of all. auto: like_image if the "
        "targets' means follow the images'");
  t.add(
      "classes", or_unset(d.classes, "auto", classes(d.classes)),
      "In class order; class 0 is background. Classes that share values overlap. auto: from dataset.json or the masks");
  t.add("ignore", or_unset(d.ignore, "null", mask_values(d.ignore)), "Pixels with this value are not scored");
  t.add("mask_channel", &d.mask_channel, whole(0, 65535), "null",
        "The channel of the masks that holds the labels, from 0; alpha is the last");
  t.add("mask_layers", mask_layers(d.mask_layers),
        "The names of a case's mask files, or of a mask's channels, if each marks one class. null: files are merged");
  t.add("nearest_class", &d.nearest_class, flag(),
        "A mask value that no class lists counts as the nearest that one does, as suits JPEG files and soft edges");
  t.add("threshold", &d.threshold, number(kAnyNumber), "null",
        "Mask values at or above it are class 1, the rest class 0");
  t.add("foreground_share", &d.foreground_share, number(kShare),
        "The share of patches placed on a pixel of a random foreground class");
  t.add("outer_background", &d.outer_background, flag(),
        "For scribbles: where strokes of background surround all others in a picture or slice, what lies beyond them "
        "is learnt as background");
  t.add("clean_up", &d.clean_up, flag(),
        "Segmentation: each validation fits a clean-up of pieces and holes, which the model file keeps");
  t.add("cache_mib", &d.cache_mib, whole(0, 1 << 30),
        "Memory for decoded files, in each process; the rest are read again when needed")
      .on_resume = OnResume::Allowed;

  AugmentConfig& a = d.augment;
  t.section("data.augment");
  t.add("flip", &a.flip, flag(), "Mirrors each axis half of the time");
  t.add("flip_width", &a.flip_width, flag(), "Mirrors only left and right, as suits photos");
  t.add("rotate90", &a.rotate90, flag(), "Turns by a multiple of 90° in the H-W plane");
  t.add("rotate", &a.rotate, number({.high = 180}),
        "Turns by up to this many degrees either way; volumes about each axis");
  t.add("scale", &a.scale, number({.high = 3}), "Zooms by a factor between 1 / (1 + x) and 1 + x");
  t.add("elastic", &a.elastic, number({.high = 100}),
        "Bends smoothly: the deviation, in pixels, of the shifts of a grid with 4 cells across the patch");
  t.add("warp_share", &a.warp_share, number({.high = 1}),
        "The share of patches that `rotate`, `scale` and `elastic` touch; the rest stay sharp");
  t.add("brightness", &a.brightness, number(), "Adds up to this many of the image's deviations either way");
  t.add("contrast", &a.contrast, number(),
        "Stretches about the image's mean by a factor between 1 / (1 + x) and 1 + x");
  t.add("gamma", &a.gamma, number({.high = 9}),
        "Raises values, within the image's range, to a power between 1 / (1 + x) and 1 + x");
  t.add("color", &a.color, number({.high = 1}),
        "Varies stains and colours: shifts each channel, and mixes the others into it, by up to this many deviations");
  t.add("noise", &a.noise, number(), "Adds Gaussian noise of up to this many of the image's deviations");
  t.add("custom", components(a.custom, augmentations()),
        "Augmentations that a plugin or a program adds. They run last, in this order");
}

void add_scores(Table& t, ScoresConfig& s) {
  t.section("scores");
  t.add("tolerance", &s.tolerance, number(), "auto", "Of the surface Dice, in the files' unit of length. auto: 1")
      .on_resume = OnResume::Allowed;
  t.add("data_range", &s.data_range, number(kPositive), "auto",
        "Of PSNR and SSIM. auto: 255 for 8 bits, else the range of the training targets");
  t.add("custom", components(s.custom, custom_scores()), "Further scores, which a plugin or a program has registered")
      .on_resume = OnResume::Allowed;
}

}  // namespace

void declare_image_keys(Table& table, DataConfig& data, ScoresConfig& scores, const YamlNode& written) {
  const YamlNode* val = written.at("data.val");
  if (names_fold(val)) {
    if (!std::holds_alternative<Fold>(data.val)) data.val = Fold();
  } else if ((is_list(val) || (val != nullptr && val->kind == YamlNode::Map)) &&
             !std::holds_alternative<Folders>(data.val)) {
    data.val = Folders();
  }
  add_data(table, data, written);
  add_scores(table, scores);
}

void check_image_keys(const TrainerConfig& c, DataConfig& d, bool needs_targets, std::vector<std::string>& faults) {
  const auto require = [&](bool holds, const std::string& key, const std::string& otherwise) {
    if (!holds) faults.push_back(c.where(key) + " " + otherwise);
  };
  const auto require_cases = [&](const Folders& folders, const std::string& key) {
    if (!folders.source.type.empty()) {
      return require(folders.images.empty() && folders.targets.empty() && folders.scored.empty(), key + ".source",
                     "takes the place of files; give one or the other");
    }
    if (folders.images.empty() || (folders.targets.empty() && needs_targets)) {
      faults.push_back(fmt::format("{} must be given as {{images: FOLDER{}}}",
                                   c.origins.contains(key) ? c.where(key) : c.where("") + key,
                                   needs_targets ? ", targets: FOLDER" : ""));
    }
    require(needs_targets || folders.targets.empty(), key + ".targets", "is given, but the task takes no targets");
  };
  const auto require_parts = [&](const Folders& folders, const std::string& key) {
    for (const Folders& part : folders.parts.empty() ? std::vector{folders} : folders.parts) require_cases(part, key);
  };
  require_parts(d.train, "data.train");
  if (const auto* val = std::get_if<Folders>(&d.val)) require_parts(*val, "data.val");
  if (d.spacing && d.spacing->size() == 1) d.spacing->resize(c.model.dims, d.spacing->front());

  if (const Options model = model_options(c.model); c.model.type == "unet") {
    require(model.text("upsample") != "cubic" || c.model.dims == 2, "model.upsample",
            "cannot be cubic in 3-D; use linear");
    require(!model.flag("add_input") || !task_rules(d.task).has_masks, "model.add_input",
            "is for data.task: regression");
  }
  for (const LossTerm& term : c.loss) {
    const bool for_masks =
        term.type == "cross_entropy" || term.type == "dice" || term.type == "focal" || term.type == "bce";
    require(term.weight == 0 || task_rules(d.task).has_masks || !for_masks, "loss." + term.type,
            "is for data.task: segmentation");
  }

  require(d.patch.empty() || d.patch.size() == c.model.dims, "data.patch",
          fmt::format("has {} sizes, but model.dims is {}", d.patch.size(), c.model.dims));
  require(d.patch.product() <= 1 << 28, "data.patch", "has more than 2^28 pixels");
  const auto* share = std::get_if<double>(&d.val);
  require(!c.train.patience || share == nullptr || *share > 0, "train.patience", "needs validation, but data.val is 0");
  const Fold fold = std::holds_alternative<Fold>(d.val) ? std::get<Fold>(d.val) : Fold();
  require(fold.fold < fold.folds, "data.val.fold", fmt::format("counts from 0, so it must be below {}", fold.folds));
  require(!d.threshold || d.classes.size() <= 2, "data.threshold", "makes two classes, but data.classes has more");
  constexpr const char* kOnlyForSegmentation = "is for segmentation, so leave it out with this data.task";
  const bool has_layers = d.mask_layers && !d.mask_layers->empty();
  if (d.task != ImageTaskKind::Segmentation) {
    for (const auto& [key, is_set] : {std::pair("data.classes", !d.classes.empty()),
                                      {"data.threshold", d.threshold.has_value()},
                                      {"data.mask_layers", has_layers}})
      require(!is_set, key, kOnlyForSegmentation);
  }
  require(!has_layers || (!d.threshold && !d.mask_channel && !d.nearest_class), "data.mask_layers",
          "does not go with data.threshold, data.mask_channel or data.nearest_class");
  require(!d.nearest_class || (!d.classes.empty() && !d.threshold), "data.nearest_class",
          "needs data.classes, and no data.threshold");
  if (!task_rules(d.task).has_masks) {
    require(d.ignore.empty(), "data.ignore", kOnlyForSegmentation);
    require(d.foreground_share == 0, "data.foreground_share", kOnlyForSegmentation);
    require(!d.outer_background, "data.outer_background", kOnlyForSegmentation);
  }
  require(!d.slices || c.model.dims == 2, "data.slices", "is for model.dims: 2");
  require(!d.spacing || d.spacing->empty() || d.spacing->size() == c.model.dims, "data.spacing",
          fmt::format("needs a length for each of the model's {} axes", c.model.dims));
  // Only classes beside the background may share a value.
  std::map<MaskValue, size_t> last_class;
  bool overlap = false;
  for (size_t number = 0; number < d.classes.size(); ++number) {
    for (const MaskValue& value : d.classes[number].values) {
      const auto [earlier, is_new] = last_class.emplace(value, number);
      require(is_new || (earlier->second != 0 && earlier->second != number), "data.classes",
              fmt::format("has {} twice", to_string(value)));
      require(is_new || earlier->second == number || d.classes[earlier->second].values != d.classes[number].values,
              "data.classes", fmt::format("has {} twice, for two classes that are the same", to_string(value)));
      overlap = overlap || !is_new;
      earlier->second = number;
    }
  }
  require(!overlap || std::ssize(d.classes) - 1 <= kMaxOverlappingClasses, "data.classes",
          fmt::format("has classes that share values, so it may have only {} beside the background",
                      kMaxOverlappingClasses));
  for (const MaskValue& value : d.ignore) {
    require(last_class.emplace(value, 0).second, "data.ignore",
            fmt::format("has {} twice, or it is also one of data.classes", to_string(value)));
  }
}

}  // namespace tapeline::config
