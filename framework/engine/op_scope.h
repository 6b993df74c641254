#pragma once

#include <tapeline/autocast.h>
#include <tapeline/graph.h>

#include <functional>
#include <vector>

namespace tapeline {

class Op;
class Tensor;

/// Whether autocast applies to the next op.
inline thread_local bool casts_next_op = true;

/// One call of an op. The ops that it is made of take its name. They are not autocast, unless it is a user's
/// composition with the policy Fallthrough.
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
  bool outer_casts_ = true;
};

/// Casts the inputs as this thread's autocast state says, and gives the policy if there was one.
std::optional<CastPolicy> apply_autocast(const Op& op, const std::vector<Tensor*>& inputs);
/// Makes a function that calls this one under this thread's autocast state as it is now.
std::function<void()> under_present_autocast(std::function<void()> function);

}  // namespace tapeline
