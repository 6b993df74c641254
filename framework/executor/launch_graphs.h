#pragma once

#include <tapeline/runtime.h>

#include <list>

namespace tapeline {

/// A plan's captured launches. They have addresses built in, so there is one capture for each set of addresses. A
/// steady loop goes round a few sets, because the pool always gives out the lowest free block.
class LaunchGraphs {
 public:
  /// Submits all that `launch` would at once. If it gives false, nothing has run.
  bool run(Runtime& runtime, const std::vector<void*>& addresses, const std::function<void()>& launch) {
    constexpr int kMaxKnown = 8;
    if (refused_) return false;
    if (const auto found = std::ranges::find(known_, addresses, &Known::addresses); found != known_.end()) {
      known_.splice(known_.begin(), known_, found);
    } else {
      if (known_.size() == kMaxKnown) known_.pop_back();
      known_.push_front({addresses});
      // Libraries load their kernels in a first run, which may also be the last. And capturing costs more than
      // launching, so a plan whose addresses keep changing waits until a set comes back.
      if (++misses_ == 1 || misses_ > kMaxKnown) return false;
    }
    std::function<void()>& replay = known_.front().replay;
    if (!replay) replay = runtime.capture(launch);
    refused_ = !replay;
    if (replay) replay();
    return !refused_;
  }

  /// For when memory that they point to may have been freed.
  void clear() {
    known_.clear();
    misses_ = std::min<int64_t>(misses_, 1);
  }

 private:
  struct Known {
    std::vector<void*> addresses;
    std::function<void()> replay;
  };

  /// The most recently used first.
  std::list<Known> known_;
  int64_t misses_ = 0;
  bool refused_ = false;
};

}  // namespace tapeline
