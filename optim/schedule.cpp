#include <tapeline/math.h>
#include <tapeline/schedule.h>

#include <algorithm>

#include "framework/base/check.h"

namespace tapeline {

double Schedule::at(int64_t step) const {
  if (type != "constant" && type != "cosine" && type != "poly")
    fail<InputError>("there is no schedule '{}' (known: constant, cosine, poly)", type);
  if (step <= warmup_steps) return lr * (static_cast<double>(step) / static_cast<double>(warmup_steps));
  if (type == "constant") return lr;
  const auto length = static_cast<double>(std::max<int64_t>(total_steps - warmup_steps, 1));
  const double progress = std::min(static_cast<double>(step - warmup_steps - 1) / length, 1.0);
  const double share = type == "cosine" ? (1 + math::cos(math::kPi * progress)) / 2 : math::pow(1 - progress, power);
  return min_lr + (lr - min_lr) * share;
}

}  // namespace tapeline
