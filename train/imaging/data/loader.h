#pragma once

#include <functional>

#include "train/imaging/data/sampler.h"

namespace tapeline {

/// Makes micro-batches on background threads, a few ahead of their use.
class Loader {
 public:
  /// The stream position of the first sample of the n-th micro-batch wanted, from n = 0; nothing past the last.
  /// It is called on the loader's threads.
  using Positions = std::function<std::optional<int64_t>(int64_t n)>;

  Loader(Sampler sampler, int64_t micro_batch_size, Positions positions, int threads = 1);
  ~Loader();

  /// What a loader with so many threads holds.
  static int64_t bytes(const DataSpec& spec, const Shape& patch, int64_t micro_batch_size, int threads);

  /// Waits for the next micro-batch, which stays valid until the next call. Rethrows what making it threw.
  const Batch& next();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tapeline
