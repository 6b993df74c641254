#include "train/config/fields.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <cstdlib>

#include "framework/base/text.h"

namespace tapeline::config {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxClasses = 1024;

std::string squeezed(std::string_view word, std::string_view dropped) {
  std::string text = lower_case(word);
  std::erase_if(text, [&](char c) { return dropped.find(c) != std::string_view::npos; });
  return text;
}

template <class Number>
bool parse_number(const YamlNode& node, Number& value) {
  std::string text = squeezed(node.text, "_");
  text.erase(text.find_last_not_of(' ') + 1).erase(0, text.find_first_not_of(" +"));
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value);
  return node.kind == YamlNode::Scalar && result.ec == std::errc() && result.ptr == text.data() + text.size() &&
         std::isfinite(static_cast<double>(value));
}

/// The shortest text that reads back exactly, with the point that YAML 1.1 readers need before an exponent.
std::string number_text(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find('e') != std::string::npos && text.find('.') == std::string::npos) text.insert(text.find('e'), ".0");
  return text;
}

std::string in_quotes(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') result += '\\';
    result +=
        static_cast<uint8_t>(c) < 0x20 || c == 0x7f ? fmt::format("\\x{:02x}", static_cast<int>(c)) : std::string(1, c);
  }
  return result + '"';
}

std::string name_text(const std::string& name) {
  return is_name(name) && !same_word(name, "null") ? name : in_quotes(name);
}

std::string range_text(const Range& range) {
  if (std::isinf(range.high)) return fmt::format("{} {}", range.excludes_low ? ">" : ">=", range.low);
  return fmt::format("in {}{}, {}{}", range.excludes_low ? '(' : '[', range.low, range.high,
                     range.excludes_high ? ')' : ']');
}

template <class T, class Make>
Field list(std::vector<T>& values, const std::string& words, size_t least, size_t most, Make make) {
  const auto read = [=, &values](const YamlNode& node) {
    if (node.kind != YamlNode::List || node.children.size() < least || node.children.size() > most) return false;
    std::vector<T> items(node.children.size());
    for (size_t i = 0; i < items.size(); ++i) {
      if (!make(items[i]).read(node.children[i])) return false;
    }
    values = std::move(items);
    return true;
  };
  const auto write = [=, &values] {
    std::vector<std::string> parts;
    parts.reserve(values.size());
    for (T& value : values) parts.push_back(make(value).write());
    return "[" + join(parts, ", ") + "]";
  };
  return {words, read, write};
}

template <class T>
Field or_empty(const Field& field, const std::string& word, T& value) {
  return or_unset(
      field, word, [&value] { return !value.empty(); }, [&value] { value = T(); });
}

template <class T, class Make>
Field option(Options& options, const std::string& name, Make make) {
  T unused{};
  const auto read = [=, &options](const YamlNode& node) {
    T value{};
    if (node.kind == YamlNode::Null) return true;
    if (!make(value).read(node)) return false;
    options.set(name, value);
    return true;
  };
  return {make(unused).values, read, any_option(options, name).write};
}

}  // namespace

bool same_word(std::string_view a, std::string_view b) { return squeezed(a, "_- ") == squeezed(b, "_- "); }

bool is_word(const YamlNode& node, std::string_view word) {
  return node.kind == YamlNode::Scalar && same_word(node.text, word);
}

bool is_name(std::string_view text) {
  return !text.empty() && text.size() <= 128 && text[0] != '-' &&
         lower_case(text).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") == std::string::npos;
}

std::string describe(const YamlNode& node) {
  if (node.kind == YamlNode::Null) return "empty";
  if (node.kind == YamlNode::Scalar) return "'" + node.text.substr(0, 80) + "'";
  std::vector<std::string> parts;
  for (const YamlNode& child : node.children) {
    const std::string value = child.kind == YamlNode::Scalar ? child.text : describe(child);
    parts.push_back(node.kind == YamlNode::Map ? child.key + ": " + value : value);
  }
  const std::string text = join(parts, ", ").substr(0, 80);
  return node.kind == YamlNode::Map ? "{" + text + "}" : "[" + text + "]";
}

Field flag(bool& value) {
  const auto read = [&value](const YamlNode& node) {
    const auto says = [&](const char* word) {
      return node.kind == YamlNode::Scalar && squeezed(node.text, " ") == word;
    };
    const bool yes = std::ranges::any_of(std::array{"true", "yes", "y", "on", "1"}, says);
    if (!yes && std::ranges::none_of(std::array{"false", "no", "n", "off", "0"}, says)) return false;
    value = yes;
    return true;
  };
  return {"true or false", read, [&value] { return value ? "true" : "false"; }};
}

Field whole(int64_t& value, int64_t low, int64_t high) {
  const auto read = [=, &value](const YamlNode& node) {
    double number = 0;
    if (!parse_number(node, number) || number != std::floor(number) || number < low || number > high) return false;
    value = static_cast<int64_t>(number);
    return true;
  };
  const std::string limit = high == kMaxCount ? "up" : fmt::format("to {}", high);
  return {fmt::format("a whole number from {} {}", low, limit), read, [&value] { return std::to_string(value); }};
}

