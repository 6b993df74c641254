#include "framework/engine/op_scope.h"

#include <tapeline/op.h>

#include <utility>

#include "framework/engine/tensor_state.h"

namespace tapeline {
namespace {

thread_local int64_t call_count = 0;

bool leaves_casts_to_parts(const Op& op, const std::vector<Tensor*>& inputs) {
  if (!op.definition().composition || op.definition().is_built_in) return false;
  // The policy counts even if it found nothing to cast, as among labels.
  for (const Tensor* input : inputs) {
    if (input->defined() && autocast_dtype(input->device().type))
      return cast_policy(op.name(), input->device().type) == CastPolicy::Fallthrough;
  }
  return op.definition().cast_policy == CastPolicy::Fallthrough;
}

}  // namespace

OpScope::OpScope(const Op& op, const std::vector<Tensor*>& inputs) : outer_casts_(casts_next_op) {
  const std::optional<CastPolicy> policy = casts_next_op ? apply_autocast(op, inputs) : std::nullopt;
  casts_next_op = casts_next_op && leaves_casts_to_parts(op, inputs);
  if (current_label.name.empty()) enter({op.name(), false, policy});
}

OpScope::OpScope(std::string_view name, bool is_gradient) : outer_casts_(std::exchange(casts_next_op, false)) {
  if (current_label.name.empty()) enter({name, is_gradient});
}

OpScope::~OpScope() {
  casts_next_op = outer_casts_;
  if (outermost_) current_label = {};
}

void OpScope::enter(OpLabel label) {
  outermost_ = true;
  label.call = ++call_count;
  current_label = label;
}

const OpLabel& OpScope::label() { return current_label; }

}  // namespace tapeline
