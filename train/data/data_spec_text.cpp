#include "train/config/task_rules.h"
#include "train/data/data_spec.h"
#include "train/run/json.h"

namespace tapeline {
namespace {

constexpr int kVersion = 1;
constexpr size_t kMaxBytes = 1 << 20;
// In the order of their enumerations.
constexpr std::array kNormalizations = {"zscore", "percentile", "none"};
constexpr std::array kSampleTypes = {"bit",    "uint8", "int8",    "uint16", "int16",
                                     "uint32", "int32", "float32", "float64"};

template <class Enum, class Names>
Enum from_name(const Json& json, const Names& names) {
  const std::string name = json;
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) fail<InputError>("the model's description of its data has the unknown word '{:.40}'", name);
  return static_cast<Enum>(found - names.begin());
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
  if (const int version = json.at("version"); version != kVersion) {
    fail<InputError>("the model describes its data in format {}, and this tapeline reads format {}", version, kVersion);
  }
  DataSpec spec{from_name<Task>(json.at("task"), task_names()), json.at("dims"), json.at("in_channels"),
                from_name<Normalization>(json.at("normalize"), kNormalizations)};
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
  return spec;
}

bool is_consistent(const DataSpec& spec) {
  const TargetSpec& target = spec.target;
  const auto is_count = [](int64_t count) { return count >= 1 && count <= 65536; };
  return (spec.dims == 2 || spec.dims == 3) && is_count(spec.in_channels) && is_count(spec.out_channels()) &&
         (!spec.learns_labels() || (spec.classes.size() >= 2 && spec.classes.size() <= INT16_MAX)) &&
         std::ssize(target.scaling.offset) == target.channels && std::ssize(target.scaling.scale) == target.channels &&
         spec.learns_labels() == task_rules(spec.task).has_masks &&
         (!target.like_image || target.channels == spec.in_channels);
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
  const Json targets = {{"channels", target.channels},     {"type", kSampleTypes[static_cast<int>(target.type)]},
                        {"like_image", target.like_image}, {"offset", target.scaling.offset},
                        {"scale", target.scaling.scale},   {"peak", target.peak}};
  const Json json = {{"version", kVersion},
                     {"task", task_rules(task).name},
                     {"dims", dims},
                     {"in_channels", in_channels},
                     {"normalize", kNormalizations[static_cast<int>(normalization)]},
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
