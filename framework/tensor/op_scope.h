#pragma once

#include <tapeline/autocast.h>

#include <vector>

#include "framework/graph/op_label.h"

namespace tapeline {

class Op;
class Tensor;

/// One call of an op. Only the outermost scope counts: the ops that an op is made of take its name, and are not
/// autocast.
class OpScope {
 public:
  /// Replaces the defined `inputs` with their autocast forms.
  OpScope(const Op& op, const std::vector<Tensor*>& inputs);
  explicit OpScope(std::string_view name, bool is_gradient = false);
  ~OpScope();
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;

  static const OpLabel& label();

 private:
  void enter(OpLabel label);

  bool outermost_ = false;
};

/// Casts the inputs as this thread's autocast state says, and gives the policy if there was one.
std::optional<CastPolicy> apply_autocast(const Op& op, const std::vector<Tensor*>& inputs);

}  // namespace tapeline
