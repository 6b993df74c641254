#pragma once

#include <fmt/core.h>
#include <tapeline/error.h>

#include <utility>

#pragma GCC visibility push(default)

namespace tapeline {

template <class Kind = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Kind(fmt::vformat(message, fmt::make_format_args(args...)));
}

/// Sets a variable until the end of the scope.
template <class T>
class ScopedValue {
 public:
  ScopedValue(T& variable, std::type_identity_t<T> value)
      : variable_(variable), before_(std::exchange(variable, std::move(value))) {}
  ~ScopedValue() { variable_ = before_; }
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;

 private:
  T& variable_;
  T before_;
};

/// Puts a file's name before the InputErrors of `work`.
template <class Work>
void naming(const std::string& file, const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", file, error.what());
  }
}

}  // namespace tapeline

#pragma GCC visibility pop

/// A macro, so that the message is built only on failure.
#define TAPELINE_CHECK(condition, ...)               \
  do {                                               \
    if (!(condition)) ::tapeline::fail(__VA_ARGS__); \
  } while (false)
