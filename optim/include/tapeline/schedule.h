#pragma once

#include <tapeline/options.h>
#include <tapeline/registry.h>

#include <cstdint>
#include <functional>
#include <string>

#pragma GCC visibility push(default)

namespace tapeline {

/// Where the rate stands between `min_lr`, which is 0, and `lr`, which is 1. `done` counts the steps since the warm-up,
/// from 0, and `total` is their number. It must depend on nothing else, since a resumed run asks from the middle.
using Decay = std::function<double(int64_t done, int64_t total)>;
using DecayFactory = std::function<Decay(const Options&)>;

/// The schedules that a config can name: constant, cosine and poly (power).
Registry<DecayFactory>& schedules();

/// A linear warm-up, then a decay from `lr` that would reach `min_lr` one step after the last.
struct Schedule {
  /// An entry of `schedules()`.
  std::string type = "constant";
  double lr = 1e-3;
  int64_t total_steps = 1;
  int64_t warmup_steps = 0;
  double min_lr = 0;
  /// The type's own, such as poly's `power`.
  Options options;

  /// The learning rate of a step, counted from 1.
  double at(int64_t step) const;
};

}  // namespace tapeline

#pragma GCC visibility pop
