#pragma once

#include <tapeline/autocast.h>

namespace tapeline {

/// The user's call that a node is part of.
struct OpLabel {
  /// A registered name or a literal, so that it outlives every plan.
  std::string_view name;
  bool is_gradient = false;
  std::optional<CastPolicy> cast_policy;
  /// Equal for the nodes of one call.
  int64_t call = 0;

  std::string text() const { return std::string(name) + (is_gradient ? "_backward" : ""); }
};

}  // namespace tapeline
