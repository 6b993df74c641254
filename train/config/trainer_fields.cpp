// The trainer's settings that have a form of their own.
#include <tapeline/check.h>
#include <tapeline/model_file.h>
#include <tapeline/text.h>

#include "train/config/schema.h"

namespace tapeline::config {
namespace {

constexpr size_t kMaxGroups = 256;

std::vector<std::pair<std::string, Field>> fields_of(OptimizerGroup& group) {
  return {{"match", text(group.match)},
          {"lr_scale", typed(&group.lr_scale, option::number())},
          {"weight_decay", or_unset(group.weight_decay, "auto", typed(&group.weight_decay, option::number()))},
          {"frozen", typed(&group.frozen, option::flag())}};
}

bool read_group(const YamlNode& node, OptimizerGroup& group) {
  const auto fields = fields_of(group);
  const auto read_entry = [&](const YamlNode& entry) {
    return std::ranges::any_of(fields,
                               [&](const auto& field) { return field.first == entry.key && field.second.read(entry); });
  };
  return node.kind == YamlNode::Map && std::ranges::all_of(node.children, read_entry) && !group.match.empty();
}

}  // namespace

Field share(double& value) {
  const Field field = typed(&value, option::number(option::kBelowOne));
  return {field.values, [=](const YamlNode& node) { return field.read(is_null(node) ? word("0") : node); },
          field.write};
}

Field device(std::string& value) {
  const auto read = [&value](const YamlNode& node) {
    value = lower_case(node.text);
    const std::string type = value.substr(0, value.find(':')), index = value.substr(type.size());
    const bool numbered =
        index.size() > 1 && index.size() < 5 && index.find_first_not_of("0123456789", 1) == std::string::npos;
    return value == "cpu" || (type != "cpu" && is_name(type) && (index.empty() || numbered));
  };
  return {"cpu, or cuda, xla or a registered type, with or without :N", read, [&value] { return word(value); }};
}

Field precision(std::string& value) {
  return typed(&value, option::one_of({"float32", "bfloat16", "float16", "mixed"}));
}

Field policies(std::map<std::string, std::string>& values) {
  const auto read = [&values](const YamlNode& node) {
    const option::Type policy = option::one_of({"lower", "float32", "promote", "fallthrough"});
    const auto read_entry = [&](const YamlNode& entry) {
      return entry.kind == YamlNode::Null || typed(&values[entry.key], policy).read(entry);
    };
    return node.kind == YamlNode::Null ||
           (node.kind == YamlNode::Map && std::ranges::all_of(node.children, read_entry));
  };
  const auto write = [&values] {
    YamlNode map{.kind = YamlNode::Map};
    for (const auto& [op, policy] : values) map.add(op, word(policy));
    return map;
  };
  return {"a map from op names to lower, float32, promote or fallthrough", read, write};
}

Field encoder_weights(std::filesystem::path& value) {
  const Field file = path(value);
  const auto read = [=, &value](const YamlNode& node) {
    const auto name = parse(node, option::one_of(pretrained_encoders().names()));
    if (name) value = std::get<std::string>(*name);
    return name || file.read(node);
  };
  return {"a path, imagenet", read, file.write};
}

Field init_parts(std::map<std::string, std::string>& values) {
  const auto read = [&values](const YamlNode& node) {
    if (node.kind == YamlNode::Scalar) values[node.text] = node.text;
    return std::ranges::all_of(node.children, [&](const YamlNode& entry) {
      return text(values[node.kind == YamlNode::Map ? entry.key : entry.text]).read(entry);
    });
  };
  const auto write = [&values] {
    YamlNode map{.kind = YamlNode::Map};
    for (const auto& [own, in_file] : values) map.add(own, in_quotes(in_file));
    return map;
  };
  return {"a list of parts' names, or a map from their names in the model to those in the file", read, write};
}

Field optimizer_groups(std::vector<OptimizerGroup>& values) {
  const auto read = [&values](const YamlNode& node) {
    const auto read_one = [&](const YamlNode& entry) { return read_group(entry, values.emplace_back()); };
    if (node.kind != YamlNode::List) return node.kind == YamlNode::Null || read_one(node);
    return node.children.size() <= kMaxGroups && std::ranges::all_of(node.children, read_one);
  };
  const auto write = [&values] {
    YamlNode list{.kind = YamlNode::List};
    for (OptimizerGroup& group : values) {
      YamlNode& map = list.children.emplace_back(YamlNode{.kind = YamlNode::Map});
      for (const auto& [key, field] : fields_of(group)) map.add(key, field.write().value_or(YamlNode()));
    }
    return list;
  };
  return {"a list of {match: a glob, lr_scale: a number >= 0, weight_decay: a number >= 0, frozen: true or false}",
          read, write};
}

}  // namespace tapeline::config

tapeline::AutocastOptions tapeline::autocast_options(const PrecisionConfig& precision, const Device& device) {
  AutocastOptions options;
  if (precision.dtype == "float32") {
    options.enabled = false;
  } else if (precision.dtype == "mixed") {
    options.dtype = autocast_rules(device.type).default_dtype;
  } else if (precision.dtype == "float16" || precision.dtype == "bfloat16") {
    options.dtype = precision.dtype == "float16" ? DType::Float16 : DType::BFloat16;
  } else {
    fail<InputError>("the precision must be float32, bfloat16, float16 or mixed, not '{}'", precision.dtype);
  }
  for (const auto& [op, policy] : precision.policy) options.policies[op] = parse_cast_policy(policy);
  return options;
}
