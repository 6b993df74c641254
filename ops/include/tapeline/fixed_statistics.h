#pragma once

#include <tapeline/tensor.h>

#include <functional>

#pragma GCC visibility push(default)

namespace tapeline {

/// The means and variances that a model's instance and group norms found in one pass. Later passes use them in place
/// of their own, so that all the tiles of an image are normalised alike. It is for passes without gradients.
class FixedStatistics {
 public:
  /// One pass, on this thread. The first records, and each later one must call the same norms in the same order.
  class Scope {
   public:
    /// Null leaves the norms as they are.
    explicit Scope(FixedStatistics* statistics);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    FixedStatistics* outer_;
  };

  struct Moments {
    Tensor mean;
    Tensor variance;
  };
  /// For a norm: what was recorded for its turn, or else what `measure` gives.
  static Moments next(const std::function<Moments()>& measure);

  bool empty() const { return recorded_.empty(); }

 private:
  std::vector<Moments> recorded_;
  size_t used_ = 0;
};

}  // namespace tapeline

#pragma GCC visibility pop
