// The settings of the `data` section that have several forms.
#include <fmt/format.h>

#include <cmath>

#include "train/imaging/config/keys.h"

namespace tapeline::config {
namespace {

namespace fs = std::filesystem;
using namespace option;
using Numbers = std::vector<double>;

constexpr size_t kMaxChannels = 1024;

/// A single number counts as a list of one.
bool read_numbers(const YamlNode& node, Numbers& values, Range range, size_t longest) {
  const YamlNode list = node.kind == YamlNode::List ? node : YamlNode{.kind = YamlNode::List, .children = {node}};
  return typed(&values, list_of(number(range), 1, longest)).read(list);
}

bool read_mask_value(const YamlNode& node, MaskValue& value) {
  int64_t grey = 0;
  std::vector<uint8_t> rgb;
  if (!typed(&grey, whole(-0x1p53, 0x1p53)).read(node) && !typed(&rgb, list_of(whole(0, 255), 3, 3)).read(node))
    return false;
  value = rgb.empty() ? MaskValue(grey) : Color{rgb[0], rgb[1], rgb[2]};
  return true;
}

YamlNode mask_value_node(const MaskValue& value) {
  const auto* color = std::get_if<Color>(&value);
  return color != nullptr ? to_node(Numbers(color->begin(), color->end())) : word(to_string(value));
}

Field method_field(Normalization& method) {
  return enumeration(method, {"auto", "zscore", "percentile", "none", "dataset", "ct", "imagenet"});
}

/// A method's name gives one channel, and {mean, std, clip} as many as its lists are long.
bool read_channels(YamlNode node, std::vector<ChannelNormalization>& channels) {
  if (node.kind != YamlNode::Map) return method_field(channels.emplace_back().method).read(node);
  Numbers means = {0}, deviations = {1}, clip;
  ChannelNormalization rule{node.find("least_std") != nullptr ? Normalization::ZScore : Normalization::Fixed};
  const auto read_entry = [&](const YamlNode& entry) {
    if (entry.kind == YamlNode::Null) return true;
    if (entry.key == "border") return typed(&rule.border, flag()).read(entry);
    if (rule.method == Normalization::ZScore) {
      return entry.key == "least_std"
                 ? typed(&rule.least_std, number(kPositive)).read(entry)
                 : entry.key == "background" && typed(&rule.background, number(kAnyNumber)).read(entry);
    }
    if (entry.key == "mean") return read_numbers(entry, means, kAnyNumber, kMaxChannels);
    if (entry.key == "std") return read_numbers(entry, deviations, kPositive, kMaxChannels);
    return entry.key == "clip" && read_numbers(entry, clip, kAnyNumber, 2) && clip.front() < clip.back();
  };
  if (node.children.empty() || !std::ranges::all_of(node.children, read_entry)) return false;
  if (means.size() > 1 && deviations.size() > 1 && means.size() != deviations.size()) return false;
  for (size_t c = 0; c < std::max(means.size(), deviations.size()); ++c) {
    rule.mean = means[c % means.size()];
    rule.std = deviations[c % deviations.size()];
    if (!clip.empty()) rule.clip = {clip[0], clip[1]};
    channels.push_back(rule);
  }
  return true;
}

YamlNode channel_node(ChannelNormalization channel) {
  if (channel.method != Normalization::Fixed && channel.least_std == 0)
    return method_field(channel.method).write().value_or(YamlNode());
  YamlNode map{.kind = YamlNode::Map};
  if (channel.method == Normalization::Fixed) {
    map.add("mean", to_node(channel.mean));
    map.add("std", to_node(channel.std));
  } else {
    map.add("least_std", to_node(channel.least_std));
    map.add("background", to_node(channel.background));
  }
  if (channel.clip) map.add("clip", to_node(Numbers(channel.clip->begin(), channel.clip->end())));
  if (channel.border) map.add("border", word("true"));
  return map;
}

}  // namespace

Field images(Folders& folders) {
  std::vector<fs::path>& all = folders.images;
  const auto read = [&all](const YamlNode& node) {
    all.clear();
    return paths(all).read(node) && !all.empty();
  };
  const auto write = [&all]() -> std::optional<YamlNode> {
    if (all.empty()) return std::nullopt;
    return (all.size() > 1 ? paths(all) : path(all[0])).write();
  };
  return {"a path, or a list with one for each channel", read, write};
}

Field mask_values(std::vector<MaskValue>& values) {
  const auto read = [&values](const YamlNode& node) {
    const auto read_one = [&](const YamlNode& entry) { return read_mask_value(entry, values.emplace_back()); };
    const YamlNode* list = node.at("values");
    if (list == nullptr) return read_one(node);
    return node.children.size() == 1 && list->kind == YamlNode::List && !list->children.empty() &&
           std::ranges::all_of(list->children, read_one);
  };
  const auto write = [&values] {
    YamlNode list{.kind = YamlNode::List};
    for (const MaskValue& value : values) list.children.push_back(mask_value_node(value));
    return values.size() == 1 ? list.children[0] : list.wrapped("values");
  };
  return {"a mask value, [r, g, b] or {values: [...]}", read, write};
}

Field classes(std::vector<ClassEntry>& values) {
  const auto read = [&values](const YamlNode& node) {
    for (const YamlNode& entry : node.children) {
      values.push_back({.name = node.kind == YamlNode::Map ? entry.key : ""});
      if (!mask_values(values.back().values).read(entry)) return false;
    }
    return values.size() >= 2 && values.size() <= kMaxClasses;
  };
  const auto write = [&values] {
    const bool named = std::ranges::any_of(values, [](const ClassEntry& entry) { return !entry.name.empty(); });
    YamlNode all{.kind = named ? YamlNode::Map : YamlNode::List};
    for (ClassEntry& entry : values) {
      all.add(entry.name.empty() ? fmt::format("class {}", all.children.size()) : entry.name,
              *mask_values(entry.values).write());
    }
    return all;
  };
  return {fmt::format("2 to {} mask values, colours or {{values: [...]}}, as a list or by name", kMaxClasses), read,
          write};
}

Field mask_layers(std::optional<std::vector<std::string>>& names) {
  const auto read = [&names](const YamlNode& node) {
    names.reset();
    if (is_word(node, "auto")) return true;
    names.emplace();
    for (const YamlNode& entry : node.children) {
      if (std::ranges::count(*names, entry.text) > 0 || !text(names->emplace_back()).read(entry)) return false;
    }
    return is_null(node) || (node.kind == YamlNode::List && !names->empty() && names->size() < kMaxClasses);
  };
  const auto write = [&names] {
    if (!names) return word("auto");
    YamlNode list{.kind = names->empty() ? YamlNode::Null : YamlNode::List};
    for (const std::string& name : *names) list.children.push_back(in_quotes(name));
    return list;
  };
  return {"auto, a list of distinct names, or null", read, write};
}

Field normalization(DataConfig& data) {
  const auto read = [&channels = data.normalize](const YamlNode& node) {
    channels.clear();
    const auto read_entry = [&](const YamlNode& entry) { return read_channels(entry, channels); };
    const bool is_read =
        node.kind == YamlNode::List ? std::ranges::all_of(node.children, read_entry) : read_entry(node);
    return is_read && !channels.empty();
  };
  const auto write = [&data] {
    YamlNode list{.kind = YamlNode::List};
    for (const ChannelNormalization& channel : data.normalize) list.children.push_back(channel_node(channel));
    return list.children.size() == 1 ? list.children[0] : list;
  };
  Normalization any{};
  return {method_field(any).values +
              "; {mean, std, clip: [low, high], border}, with std > 0; {least_std, background, border}; or a list with "
              "one for each channel",
          read, write};
}

Field spacing(std::optional<Numbers>& value) {
  const auto read = [&value](const YamlNode& node) {
    value.emplace();
    return is_word(node, "auto") || read_numbers(node, *value, kPositive, 3);
  };
  return {"auto, a length > 0, a list with one for each axis", read,
          [&value] { return value && !value->empty() ? to_node(*value) : word("auto"); }};
}

Field nodata(DataConfig& data) {
  const auto read = [&data](const YamlNode& node) {
    data.file_nodata = !is_null(node);
    if (is_word(node, "nan") || is_word(node, ".nan")) data.nodata = NAN;
    return data.nodata || is_null(node) || is_word(node, "auto") || typed(&data.nodata, number(kAnyNumber)).read(node);
  };
  const auto write = [&data] {
    if (data.nodata) return std::isnan(*data.nodata) ? word("nan") : to_node(*data.nodata);
    return data.file_nodata ? word("auto") : YamlNode();
  };
  return {"auto, a number, nan or null", read, write};
}

}  // namespace tapeline::config

std::string tapeline::to_string(const MaskValue& value) {
  const auto* color = std::get_if<Color>(&value);
  return color != nullptr ? fmt::format("[{}]", fmt::join(*color, ", ")) : std::to_string(std::get<int64_t>(value));
}
