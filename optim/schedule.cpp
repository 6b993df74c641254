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

struct DecayOptions {
  double power = 0.9;
  option::Table table() { return {{"power", &power, option::number(option::kPositive), "the exponent of poly"}}; }
};

Decay constant(const DecayOptions& /*options*/) {
  return [](int64_t, int64_t) { return 1.0; };
}

Decay cosine(const DecayOptions& /*options*/) {
  return [](int64_t done, int64_t total) { return (1 + math::cos(math::kPi * progress(done, total))) / 2; };
}

Decay poly(const DecayOptions& options) {
  return [power = options.power](int64_t done, int64_t total) { return math::pow(1 - progress(done, total), power); };
}

}  // namespace

Registry<DecayFactory>& schedules() {
  static auto* registry = [] {
    auto* all = new Registry<DecayFactory>("schedule");
    all->add<DecayOptions>("constant", constant);
    all->add<DecayOptions>("cosine", cosine);
    all->add<DecayOptions>("poly", poly);
    return all;
  }();
  return *registry;
}

double Schedule::at(int64_t step) const {
  const Decay decay = schedules().at(type)(options);
  if (step <= warmup_steps) return lr * (static_cast<double>(step) / static_cast<double>(warmup_steps));
  if (type == "constant") return lr;
  const double share = decay(step - warmup_steps - 1, std::max<int64_t>(total_steps - warmup_steps, 1));
  if (!(share >= 0 && std::isfinite(share)))
    fail<InputError>("the schedule '{}' gave {} for step {}, where a number from 0 up is needed", type, share, step);
  return min_lr + (lr - min_lr) * share;
}

}  // namespace tapeline
