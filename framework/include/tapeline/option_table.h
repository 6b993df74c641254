// A component declares each of its options in one row of a table. Its factory, the config, the config's reference and
// the model file all follow that table.
#pragma once

#include <tapeline/options.h>

#include <functional>
#include <limits>
#include <optional>

#pragma GCC visibility push(default)

namespace tapeline::option {

struct Range {
  double low = 0;
  double high = std::numeric_limits<double>::infinity();
  bool excludes_low = false;
  bool excludes_high = false;
};

inline constexpr Range kAnyNumber = {.low = -std::numeric_limits<double>::infinity()};
inline constexpr Range kPositive = {.excludes_low = true};
inline constexpr Range kShare = {.high = 1};
inline constexpr Range kBelowOne = {.high = 1, .excludes_high = true};
inline constexpr double kMaxCount = 1e12;

/// The values that an option takes.
struct Type {
  /// `Shapes` has one size, or one for each axis, for each level of a model. Its value is text: "[[1, 2, 2], 2]".
  enum Kind { Flag, Whole, Number, Choice, Registered, Shapes, Text, Path };

  Kind kind;
  Range range;
  /// The choices, or the built-in entries of a registry.
  std::vector<std::string> names;
  /// The lengths of a list. Both are 0 for a single value.
  size_t shortest = 0;
  size_t longest = 0;

  bool accepts(const Options::Value& value) const;
  /// As "a number in [0, 1)".
  std::string describe() const;
};

inline Type flag() { return {Type::Flag, kAnyNumber}; }
inline Type whole(double low, double high = kMaxCount) { return {Type::Whole, {low, high}}; }
inline Type number(Range range = {}) { return {Type::Number, range}; }
inline Type text() { return {Type::Text}; }
/// A config gives it relative to its own file, and the variable gets it absolute.
inline Type path() { return {Type::Path}; }
inline Type one_of(std::vector<std::string> names) { return {Type::Choice, {}, std::move(names)}; }
inline Type registered(std::vector<std::string> built_in) { return {Type::Registered, {}, std::move(built_in)}; }
/// Of numbers, texts or paths.
inline Type list_of(const Type& entry, size_t shortest = 0, size_t longest = 1 << 15) {
  return {entry.kind, entry.range, {}, shortest, longest};
}

inline Type shapes(double high) { return {Type::Shapes, {1, high}}; }

/// Between a list of shapes and its text, which for an empty list is "auto".
std::string shapes_text(const std::vector<Shape>& list);
std::optional<std::vector<Shape>> parse_shapes(std::string_view text);

/// Refers to the variable that holds an option: a number, text or a path, a list of those, or an optional one.
class Variable {
 public:
  using Value = Options::Value;

  template <class T>
  Variable(T* held) : get([held] { return value_of(*held); }), set([held](const Value& to) { assign(*held, to); }) {}
  Variable(std::vector<Shape>* held);
  /// An entry of `options`.
  Variable(Options* options, const std::string& name);

  /// None while it is not set.
  std::function<std::optional<Value>()> get;
  /// Takes only what the option's type accepts.
  std::function<void(const Value&)> set;

 private:
  template <class T>
  static std::optional<Value> value_of(const T& held) {
    if constexpr (requires { held.has_value(); }) {
      return held ? value_of(*held) : std::nullopt;
    } else if constexpr (requires { held.second; }) {
      return std::vector{held.first, held.second};
    } else if constexpr (requires { held.native(); }) {
      return held.empty() ? std::nullopt : std::optional<Value>(held.native());
    } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
      return Value(held);
    } else if constexpr (!std::is_arithmetic_v<typename T::value_type>) {
      return std::vector<std::string>(held.begin(), held.end());
    } else {
      return std::vector<double>(held.begin(), held.end());
    }
  }

  template <class T>
  static void assign(T& held, const Value& value) {
    const auto* list = std::get_if<std::vector<double>>(&value);
    if constexpr (requires { held.has_value(); }) {
      assign(held.emplace(), value);
    } else if constexpr (requires { held.second; }) {
      held = {list->at(0), list->at(1)};
    } else if constexpr (std::is_arithmetic_v<T>) {
      held = static_cast<T>(std::get<double>(value));
    } else if constexpr (std::is_convertible_v<std::string, T>) {
      held = std::get<std::string>(value);
    } else if constexpr (!std::is_arithmetic_v<typename T::value_type>) {
      const auto* texts = std::get_if<std::vector<std::string>>(&value);
      held = texts != nullptr ? T(texts->begin(), texts->end()) : T();  // An empty list may be one of numbers.
    } else {
      held = std::vector<typename T::value_type>(list->begin(), list->end());
    }
  }
};

/// The default is what the variable holds at first.
struct Row {
  std::string name;
  Variable variable;
  Type type;
  const char* meaning = "";
};
using Table = std::vector<Row>;

/// Both throw an InputError that starts with `owner`, for a value that its type refuses or a name without a row.
void check(const Table& table, std::string_view owner);
void assign(const Table& table, const Options& given, std::string_view owner);

/// The tables of a registry's entries, whose variables hold the defaults.
class Tables {
 public:
  /// Null for an entry that has declared none, and so checks its options itself.
  const Table* table(std::string_view name) const;
  /// Of all entries.
  const std::vector<std::string>& names() const { return names_; }

 protected:
  std::vector<std::string> names_;
  std::map<std::string, Table, std::less<>> tables_;
};

/// A factory that takes `Options` last, from one that takes them as a struct with a `table()`.
template <class Settings, class Make>
struct TypedFactory {
  auto operator()(const Options& given) const { return make(read(given)); }
  template <class First>
  auto operator()(First first, const Options& given) const {
    return make(std::move(first), read(given));
  }

  Settings read(const Options& given) const {
    Settings settings;
    assign(settings.table(), given, name);
    return settings;
  }

  std::string name;
  Make make;
};

}  // namespace tapeline::option

#pragma GCC visibility pop
