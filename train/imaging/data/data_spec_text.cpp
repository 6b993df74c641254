#include <tapeline/json.h>

#include <charconv>

#include "train/imaging/config/task_rules.h"
#include "train/imaging/data/data_spec.h"

namespace tapeline {
namespace {

constexpr size_t kMaxBytes = 1 << 25;
// In the order of their enumerations.
constexpr std::array kNormalizations = {"zscore", "percentile", "none", "dataset", "ct", "imagenet", "fixed"};
constexpr std::array kAxes = {"auto", "ras", "stored"};
constexpr std::array kSampleTypes = {"bit",    "uint8", "int8",    "uint16", "int16",
                                     "uint32", "int32", "float32", "float64"};

template <class Enum, class Names>
Enum from_name(const Json& json, const Names& names) {
  const std::string name = json;
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) fail<InputError>("the model's description of its data has the unknown word '{:.40}'", name);
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

static void to_json(Json& json, Normalization method) { json = kNormalizations[static_cast<int>(method)]; }
static void from_json(const Json& json, Normalization& method) {
  method = from_name<Normalization>(json, kNormalizations);
}
static void to_json(Json& json, Axes axes) { json = kAxes[static_cast<int>(axes)]; }
static void from_json(const Json& json, Axes& axes) { axes = from_name<Axes>(json, kAxes); }
TAPELINE_JSON(Frame, axes, planar, known, directions, thick_axis, least_cosine)
TAPELINE_JSON(Spacing, unit, smallest, median, largest, target)
TAPELINE_JSON(ChannelNormalization, method, mean, std, clip)
TAPELINE_JSON(ValueRange, lows, highs)
TAPELINE_JSON(Normalizer, channels, smallest_scale, white, ranges)
TAPELINE_JSON(Steps, frame, spacing, normalizer, slices)

namespace {

/// JSON's numbers have no NaN, so a no-data value is text.
Json nodata_json(std::optional<double> value) { return value ? Json(fmt::format("{}", *value)) : Json(); }
std::optional<double> to_nodata(const Json& json) {
  if (json.is_null()) return std::nullopt;
  const std::string text = json;
  double value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ptr != text.data() + text.size())
    fail<InputError>("the model's description of its data has the no-data value '{:.40}'", text);
  return value;
}

bool is_count(int64_t count) { return count >= 1 && count <= 65536; }

/// What version 0.1.0 did, and did not write down.
void fill_in_format_1(DataSpec& spec, Normalization method) {
  spec.steps.frame.planar = spec.dims == 2;
  spec.steps.normalizer = {
      std::vector<ChannelNormalization>(is_count(spec.in_channels) ? spec.in_channels : 0, {method}),
      Normalizer::kSmallestScaleInFormat1};
  for (int flip = 1; flip < (spec.dims == 2 ? 4 : 8); ++flip) spec.flips.push_back(flip);
}

Json value_json(const MaskValue& value) {
  return std::visit([](const auto& held) { return Json(held); }, value);
}
MaskValue to_value(const Json& json) {
  return json.is_array() ? MaskValue(json.get<Color>()) : MaskValue(json.get<int64_t>());
}
std::vector<MaskValue> to_values(const Json& parent, const char* key) {
  std::vector<MaskValue> values;
  for (const Json& entry : parent.value(key, Json::array())) values.push_back(to_value(entry));
  return values;
}

DataSpec parse(const Json& json) {
  const int version = json.at("version");
  if (version < 1 || version > DataSpec::kFormat) {
    fail<InputError>("the model describes its data in format {}, and this tapeline reads up to {}", version,
                     DataSpec::kFormat);
  }
  DataSpec spec{.task = from_name<ImageTaskKind>(json.at("task"), task_names()),
                .dims = json.at("dims"),
                .in_channels = json.at("in_channels"),
                .format = version};
  const Json &masks = json.at("masks"), &targets = json.at("targets");
  for (const Json& entry : masks.at("classes"))
    spec.classes.classes.push_back({to_value(entry.at("value")), entry.at("name"), to_values(entry, "more_values")});
  spec.classes.more_ignored = to_values(masks, "more_ignored");
  if (masks.contains("channel")) spec.classes.channel = masks["channel"].get<uint16_t>();
  if (masks.contains("ignore")) spec.classes.ignore = to_value(masks["ignore"]);
  if (masks.contains("threshold")) spec.classes.threshold = masks["threshold"].get<double>();
  masks.at("palette").get_to(spec.classes.palette);
  spec.classes.one_bit = masks.at("one_bit");
  spec.target = {targets.at("channels"),
                 from_name<SampleType>(targets.at("type"), kSampleTypes),
                 targets.at("like_image"),
                 {targets.at("offset"), targets.at("scale")},
                 targets.at("peak")};
  spec.channel_files = json.value("channel_files", spec.channel_files);
  if (version == 1 && !json.contains("steps")) {
    fill_in_format_1(spec, json.at("normalize"));
    return spec;
  }
  json.at("steps").get_to(spec.steps);
  json.at("flips").get_to(spec.flips);
  spec.nodata = to_nodata(json.at("nodata"));
  spec.file_nodata = json.at("file_nodata");
  spec.smallest_object = masks.value("smallest_object", int64_t{0});
  spec.target.nodata = to_nodata(targets.at("nodata"));
  return spec;
}

bool is_consistent(const Steps& steps, int dims, size_t channels) {
  const auto are_lengths = [&](const Spacing::Lengths& lengths) {
    return lengths.empty() || (std::ssize(lengths) == dims && std::ranges::min(lengths) > 0);
  };
  const auto is_rule = [](const ChannelNormalization& rule) {
    return rule.std > 0 && (!rule.clip || (*rule.clip)[0] <= (*rule.clip)[1]);
  };
  const Normalizer& normalizer = steps.normalizer;
  return steps.frame.planar == (dims == 2) && (!steps.slices || dims == 2) && steps.frame.thick_axis >= -1 &&
         steps.frame.thick_axis < 3 && are_lengths(steps.spacing.smallest) && are_lengths(steps.spacing.largest) &&
         are_lengths(steps.spacing.target) && normalizer.channels.size() == channels &&
         std::ranges::all_of(normalizer.channels, is_rule) && normalizer.smallest_scale > 0;
}

bool is_consistent(const DataSpec& spec) {
  const TargetSpec& target = spec.target;
  const auto is_flip = [&](int flip) { return flip >= 0 && flip < 1 << spec.dims; };
  return (spec.dims == 2 || spec.dims == 3) && is_count(spec.in_channels) && is_count(spec.out_channels()) &&
         (!spec.learns_labels() || (spec.classes.size() >= 2 && spec.classes.size() <= INT16_MAX)) &&
         std::ssize(target.scaling.offset) == target.channels && std::ssize(target.scaling.scale) == target.channels &&
         (!task_rules(spec.task).has_objects || spec.classes.size() == 3) &&
         spec.learns_labels() == task_rules(spec.task).has_masks &&
         (!target.like_image || target.channels == spec.in_channels) &&
         is_consistent(spec.steps, spec.dims, spec.in_channels) && !spec.flips.empty() && spec.flips.size() <= 8 &&
         spec.flips[0] == 0 && std::ranges::all_of(spec.flips, is_flip);
}

}  // namespace

std::string DataSpec::to_text() const {
  Json masks = {{"classes", Json::array()}, {"palette", classes.palette}, {"one_bit", classes.one_bit}};
  for (const ClassEntry& entry : classes.classes) {
    masks["classes"].push_back({{"name", entry.name}, {"value", value_json(entry.value)}});
    for (const MaskValue& value : entry.more_values)
      masks["classes"].back()["more_values"].push_back(value_json(value));
  }
  for (const MaskValue& value : classes.more_ignored) masks["more_ignored"].push_back(value_json(value));
  if (classes.channel) masks["channel"] = *classes.channel;
  if (classes.ignore) masks["ignore"] = value_json(*classes.ignore);
  if (classes.threshold) masks["threshold"] = *classes.threshold;
  if (smallest_object > 0) masks["smallest_object"] = smallest_object;
  const Json targets = {{"channels", target.channels},         {"type", kSampleTypes[static_cast<int>(target.type)]},
                        {"like_image", target.like_image},     {"offset", target.scaling.offset},
                        {"scale", target.scaling.scale},       {"peak", target.peak},
                        {"nodata", nodata_json(target.nodata)}};
  const Json json = {{"version", format},
                     {"task", task_rules(task).name},
                     {"dims", dims},
                     {"in_channels", in_channels},
                     {"normalize", steps.normalizer.channels[0].method},
                     {"steps", steps},
                     {"flips", flips},
                     {"nodata", nodata_json(nodata)},
                     {"file_nodata", file_nodata},
                     {"channel_files", channel_files},
                     {"masks", masks},
                     {"targets", targets}};
  return tapeline::to_text(json);
}

DataSpec DataSpec::from_text(std::string_view text) {
  try {
    if (text.size() > kMaxBytes)
      fail<InputError>("the model's description of its data has more than {} bytes", kMaxBytes);
    DataSpec spec = parse(parse_json(text));
    if (!is_consistent(spec)) fail<InputError>("the model's description of its data contradicts itself");
    return spec;
  } catch (const Json::exception& error) {
    fail<InputError>("the model's description of its data is damaged: {:.200}", error.what());
  }
}

}  // namespace tapeline
