// The table of a config's keys. It is for a task whose keys have other forms than an option::Table can give.
#pragma once

#include <tapeline/config.h>
#include <tapeline/registry.h>

#include <algorithm>

#pragma GCC visibility push(default)

namespace tapeline::config {

/// Binds a variable to its YAML form.
struct Field {
  /// What it takes, in words.
  std::string values;
  /// False if the node is none of those.
  std::function<bool(const YamlNode&)> read;
  /// None for a setting that is left out.
  std::function<std::optional<YamlNode>()> write;
};

/// The value, if the type accepts what the node spells.
std::optional<Options::Value> parse(const YamlNode& node, const option::Type& type);
YamlNode to_node(const Options::Value& value, option::Type::Kind kind = option::Type::Number);

Field typed(const option::Variable& variable, const option::Type& type);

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

Field path(std::filesystem::path& value);
/// A list of paths, or just one.
Field paths(std::vector<std::filesystem::path>& values);
Field text(std::string& value);
/// Of `data.val`, where `null` is 0.
Field share(double& value);
Field device(std::string& value);
Field precision(std::string& value);
/// An entry of a registry, as `name` or `{type: name, option: value}`. Without a type it is left out.
Field component(Component& value, const option::Tables& registry);
/// A list of those, or just one.
Field components(std::vector<Component>& values, const option::Tables& registry);

/// What `--resume` makes of a setting that differs from the run's.
enum class OnResume {
  Refused,
  Allowed,
  /// A path whose contents have a digest may move, but not appear or vanish.
  MayMove,
};

struct Setting {
  std::string key;
  Field field;
  std::string meaning;
  /// False for a key that another type or form has. It is known, but refused.
  bool applies = true;
  OnResume on_resume = OnResume::Refused;
  /// Of a component's option, which the config may hold only if it is given.
  std::optional<YamlNode> declared_default;
};

/// Gathers settings, one section at a time. The reference that `add` gives holds until the next.
class Table {
 public:
  void section(const std::string& key) { prefix_ = key + "."; }
  Setting& add(const std::string& name, Field field, std::string meaning, bool applies = true);
  Setting& add(const std::string& name, const option::Variable& variable, const option::Type& type,
               const char* meaning) {
    return add(name, typed(variable, type), meaning);
  }
  /// A setting that the word `unset` leaves empty.
  template <class T>
  Setting& add(const std::string& name, T* value, const option::Type& type, const char* unset, const char* meaning) {
    return add(name, or_unset(*value, unset, typed(value, type)), meaning);
  }
  /// A task's options. Its paths may move, since its data has a digest.
  void add(const option::Table& options);

  bool has(const std::string& name) const;
  std::vector<Setting> settings;

 private:
  std::string prefix_;
};

/// Whether a `data.val` has the form {folds, fold}.
bool names_fold(const YamlNode* val);

}  // namespace tapeline::config

#pragma GCC visibility pop
