#include "framework/tensor/op_scope.h"

#include <tapeline/op.h>

namespace tapeline {
namespace {

thread_local OpLabel current_label;
thread_local int64_t call_count = 0;

}  // namespace

OpScope::OpScope(const Op& op, const std::vector<Tensor*>& inputs) {
  if (current_label.name.empty()) enter({op.name(), false, apply_autocast(op, inputs)});
}

OpScope::OpScope(std::string_view name, bool is_gradient) {
  if (current_label.name.empty()) enter({name, is_gradient});
}

OpScope::~OpScope() {
  if (outermost_) current_label = {};
}

void OpScope::enter(OpLabel label) {
  outermost_ = true;
  label.call = ++call_count;
  current_label = label;
}

const OpLabel& OpScope::label() { return current_label; }

}  // namespace tapeline
