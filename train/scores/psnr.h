#pragma once

#include <tapeline/math.h>

#include <algorithm>
#include <span>

namespace tapeline {

/// The peak signal-to-noise ratio in dB. It is at most 100, so that one exact image does not make a mean infinite.
inline double psnr(std::span<const float> predicted, std::span<const float> truth, double peak) {
  double squares = 0;
  for (size_t index = 0; index < truth.size(); ++index) {
    const double error = static_cast<double>(predicted[index]) - truth[index];
    squares += error * error;
  }
  return -10 * math::log(std::max(squares / static_cast<double>(truth.size()) / (peak * peak), 1e-10)) / math::log(10);
}

}  // namespace tapeline
