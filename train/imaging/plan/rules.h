#pragma once

#include <functional>

#include "train/imaging/plan/draft.h"
#include "train/imaging/plan/facts.h"

/// The rules that choose the settings. They read neither files nor a clock. docs/plan.md gives their measurements.
namespace tapeline::plan {

/// What the parts of a run take, in seconds.
struct Costs {
  /// Before the first step.
  double start = 0;
  /// With the cases in the cache.
  double step = 0;
  double validation = 0;
  /// Of one thread, for a training case that is not in the cache.
  double reading = 0;
  /// The share of the cases that the cache keeps.
  double cached_share = 1;
  int threads = 1;
  int loader_threads = 1;
  /// Why the config cannot be trained here, if it cannot. Then there are no times.
  std::string obstacle;
};

/// It may give rough times if they only size the model, and not the run.
using CostFunction = std::function<Costs(const Config&, bool rough)>;

struct Budget {
  double minutes = 0;
  int64_t memory_bytes = 0;
};

/// Chooses all that choose_task and the user have left open. Gives the minutes that the run should take.
/// Throws InputError if nothing can be trained.
double choose_settings(const Facts& facts, const Budget& budget, const CostFunction& cost, Draft& draft);

// Its parts. `work` is the number of pixels that a UNet of width 16 could train on in the time.

/// 2-D or 3-D, spacing, classes and normalisation. Gives the facts at the chosen spacing.
Facts choose_data(Facts facts, double work, const Budget& budget, Draft& draft);
/// The model, the patch and the batch.
void choose_network(const Facts& facts, double work, Draft& draft);
/// Foreground sampling and augmentation.
void choose_sampling(const Facts& facts, double work, Draft& draft);

/// To two digits, and without an exponent where people would write none.
std::string about(double value);

inline double product(const PerAxis& each) { return each[0] * each[1] * each[2]; }

}  // namespace tapeline::plan
