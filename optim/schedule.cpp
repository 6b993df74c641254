#include <tapeline/check.h>
#include <tapeline/math.h>
#include <tapeline/schedule.h>

#include <algorithm>
#include <cmath>

namespace tapeline {
namespace {

double progress(int64_t done, int64_t total) {
  return std::min(static_cast<double>(done) / static_cast<double>(total), 1.0);
}

Decay constant(const Options& /*options*/) {
  return [](int64_t, int64_t) { return 1.0; };
}

Decay cosine(const Options& /*options*/) {
  return [](int64_t done, int64_t total) { return (1 + math::cos(math::kPi * progress(done, total))) / 2; };
}

Decay poly(const Options& options) {
  const double power = options.number("power", Schedule().power);
  return [power](int64_t done, int64_t total) { return math::pow(1 - progress(done, total), power); };
}

}  // namespace

Registry<DecayFactory>& schedules() {
  static auto* registry =
      new Registry<DecayFactory>("schedule", {{"constant", constant}, {"cosine", cosine}, {"poly", poly}});
  return *registry;
}

double Schedule::at(int64_t step) const {
  const Decay decay = schedules().at(type)(type == "poly" ? Options{{"power", power}} : options);
  if (step <= warmup_steps) return lr * (static_cast<double>(step) / static_cast<double>(warmup_steps));
  if (type == "constant") return lr;
  const double share = decay(step - warmup_steps - 1, std::max<int64_t>(total_steps - warmup_steps, 1));
  if (!(share >= 0 && std::isfinite(share)))
    fail<InputError>("the schedule '{}' gave {} for step {}, where a number from 0 up is needed", type, share, step);
  return min_lr + (lr - min_lr) * share;
}

}  // namespace tapeline
