#pragma once

#include <tapeline/shape.h>

#include <map>
#include <string>
#include <variant>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

/// Named settings of an op, activation, loss, model or optimizer: what YAML gives as `{type: name, option: value}`.
/// A getter throws InputError for a value of the wrong kind, and for a missing one that has no fallback.
class Options {
 public:
  /// A number (flags are 0 and 1) or text, or a list of either.
  struct Value : std::variant<double, std::vector<double>, std::string, std::vector<std::string>> {
    template <class Number>
    requires std::is_arithmetic_v<Number> Value(Number number) : variant(static_cast<double>(number)) {}
    Value(std::vector<double> numbers) : variant(std::move(numbers)) {}
    Value(const Shape& integers) : variant(std::vector<double>(integers.begin(), integers.end())) {}
    Value(std::string text) : variant(std::move(text)) {}
    Value(std::vector<std::string> texts) : variant(std::move(texts)) {}
    Value(const char* text) : variant(std::string(text)) {}
  };
  using Values = std::map<std::string, Value, std::less<>>;

  Options() = default;
  Options(std::initializer_list<Values::value_type> values) : values_(values) {}

  void set(const std::string& name, Value value) { values_.insert_or_assign(name, std::move(value)); }
  bool has(std::string_view name) const { return values_.contains(name); }
  const Values& values() const { return values_; }

  double number(std::string_view name) const;
  double number(std::string_view name, double fallback) const { return has(name) ? number(name) : fallback; }
  bool flag(std::string_view name, bool fallback = false) const { return has(name) ? number(name) != 0 : fallback; }
  std::vector<double> numbers(std::string_view name) const;
  Shape integers(std::string_view name) const;
  std::string text(std::string_view name) const;

  /// These options on top of `defaults`. A name that `defaults` lacks is an InputError that starts with `owner`.
  Options over(const Options& defaults, std::string_view owner) const;

  bool operator==(const Options&) const = default;

 private:
  Values values_;
};

}  // namespace tapeline

#pragma GCC visibility pop
