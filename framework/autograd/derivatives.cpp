// Derivatives of formulas, by the chain rule on their primitives. They give every pointwise op its higher derivatives.

#include <tapeline/formula.h>

#include <numbers>

#include "framework/autograd/tape.h"

namespace tapeline {
namespace {

/// The derivative of y = primitive(a, b, c), from those of its arguments. None stands for a constant, whose term is
/// left out, since zero times an infinite factor would be NaN.
using Slope = std::optional<Expr>;

Slope operator+(const Slope& a, const Slope& b) { return a && b ? *a + *b : a ? a : b; }
Slope times(const Slope& slope, Arg factor) { return slope ? Slope(*slope * factor) : slope; }
Slope either(Arg condition, const Slope& a, const Slope& b) {
  return a || b ? Slope(where(condition, a.value_or(0), b.value_or(0))) : a;
}

Slope slope_of(Primitive primitive, Arg y, const Exprs& arguments, const std::vector<Slope>& slopes) {
  const Expr &a = arguments[0], &b = arguments[1];
  const Slope &da = slopes[0], &db = slopes[1], &dc = slopes[2];
  // clang-format off
  switch (primitive) {
    case Primitive::Negate: return times(da, -1);
    case Primitive::Abs: return times(da, (a > 0) - (a < 0));
    case Primitive::Sqrt: return times(da, 0.5 / y);
    case Primitive::Exp: return times(da, y);
    case Primitive::Log: return times(da, 1 / a);
    case Primitive::Tanh: return times(da, fma(-y, y, 1));
    case Primitive::Erf: return times(da, exp(-a * a) * (2 * std::numbers::inv_sqrtpi));
    case Primitive::Sin: return times(da, cos(a));
    case Primitive::Cos: return times(da, -sin(a));
    case Primitive::Add: return da + db;
    case Primitive::Subtract: return da + times(db, -1);
    case Primitive::Multiply: return times(da, b) + times(db, a);
    // A divisor that has overflowed, as in the logistic function, leaves the quotient flat.
    case Primitive::Divide: return times(da, 1 / b) + either(eq(y, 0), {}, times(times(db, 1 / b), -y));
    case Primitive::Minimum: return either(b < a, db, da);
    case Primitive::Maximum: return either(b > a, db, da);
    case Primitive::Pow:
      return either(eq(b, 0), {}, times(da, b * pow(a, b - 1))) + either(eq(y, 0), {}, times(db, y * log(a)));
    case Primitive::Fma: return times(da, b) + times(db, a) + dc;
    case Primitive::Select: return either(a, db, dc);
    default: return {};  // Steps and comparisons.
  }
  // clang-format on
}

/// The derivative of the code's value `result` for one of its loads, at `x`.
Slope differentiate(const std::vector<Instruction>& code, int result, const Exprs& x, int load) {
  Exprs values;
  std::vector<Slope> slopes;
  for (const auto& [primitive, sources, literal] : code) {
    if (arity(primitive) == 0) {
      const bool is_load = primitive == Primitive::Load;
      values.push_back(is_load ? x[sources[0]] : Expr(literal));
      slopes.push_back(is_load && sources[0] == load ? Slope(1) : Slope());
      continue;
    }
    const Exprs arguments{values[sources[0]], values[sources[1]], values[sources[2]]};
    values.push_back(ExprNode::make(primitive, {arguments[0], arguments[1], arguments[2]}));
    slopes.push_back(
        slope_of(primitive, values.back(), arguments, {slopes[sources[0]], slopes[sources[1]], slopes[sources[2]]}));
  }
  return slopes[result];
}

}  // namespace

Tensor taped_map(const std::vector<Operand>& inputs, DType dtype, const ElementFormula& formula) {
  Tensor result = map(inputs, dtype, formula);
  if (!grad_enabled()) return result;
  std::vector<Tensor> tensors;
  std::vector<Operand> numbers;
  Exprs loads;
  for (const Operand& input : inputs) {
    loads.push_back(ExprNode::source(Primitive::Load, static_cast<int>(loads.size())));
    tensors.push_back(input.tensor);
    numbers.emplace_back(input.number);
  }
  Formula flat;
  const int value = flat.add(formula(loads));
  record_gradient(result, tensors, tensors, [=](const Tensor& g, const auto& saved, const auto& needed) {
    std::vector<Operand> operands = numbers;
    for (size_t i = 0; i < saved.size(); ++i) {
      if (saved[i].defined()) operands[i] = saved[i];
    }
    operands.emplace_back(g);
    std::vector<Tensor> gradients(saved.size());
    for (int i = 0; i < std::ssize(saved); ++i) {
      if (!needed[i]) continue;
      gradients[i] = taped_map(operands, promote(g.dtype(), saved[i].dtype()), [&](const Exprs& x) {
        return times(differentiate(flat.code(), value, x, i), x.back()).value_or(0);
      });
    }
    return gradients;
  });
  return result;
}

}  // namespace tapeline
