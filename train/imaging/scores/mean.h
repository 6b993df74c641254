#pragma once

#include <cstdint>
#include <optional>

namespace tapeline {

/// None if the whole is 0.
inline std::optional<double> ratio(int64_t part, int64_t whole) {
  return whole > 0 ? std::optional(static_cast<double>(part) / static_cast<double>(whole)) : std::nullopt;
}

/// The mean of the values that are there.
class Mean {
 public:
  void add(const std::optional<double>& value) {
    total_ += value.value_or(0);
    count_ += value ? 1 : 0;
  }
  std::optional<double> value() const { return count_ > 0 ? std::optional(total_ / count_) : std::nullopt; }

 private:
  double total_ = 0;
  double count_ = 0;
};

}  // namespace tapeline
