// What `verify` and `diff` both read of a run.
#pragma once

#include <tapeline/json.h>

#include "train/run/open_files.h"

namespace tapeline {

/// Bit for bit.
std::vector<TensorDifference> compare_tensors(const TensorFile& first, const TensorFile& second);

/// All of metrics.jsonl.
struct Log {
  /// Throws InputError if it has lost steps, which would let a comparison pass on less than the whole run.
  Log(const RunFolder& folder, const RunRecord& record);

  /// From step 1 on.
  std::vector<StepRecord> steps;
  std::multimap<int64_t, ValidationRecord> validations;
};

/// The first figure of `claimed` that `found` lacks or has another value for, as "val.dice is 0.99, not 0.91". It is
/// empty if there is none. `found` may have more, as a later release's files do.
std::string first_difference(const Json& claimed, const Json& found, const std::string& path = "");

}  // namespace tapeline
