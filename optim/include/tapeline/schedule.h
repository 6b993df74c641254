#pragma once

#include <cstdint>
#include <string>

#pragma GCC visibility push(default)

namespace tapeline {

/// A linear warm-up, then a decay from `lr` that would reach `min_lr` one step after the last.
struct Schedule {
  /// constant, cosine or poly.
  std::string type = "constant";
  double lr = 1e-3;
  int64_t total_steps = 1;
  int64_t warmup_steps = 0;
  double min_lr = 0;
  /// Only for poly.
  double power = 0.9;

  /// The learning rate of a step, counted from 1.
  double at(int64_t step) const;
};

}  // namespace tapeline

#pragma GCC visibility pop
