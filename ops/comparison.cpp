// Comparisons and logic, which give bool and have no gradient.

#include "ops/define.h"

namespace tapeline {
namespace {

template <int N, class Value>
const Op& predicate(const char* name, Value value) {
  return define_op({
      .name = name,
      .arity = N,
      .expression = [value](const Exprs& x, const Options&) { return positional<N>(value)(x); },
      .result = OpDefinition::Result::Bool,
  });
}

const Op& kEq = predicate<2>("eq", [](Arg a, Arg b) { return eq(a, b); });
const Op& kNe = predicate<2>("ne", [](Arg a, Arg b) { return ne(a, b); });
const Op& kLt = predicate<2>("lt", [](Arg a, Arg b) { return a < b; });
const Op& kLe = predicate<2>("le", [](Arg a, Arg b) { return a <= b; });
const Op& kGt = predicate<2>("gt", [](Arg a, Arg b) { return a > b; });
const Op& kGe = predicate<2>("ge", [](Arg a, Arg b) { return a >= b; });
const Op& kIsFinite = predicate<1>("isfinite", [](Arg a) { return eq(a * 0, 0); });
const Op& kAnd = predicate<2>("logical_and", [](Arg a, Arg b) { return where(a, b, 0); });
const Op& kOr = predicate<2>("logical_or", [](Arg a, Arg b) { return where(a, 1, b); });
const Op& kNot = predicate<1>("logical_not", [](Arg a) { return eq(a, 0); });

}  // namespace

Tensor eq(const Operand& a, const Operand& b, const Tensor& out) { return kEq({a, b}, {}, out); }
Tensor ne(const Operand& a, const Operand& b, const Tensor& out) { return kNe({a, b}, {}, out); }
Tensor lt(const Operand& a, const Operand& b, const Tensor& out) { return kLt({a, b}, {}, out); }
Tensor le(const Operand& a, const Operand& b, const Tensor& out) { return kLe({a, b}, {}, out); }
Tensor gt(const Operand& a, const Operand& b, const Tensor& out) { return kGt({a, b}, {}, out); }
Tensor ge(const Operand& a, const Operand& b, const Tensor& out) { return kGe({a, b}, {}, out); }
Tensor isfinite(const Tensor& x, const Tensor& out) { return kIsFinite({x}, {}, out); }
Tensor logical_and(const Tensor& a, const Tensor& b, const Tensor& out) { return kAnd({a, b}, {}, out); }
Tensor logical_or(const Tensor& a, const Tensor& b, const Tensor& out) { return kOr({a, b}, {}, out); }
Tensor logical_not(const Tensor& x, const Tensor& out) { return kNot({x}, {}, out); }

}  // namespace tapeline
