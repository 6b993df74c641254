#pragma once

#include <fmt/core.h>
#include <tapeline/error.h>

#pragma GCC visibility push(default)

namespace tapeline {

template <class Kind = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Kind(fmt::vformat(message, fmt::make_format_args(args...)));
}

}  // namespace tapeline

#pragma GCC visibility pop

/// A macro, so that the message is built only on failure.
#define TAPELINE_CHECK(condition, ...)               \
  do {                                               \
    if (!(condition)) ::tapeline::fail(__VA_ARGS__); \
  } while (false)
