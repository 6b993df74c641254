#pragma once

#include <tapeline/config.h>
#include <tapeline/option_table.h>

#include "train/config/document.h"

/// How the members of a Config are read from YAML, and written to it.
namespace tapeline::config {

inline constexpr size_t kMaxClasses = 1024;

/// Binds a member of a Config to its YAML form.
struct Field {
  /// What it takes, in words.
  std::string values;
  /// False if the node is none of those.
  std::function<bool(const YamlNode&)> read;
  /// None for a setting that is left out.
  std::function<std::optional<YamlNode>()> write;
};

/// Whether the node is that word, but for case, `_`, `-` and spaces.
bool is_word(const YamlNode& node, std::string_view word);

/// The value, if the type accepts what the node spells.
std::optional<Options::Value> parse(const YamlNode& node, const option::Type& type);
YamlNode to_node(const Options::Value& value, option::Type::Kind kind = option::Type::Number);

Field typed(const option::Variable& variable, const option::Type& type);
/// An entry of `options`, which `null` leaves out.
Field typed_option(Options& options, const std::string& name, const option::Type& type);
/// The same for a plugin's option, whose type follows from how it is written.
Field untyped_option(Options& options, const std::string& name);

/// `names` are in the enumeration's order.
template <class Enum>
Field enumeration(Enum& value, const std::vector<std::string>& names) {
  const option::Type type = option::one_of(names);
  const auto read = [=, &value](const YamlNode& node) {
    const auto name = parse(node, type);
    if (name) value = static_cast<Enum>(std::ranges::find(names, std::get<std::string>(*name)) - names.begin());
    return name.has_value();
  };
  return {type.describe(), read, [=, &value] { return word(names.at(static_cast<size_t>(value))); }};
}

inline bool is_null(const YamlNode& node) { return node.kind == YamlNode::Null || is_word(node, "none"); }

/// Lets `null`, `none` or `unset` give `value` its empty state.
template <class T>
Field or_unset(T& value, const std::string& unset, const Field& field) {
  const auto read = [=, &value](const YamlNode& node) {
    value = T();
    return is_null(node) || is_word(node, unset) || field.read(node);
  };
  const YamlNode empty = unset == "null" ? YamlNode() : word(unset);
  return {field.values + ", or " + unset, read, [=, &value] { return value == T() ? empty : field.write(); }};
}

Field seed(std::optional<uint64_t>& value);
Field device(std::string& value);
Field precision(std::string& value);
Field policies(std::map<std::string, std::string>& values);
Field path(std::filesystem::path& value);
Field paths(std::vector<std::filesystem::path>& values);
Field text(std::string& value);
/// Something that a plugin registers, as `name` or `{type: name, option: value}`. Without a type it is left out.
Field component(Component& value);
/// A list of those, or just one.
Field components(std::vector<Component>& values);

// In model_fields.cpp.
Field encoder_weights(std::filesystem::path& value);
Field optimizer_groups(std::vector<OptimizerGroup>& values);

// In data_fields.cpp.
Field images(Folders& folders);
Field classes(std::vector<ClassEntry>& values);
Field ignored(DataConfig& data);
Field normalization(DataConfig& data);
Field spacing(std::optional<std::vector<double>>& value);
Field nodata(DataConfig& data);

}  // namespace tapeline::config
