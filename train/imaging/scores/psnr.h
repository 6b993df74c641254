#pragma once

#include <tapeline/math.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "train/imaging/scores/mean.h"

namespace tapeline {

/// The peak signal-to-noise ratio in dB. It is at most 100, so that one exact image does not make a mean infinite.
/// Where `truth` is NaN nothing is scored, and there is no ratio if that is everywhere.
inline std::optional<double> psnr(std::span<const float> predicted, std::span<const float> truth, double peak) {
  Mean squares;
  for (size_t index = 0; index < truth.size(); ++index) {
    const double error = static_cast<double>(predicted[index]) - truth[index];
    if (!std::isnan(truth[index])) squares.add(error * error);
  }
  const std::optional<double> mean = squares.value();
  if (!mean) return std::nullopt;
  return -10 * math::log(std::max(*mean / (peak * peak), 1e-10)) / math::log(10);
}

}  // namespace tapeline
