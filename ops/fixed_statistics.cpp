#include "ops/fixed_statistics.h"

#include <utility>

namespace tapeline {
namespace {

thread_local FixedStatistics* current = nullptr;

}  // namespace

FixedStatistics::Scope::Scope(FixedStatistics* statistics) : outer_(std::exchange(current, statistics)) {
  if (statistics != nullptr) statistics->used_ = 0;
}

FixedStatistics::Scope::~Scope() { current = outer_; }

FixedStatistics::Moments FixedStatistics::next(const std::function<Moments()>& measure) {
  if (current == nullptr) return measure();
  if (current->used_ == current->recorded_.size()) current->recorded_.push_back(measure());
  return current->recorded_[current->used_++];
}

}  // namespace tapeline