Field seed(uint64_t& value) {
  const auto read = [&value](const YamlNode& node) {
    int64_t small = 0;
    if (!whole(small, 0).read(node)) return parse_number(node, value);
    value = small;
    return true;
  };
  return {"a whole number from 0 to 2^64 - 1", read, [&value] { return std::to_string(value); }};
}

Field real(double& value, Range range) {
  const auto read = [=, &value](const YamlNode& node) {
    double number = 0;
    if (!parse_number(node, number) || (range.excludes_low ? number <= range.low : number < range.low) ||
        (range.excludes_high ? number >= range.high : number > range.high)) {
      return false;
    }
    value = number;
    return true;
  };
  return {std::isinf(range.low) ? "a number" : "a number " + range_text(range), read,
          [&value] { return number_text(value); }};
}

Field reals(std::vector<double>& values, Range range, size_t count) {
  const std::string words = count == 0 ? "a list of numbers " : fmt::format("a list of {} numbers ", count);
  return list(values, words + range_text(range), count, count == 0 ? kMaxClasses : count,
              [=](double& value) { return real(value, range); });
}

Field sizes(std::vector<int64_t>& values, size_t most, int64_t high) {
  return list(values, fmt::format("a list of 1 to {} whole numbers from 1 to {}", most, high), 1, most,
              [=](int64_t& value) { return whole(value, 1, high); });
}

Field patch(Shape& value) {
  Field field = through(
      value, +[](const Shape& shape) { return std::vector<int64_t>(shape.begin(), shape.end()); },
      [](std::vector<int64_t>& values) { return sizes(values, 3, 16384); }, std::identity());
  field.values = "[H, W] or [D, H, W], each from 1 to 16384";
  return or_empty(field, "auto", value);
}

Field choice(std::string& value, const std::vector<std::string>& names) {
  const auto read = [=, &value](const YamlNode& node) {
    static constexpr std::array<std::array<const char*, 2>, 9> kOtherNames = {{{"fp32", "float32"},
                                                                               {"fp16", "float16"},
                                                                               {"half", "float16"},
                                                                               {"bf16", "bfloat16"},
                                                                               {"bilinear", "linear"},
                                                                               {"trilinear", "linear"},
                                                                               {"bicubic", "cubic"},
                                                                               {"polynomial", "poly"},
                                                                               {"ce", "cross_entropy"}}};
    std::string word = node.text;
    for (const auto& other : kOtherNames) word = same_word(word, other[0]) ? other[1] : word;
    const auto found = std::ranges::find_if(names, [&](const std::string& name) { return same_word(name, word); });
    if (found != names.end()) value = *found;
    return found != names.end();
  };
  return {"one of " + join(names, ", "), read, [&value] { return name_text(value); }};
}

Field enumeration(int& index, const std::vector<std::string>& names) {
  std::string unused;
  const auto read = [=, &index](const YamlNode& node) {
    std::string name;
    if (!choice(name, names).read(node)) return false;
    index = std::ranges::find(names, name) - names.begin();
    return true;
  };
  return {choice(unused, names).values, read, [=, &index] { return names.at(index); }};
}

Field type_name(std::string& value, const std::vector<std::string>& built_in) {
  const Field known = choice(value, built_in);
  const auto read = [=, &value](const YamlNode& node) {
    if (node.kind != YamlNode::Scalar || !is_name(node.text)) return false;
    if (!known.read(node)) value = node.text;
    return true;
  };
  return {join(built_in, ", ") + " or a registered name", read, known.write};
}

Field device(std::string& value) {
  const auto read = [&value](const YamlNode& node) {
    const std::string text = lower_case(node.text);
    const bool numbered = text.starts_with("cuda:") && text.size() > 5 && text.size() < 9 &&
                          text.find_first_not_of("0123456789", 5) == std::string::npos;
    if (text != "cpu" && text != "cuda" && !numbered) return false;
    value = text;
    return true;
  };
  return {"cpu, cuda or cuda:N", read, [&value] { return name_text(value); }};
}

Field precision(std::string& value) { return choice(value, {"float32", "bfloat16", "float16", "mixed"}); }

Field path(fs::path& value) {
  const auto read = [&value](const YamlNode& node) {
    if (node.kind != YamlNode::Scalar || node.text.empty() || node.text.find('\0') != std::string::npos) return false;
    const char* home = std::getenv("HOME");
    const bool at_home = home != nullptr && node.text.starts_with("~/");
    value = (fs::path(node.folder) / (at_home ? home + node.text.substr(1) : node.text)).lexically_normal();
    if (!value.has_filename()) value = value.parent_path();
    return true;
  };
  return {"a path", read, [&value] { return value.empty() ? "" : in_quotes(value.string()); }};
}

Field optional_path(fs::path& value) { return or_empty(path(value), "null", value); }

Field paths(std::vector<fs::path>& values) {
  const Field many = list(values, "a list of paths", 0, 256, path);
  const auto read = [=](const YamlNode& node) {
    if (node.kind == YamlNode::Null) return true;
    return many.read(node.kind == YamlNode::Scalar ? YamlNode{.kind = YamlNode::List, .children = {node}} : node);
  };
  return {many.values, read, many.write};
}

