
#include <fmt/format.h>
#include <tapeline/check.h>
#include <tapeline/option_table.h>

#include <cmath>
#include <sstream>

namespace tapeline::option {
namespace {

void check_value(const Row& row, const Options::Value& value, std::string_view owner) {
  if (row.type.accepts(value)) return;
  const auto quoted = [](const auto& held) {
    if constexpr (
        requires { held.front(); } && !requires { held.c_str(); }) {
      return fmt::format("[{}]", fmt::join(held, ", "));
    } else {
      return std::is_arithmetic_v<std::decay_t<decltype(held)>> ? fmt::to_string(held) : fmt::format("'{}'", held);
    }
  };
  fail<InputError>("{}: {} must be {}, not {}", owner, row.name, row.type.describe(),
                   std::visit(quoted, Options::Value::variant(value)));
}

}  // namespace

bool Type::accepts(const Options::Value& value) const {
  const auto fits = [this](double x) {
    return std::isfinite(x) && (kind != Whole || x == std::floor(x)) &&
           (range.excludes_low ? x > range.low : x >= range.low) &&
           (range.excludes_high ? x < range.high : x <= range.high);
  };
  if (kind == Shapes) {
    const auto* text = std::get_if<std::string>(&value);
    const auto list = text != nullptr ? parse_shapes(*text) : std::nullopt;
    return list && std::ranges::all_of(*list, [&](const Shape& sizes) { return std::ranges::all_of(sizes, fits); });
  }
  const bool takes_text = kind == Text || kind == Path, takes_numbers = kind <= Number;
  const auto has_length = [this](const auto& list) {
    return longest > 0 && list.size() >= shortest && list.size() <= longest;
  };
  if (const auto* text = std::get_if<std::string>(&value))
    return longest == 0 && (takes_text || kind == Registered || std::ranges::count(names, *text) > 0);
  if (const auto* number = std::get_if<double>(&value)) return takes_numbers && longest == 0 && fits(*number);
  if (const auto* texts = std::get_if<std::vector<std::string>>(&value)) return takes_text && has_length(*texts);
  const auto& list = std::get<std::vector<double>>(value);
  return (takes_numbers || list.empty()) && has_length(list) && std::ranges::all_of(list, fits);
}

std::string Type::describe() const {
  if (kind == Flag) return "true or false";
  if (kind == Text) return longest > 0 ? "a list of texts" : "text";
  if (kind == Path) return longest > 0 ? "a list of paths" : "a path";
  if (kind == Choice) return fmt::format("one of {}", fmt::join(names, ", "));
  if (kind == Registered) return fmt::format("{} or a registered name", fmt::join(names, ", "));
  if (kind == Shapes) {
    return fmt::format("a list whose entries are a size from 1 to {}, or a list of one for each axis; or auto",
                       range.high);
  }
  std::string limits;
  if (kind == Whole) {
    limits = fmt::format(" from {} {}", range.low, range.high == kMaxCount ? "up" : fmt::format("to {}", range.high));
  } else if (std::isfinite(range.high)) {
    limits = fmt::format(" in {}{}, {}{}", range.excludes_low ? '(' : '[', range.low, range.high,
                         range.excludes_high ? ')' : ']');
  } else if (std::isfinite(range.low)) {
    limits = fmt::format(" {} {}", range.excludes_low ? ">" : ">=", range.low);
  }
  const char* noun = kind == Whole ? "whole number" : "number";
  if (longest == 0) return fmt::format("a {}{}", noun, limits);
  return fmt::format("a list of {}{} {}s{}", shortest, shortest < longest ? fmt::format(" to {}", longest) : "", noun,
                     limits);
}

std::string shapes_text(const std::vector<Shape>& list) {
  std::vector<std::string> entries;
  entries.reserve(list.size());
  for (const Shape& sizes : list) entries.push_back(sizes.size() == 1 ? std::to_string(sizes[0]) : to_string(sizes));
  return list.empty() ? "auto" : fmt::format("[{}]", fmt::join(entries, ", "));
}

std::optional<std::vector<Shape>> parse_shapes(std::string_view text) {
  std::vector<Shape> list;
  if (text == "auto" || text == "[]") return list;
  std::istringstream in{std::string(text)};
  const auto take = [&](char mark) { return (in >> std::ws).peek() == mark && in.ignore(); };
  if (!take('[')) return std::nullopt;
  do {
    Shape& sizes = list.emplace_back();
    const bool is_list = take('[');
    do {
      int64_t size = 0;
      if (!(in >> size) || sizes.size() == Shape::kMaxRank) return std::nullopt;
      sizes.push_back(size);
    } while (is_list && take(','));
    if (is_list && !take(']')) return std::nullopt;
  } while (take(','));
  return take(']') && (in >> std::ws).eof() ? std::optional(list) : std::nullopt;
}

Variable::Variable(std::vector<Shape>* held)
    : get([held] { return Value(shapes_text(*held)); }), set([held](const Value& value) {
        *held = parse_shapes(std::get<std::string>(value)).value_or(std::vector<Shape>());
      }) {}

Variable::Variable(Options* options, const std::string& name)
    : get([=] { return options->has(name) ? std::optional(options->values().at(name)) : std::nullopt; }),
      set([=](const Value& value) { options->set(name, value); }) {}

const Table* Tables::table(std::string_view name) const {
  const auto found = tables_.find(name);
  return found != tables_.end() ? &found->second : nullptr;
}

void check(const Table& table, std::string_view owner) {
  for (const Row& row : table) {
    if (const auto value = row.variable.get()) check_value(row, *value, owner);
  }
}

void assign(const Table& table, const Options& given, std::string_view owner) {
  Options known;
  for (const Row& row : table) {
    known.set(row.name, 0);
    if (!given.has(row.name)) continue;
    check_value(row, given.values().at(row.name), owner);
    row.variable.set(given.values().at(row.name));
  }
  given.over(known, owner);
}

}  // namespace tapeline::option
