#pragma once

#include <optional>

namespace tapeline {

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