Field policies(std::map<std::string, std::string>& values) {
  const auto read = [&values](const YamlNode& node) {
    const auto read_entry = [&](const YamlNode& entry) {
      return entry.kind == YamlNode::Null ||
             choice(values[entry.key], {"lower", "float32", "promote", "fallthrough"}).read(entry);
    };
    return node.kind == YamlNode::Null ||
           (node.kind == YamlNode::Map && std::ranges::all_of(node.children, read_entry));
  };
  const auto write = [&values] {
    std::vector<std::string> parts;
    parts.reserve(values.size());
    for (const auto& [op, policy] : values) parts.push_back(name_text(op) + ": " + name_text(policy));
    return "{" + join(parts, ", ") + "}";
  };
  return {"a map from op names to lower, float32, promote or fallthrough", read, write};
}

Field mask_value(MaskValue& value) {
  const auto read = [&value](const YamlNode& node) {
    int64_t grey = 0;
    std::vector<int64_t> rgb;
    if (whole(grey, -(1 << 24), 1 << 24).read(node)) {
      value = grey;
    } else if (list(rgb, "", 3, 3, [](int64_t& part) { return whole(part, 0, 255); }).read(node)) {
      value = Color{static_cast<uint8_t>(rgb[0]), static_cast<uint8_t>(rgb[1]), static_cast<uint8_t>(rgb[2])};
    } else {
      return false;
    }
    return true;
  };
  return {"a mask value or [r, g, b]", read, [&value] { return to_string(value); }};
}

Field classes(std::vector<ClassEntry>& values) {
  const auto read = [&values](const YamlNode& node) {
    values.assign(node.children.size(), {});
    for (size_t i = 0; i < values.size(); ++i) {
      if (node.kind == YamlNode::Map) values[i].name = node.children[i].key;
      if (!mask_value(values[i].value).read(node.children[i])) return false;
    }
    return values.size() >= 2 && values.size() <= kMaxClasses;
  };
  const auto write = [&values] {
    const bool named = std::ranges::any_of(values, [](const ClassEntry& entry) { return !entry.name.empty(); });
    std::vector<std::string> parts;
    for (const ClassEntry& entry : values) {
      const std::string name = entry.name.empty() ? fmt::format("class {}", parts.size()) : entry.name;
      parts.push_back((named ? in_quotes(name) + ": " : "") + to_string(entry.value));
    }
    return named ? "{" + join(parts, ", ") + "}" : "[" + join(parts, ", ") + "]";
  };
  const std::string words = fmt::format("2 to {} mask values or colours, as a list or by name", kMaxClasses);
  return or_empty({words, read, write}, "auto", values);
}

Field or_unset(const Field& field, const std::string& word, const std::function<bool()>& is_set,
               const std::function<void()>& unset) {
  const auto read = [=](const YamlNode& node) {
    if (node.kind != YamlNode::Null && !is_word(node, word) && !is_word(node, "none")) return field.read(node);
    unset();
    return true;
  };
  return {field.values + ", or " + word, read, [=] { return is_set() ? field.write() : word; }};
}

Field number_option(Options& options, const std::string& name, Range range) {
  return option<double>(options, name, [=](double& value) { return real(value, range); });
}

Field flag_option(Options& options, const std::string& name) {
  Field field = option<bool>(options, name, flag);
  field.write = [=, &options] { return !options.has(name) ? "" : options.flag(name) ? "true" : "false"; };
  return field;
}

Field list_option(Options& options, const std::string& name, Range range, size_t count) {
  return option<std::vector<double>>(options, name, [=](std::vector<double>& all) { return reals(all, range, count); });
}

Field any_option(Options& options, const std::string& name) {
  const auto read = [=, &options](const YamlNode& node) {
    if (node.kind == YamlNode::List) return list_option(options, name, kAnyNumber).read(node);
    if (node.kind != YamlNode::Scalar) return node.kind == YamlNode::Null;
    const bool is_number = !node.quoted && (number_option(options, name, kAnyNumber).read(node) ||
                                            (node.text.size() > 1 && flag_option(options, name).read(node)));
    if (!is_number) options.set(name, node.text);
    return true;
  };
  const auto write = [=, &options]() -> std::string {
    if (!options.has(name)) return "";
    const Options::Value& value = options.values().at(name);
    if (const auto* text = std::get_if<std::string>(&value)) return in_quotes(*text);
    if (const auto* number = std::get_if<double>(&value)) return number_text(*number);
    std::vector<double> numbers = options.numbers(name);
    return reals(numbers, kAnyNumber).write();
  };
  return {"a number, true or false, text, or a list of numbers", read, write};
}

}  // namespace tapeline::config

std::string tapeline::to_string(const MaskValue& value) {
  const auto* color = std::get_if<Color>(&value);
  if (color == nullptr) return std::to_string(std::get<int64_t>(value));
  return fmt::format("[{}, {}, {}]", (*color)[0], (*color)[1], (*color)[2]);
}
