// How options, paths and components are read from YAML, and written to it.
#include <fmt/format.h>
#include <tapeline/text.h>

#include <charconv>
#include <cstdlib>

#include "train/config/schema.h"

namespace tapeline::config {
namespace {

namespace fs = std::filesystem;
using option::Type;
using Value = Options::Value;

std::string squeezed(std::string_view word, std::string_view dropped) {
  std::string text = lower_case(word);
  std::erase_if(text, [&](char c) { return dropped.find(c) != std::string_view::npos; });
  return text;
}

template <class Number>
std::optional<Number> parse_number(const YamlNode& node) {
  std::string text = squeezed(node.text, "_");
  text.erase(text.find_last_not_of(' ') + 1).erase(0, text.find_first_not_of(" +"));
  Number value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

std::optional<Value> parse_flag(const YamlNode& node) {
  static const std::map<std::string, bool> kWords = {{"true", true},   {"yes", true}, {"y", true},  {"on", true},
                                                     {"false", false}, {"no", false}, {"n", false}, {"off", false},
                                                     {"1", true},      {"0", false}};
  const auto found = kWords.find(squeezed(node.text, " "));
  return found == kWords.end() ? std::nullopt : std::optional<Value>(found->second);
}

/// One of `names`, however it is spelled, or else the text as it is.
std::optional<Value> parse_name(const YamlNode& node, const std::vector<std::string>& names) {
  static const std::map<std::string, std::string> kOtherNames = {
      {"fp32", "float32"},  {"fp16", "float16"},    {"half", "float16"},
      {"bf16", "bfloat16"}, {"bilinear", "linear"}, {"trilinear", "linear"},
      {"bicubic", "cubic"}, {"polynomial", "poly"}, {"ce", "cross_entropy"}};
  const auto other = kOtherNames.find(squeezed(node.text, "_- "));
  for (const std::string& name : names) {
    if (is_word(node, name) || (other != kOtherNames.end() && other->second == name)) return name;
  }
  return is_name(node.text) ? std::optional<Value>(node.text) : std::nullopt;
}

std::optional<std::string> parse_text(const YamlNode& node, const Type& type) {
  fs::path file;
  if (type.kind == Type::Path) return path(file).read(node) ? std::optional(file.string()) : std::nullopt;
  return node.kind == YamlNode::Scalar ? std::optional(node.text) : std::nullopt;
}

std::optional<Value> parse_list(const YamlNode& node, const Type& type) {
  std::vector<double> numbers;
  std::vector<std::string> texts;
  for (const YamlNode& entry : node.children) {
    if (type.kind != Type::Text && type.kind != Type::Path) {
      numbers.push_back(parse_number<double>(entry).value_or(std::numeric_limits<double>::quiet_NaN()));
    } else if (std::optional<std::string> text = parse_text(entry, type)) {
      texts.push_back(std::move(*text));
    } else {
      return std::nullopt;
    }
  }
  return texts.empty() ? Value(numbers) : Value(texts);
}

/// The option of a registered type, by that type's table if it has one.
std::optional<Field> option_field(Component& value, const std::string& name, const option::Tables& registry) {
  const option::Table* table = registry.table(value.type);
  if (table == nullptr) return is_name(name) ? std::optional(untyped_option(value.options, name)) : std::nullopt;
  const auto row = std::ranges::find(*table, name, &option::Row::name);
  return row != table->end() ? std::optional(typed_option(value.options, name, row->type)) : std::nullopt;
}

}  // namespace

// A number is the shortest text that reads back exactly, with the point that YAML 1.1 needs before an exponent.
YamlNode to_node(const Value& value, Type::Kind kind) {
  if (const auto* text = std::get_if<std::string>(&value)) {
    if (kind == Type::Shapes && option::parse_shapes(*text)) return parse_document(*text, "", "");
    return kind == Type::Choice || kind == Type::Registered ? word(*text) : in_quotes(*text);
  }
  if (const auto* numbers = std::get_if<std::vector<double>>(&value)) {
    YamlNode list{.kind = YamlNode::List};
    for (const double number : *numbers) list.children.push_back(to_node(number));
    return list;
  }
  if (const auto* texts = std::get_if<std::vector<std::string>>(&value)) {
    YamlNode list{.kind = YamlNode::List};
    for (const std::string& text : *texts) list.children.push_back(in_quotes(text));
    return list;
  }
  if (kind == Type::Flag) return word(std::get<double>(value) != 0 ? "true" : "false");
  std::string text = fmt::to_string(std::get<double>(value));
  if (text.find('e') != std::string::npos && text.find('.') == std::string::npos) text.insert(text.find('e'), ".0");
  return word(text);
}

bool is_word(const YamlNode& node, std::string_view word) {
  return node.kind == YamlNode::Scalar && squeezed(node.text, "_- ") == squeezed(word, "_- ");
}

std::optional<Value> parse(const YamlNode& node, const Type& type) {
  std::optional<Value> value;
  if (type.kind == Type::Shapes) {
    value = is_null(node) || is_word(node, "auto") ? "auto" : squeezed(to_text(node), "\"");
  } else if (node.kind == YamlNode::List) {
    value = parse_list(node, type);
  } else if (type.kind == Type::Text || type.kind == Type::Path) {
    value = parse_text(node, type);
  } else if (type.kind == Type::Flag) {
    value = parse_flag(node);
  } else {
    value = type.kind <= Type::Number ? parse_number<double>(node) : parse_name(node, type.names);
  }
  return value && type.accepts(*value) ? value : std::nullopt;
}

Field typed(const option::Variable& variable, const Type& type) {
  const auto read = [=](const YamlNode& node) {
    const std::optional<Value> value = parse(node, type);
    if (value) variable.set(*value);
    return value.has_value();
  };
  const auto write = [=] {
    const std::optional<Value> value = variable.get();
    return value ? std::optional(to_node(*value, type.kind)) : std::nullopt;
  };
  return {type.describe(), read, write};
}

/// An option that names a component has that one's options beside it: `activation: {type: a, b: 1}` sets "activation"
/// and "activation.b".
static bool read_nested(Options& options, const std::string& name, const std::vector<std::string>& names,
                        const YamlNode& map) {
  return std::ranges::all_of(map.children, [&](const YamlNode& entry) {
    if (entry.key == "type") return typed({&options, name}, option::registered(names)).read(entry);
    return is_name(entry.key) && entry.kind != YamlNode::Map &&
           untyped_option(options, name + "." + entry.key).read(entry);
  });
}

Field typed_option(Options& options, const std::string& name, const Type& type) {
  const Field field = typed({&options, name}, type);
  const auto read = [=, &options](const YamlNode& node) {
    if (node.kind == YamlNode::Map && type.kind == Type::Registered)
      return read_nested(options, name, type.names, node);
    // An empty choice might be meant as `none`.
    return (node.kind == YamlNode::Null && type.kind != Type::Choice) || field.read(node);
  };
  const auto write = [=, &options]() -> std::optional<YamlNode> {
    std::optional<YamlNode> own = field.write();
    YamlNode map = own.value_or(YamlNode()).wrapped("type");
    for (const auto& [key, value] : options.values()) {
      if (key.starts_with(name + ".")) map.add(key.substr(name.size() + 1), to_node(value));
    }
    return map.children.size() > 1 ? map : own;
  };
  return {field.values, read, write};
}

Field untyped_option(Options& options, const std::string& name) {
  const Type number = option::number(option::kAnyNumber);
  const auto read = [=, &options](const YamlNode& node) {
    const auto reads_as = [&](const Type& type) { return typed_option(options, name, type).read(node); };
    if (node.kind == YamlNode::Map) return read_nested(options, name, {}, node);
    if (node.kind != YamlNode::Scalar) {
      const bool has_text = std::ranges::any_of(node.children, &YamlNode::quoted);
      return (!has_text && reads_as(option::list_of(number))) || reads_as(option::list_of(option::text()));
    }
    if (node.quoted || !(reads_as(number) || (node.text.size() > 1 && reads_as(option::flag()))))
      options.set(name, node.text);
    return true;
  };
  return {"a number, true or false, text, or a list", read, typed_option(options, name, number).write};
}

Field seed(std::optional<uint64_t>& value) {
  const auto read = [&value](const YamlNode& node) {
    return typed(&value, option::whole(0)).read(node) || (value = parse_number<uint64_t>(node)).has_value();
  };
  return {"a whole number from 0 to 2^64 - 1", read, [&value] { return word(std::to_string(value.value_or(0))); }};
}

Field path(fs::path& value) {
  const auto read = [&value](const YamlNode& node) {
    if (node.kind != YamlNode::Scalar || node.text.empty() || node.text.find('\0') != std::string::npos) return false;
    const char* home = std::getenv("HOME");
    const bool at_home = home != nullptr && node.text.starts_with("~/");
    value = (fs::path(node.folder) / (at_home ? home + node.text.substr(1) : node.text)).lexically_normal();
    if (!value.has_filename()) value = value.parent_path();
    return true;
  };
  return {"a path", read, [&value] { return value.empty() ? std::nullopt : std::optional(in_quotes(value.string())); }};
}

Field paths(std::vector<fs::path>& values) {
  const auto read = [&values](const YamlNode& node) {
    const auto read_one = [&](const YamlNode& entry) { return path(values.emplace_back()).read(entry); };
    if (node.kind == YamlNode::List) return node.children.size() <= 256 && std::ranges::all_of(node.children, read_one);
    return node.kind == YamlNode::Null || read_one(node);
  };
  const auto write = [&values] {
    YamlNode list{.kind = YamlNode::List};
    for (const fs::path& value : values) list.children.push_back(in_quotes(value.string()));
    return list;
  };
  return {"a list of paths", read, write};
}

Field text(std::string& value) {
  const auto read = [&value](const YamlNode& node) {
    value = node.text;
    return node.kind == YamlNode::Scalar;
  };
  return {"text", read, [&value] { return in_quotes(value); }};
}

Field component(Component& value, const option::Tables& registry) {
  const auto read = [&value, &registry](const YamlNode& node) {
    const YamlNode* type = node.at("type");
    value = {(type != nullptr ? *type : node).text};
    const auto read_entry = [&](const YamlNode& entry) {
      const std::optional<Field> field = option_field(value, entry.key, registry);
      return entry.key == "type" || (field && field->read(entry));
    };
    return node.kind == YamlNode::Null || (is_name(value.type) && std::ranges::all_of(node.children, read_entry));
  };
  const auto write = [&value]() -> std::optional<YamlNode> {
    if (value.type.empty()) return std::nullopt;
    if (value.options.values().empty()) return word(value.type);
    YamlNode map{.kind = YamlNode::Map};
    map.add("type", word(value.type));
    for (const auto& [name, option] : value.options.values()) map.add(name, to_node(option));
    return map;
  };
  return {"a registered name, or {type: name, option: value}", read, write};
}

Field components(std::vector<Component>& values, const option::Tables& registry) {
  const auto read = [&values, &registry](const YamlNode& node) {
    const auto read_one = [&](const YamlNode& entry) {
      return entry.kind != YamlNode::Null && component(values.emplace_back(), registry).read(entry);
    };
    if (node.kind == YamlNode::List) return node.children.size() <= 256 && std::ranges::all_of(node.children, read_one);
    return node.kind == YamlNode::Null || read_one(node);
  };
  const auto write = [&values, &registry] {
    YamlNode list{.kind = YamlNode::List};
    for (Component& value : values) list.children.push_back(component(value, registry).write().value_or(YamlNode()));
    return list;
  };
  return {"a list of registered names, or of {type: name, option: value}", read, write};
}

}  // namespace tapeline::config
