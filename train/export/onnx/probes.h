#pragma once

#include "train/export/onnx/recording.h"
#include "train/export/onnx_module.h"

namespace tapeline::exporting {

/// A number as it was in each recording.
using Series = std::vector<double>;

inline bool is_fixed(const Series& series) { return std::ranges::count(series, series[0]) == std::ssize(series); }

/// A model's forward pass, recorded for inputs of many sizes. A model computes with sizes as plain integers, so only a
/// comparison of recordings shows which of its numbers follow the size.
class Probes {
 public:
  /// Throws InputError unless the recordings differ in sizes and numeric options alone, and the model treats each
  /// sample of a batch by itself.
  Probes(const Request::Member& member);

  /// For all that the recordings share.
  const Recording& first() const { return recordings_[0]; }
  /// For each of the value's axes.
  std::vector<Series> shape(int value) const;
  /// For each number of an option of a call.
  std::vector<Series> option(size_t call, const std::string& name) const;

 private:
  void add(Recording recording);

  std::vector<Recording> recordings_;
};

}  // namespace tapeline::exporting
