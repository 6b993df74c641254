#pragma once

#include <tapeline/config.h>
#include <tapeline/module.h>
#include <tapeline/monitor.h>
#include <tapeline/optimizer.h>

namespace tapeline {

/// A model's parameters, as `optimizer.groups` divides them.
struct ParameterGroups {
  /// Freezes those of frozen groups. Throws InputError for a group that matches nothing, or if nothing is left to
  /// train.
  ParameterGroups(const RunConfig& config, Module& model, Monitor& monitor = Monitor::silent());

  /// All that are not frozen, in the model's order.
  std::vector<Tensor> trained;
  std::vector<Tensor> frozen;
  /// Those that are not frozen.
  std::vector<ParameterGroup> groups;
};

/// Whether `tensor` is one of `tensors`, or the same detached.
bool is_among(const Tensor& tensor, const std::vector<Tensor>& tensors);
int64_t count_values(const std::vector<Tensor>& tensors);

}  // namespace tapeline
