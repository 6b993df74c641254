#pragma once

#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

/// ASCII only, so that the locale does not matter.
inline std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return result;
}

/// Parts past the first `most` are only counted.
inline std::string join(const std::vector<std::string>& parts, std::string_view separator, size_t most = -1) {
  std::string text;
  for (size_t i = 0; i < parts.size() && i <= most; ++i) {
    if (i > 0) text += separator;
    text += i < most ? parts[i] : "and " + std::to_string(parts.size() - most) + " more";
  }
  return text;
}

}  // namespace tapeline

#pragma GCC visibility pop
