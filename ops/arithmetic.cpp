// Pointwise arithmetic of two or three inputs.

#include "ops/define.h"

namespace tapeline {
namespace {

using Result = OpDefinition::Result;

/// `derivative` takes the N inputs and the result's gradient.
template <int N, class Value, class Derivative>
const Op& arithmetic(const char* name, Value value, Derivative derivative, Result result = Result::Promoted,
                     CastPolicy policy = CastPolicy::Promote) {
  return define_op({
      .name = name,
      .arity = N,
      .cast_policy = policy,
      .expression = [value](const Exprs& x, const Options&) { return positional<N>(value)(x); },
      .derivative =
          [derivative](Exprs x, Arg g, const Options&) {
            x.push_back(g);
            return positional<N + 1>(derivative)(x);
          },
      .result = result,
  });
}

/// The gradients of the smaller of two values. Equal ones share.
Exprs to_smaller(Arg a, Arg b, Arg g) {
  const Expr share = where(eq(a, b), g * 0.5, g);
  return {where(a > b, 0, share), where(a < b, 0, share)};
}

Exprs pow_derivative(Arg a, Arg b, Arg g) {
  return {where(eq(b, 0), 0, g * b * pow(a, b - 1)), where(eq(a, 0) * (b >= 0), 0, g * pow(a, b) * log(a))};
}

Exprs clamp_derivative(Arg x, Arg low, Arg high, Arg g) {
  return {where((x >= low) * (x <= high), g, 0), where((x < low) * (low < high), g, 0),
          where((x > high) + (high < low), g, 0)};
}

// Measured from the nearer end, so that both ends are exact.
Expr interpolate(Arg start, Arg end, Arg weight) {
  const Expr near_start = abs(weight) < 0.5;
  return fma(where(near_start, weight, weight - 1), end - start, where(near_start, start, end));
}

// clang-format off
const Op& kAdd = arithmetic<2>("add", std::plus(), [](Arg, Arg, Arg g) { return Exprs{g, g}; });
const Op& kSub = arithmetic<2>("sub", std::minus(), [](Arg, Arg, Arg g) { return Exprs{g, -g}; });
const Op& kMul = arithmetic<2>("mul", std::multiplies(), [](Arg a, Arg b, Arg g) { return Exprs{g * b, g * a}; });
const Op& kDiv = arithmetic<2>("div", std::divides(),
    [](Arg a, Arg b, Arg g) { return Exprs{g / b, -g * (a / b / b)}; }, Result::Floating);
const Op& kPow = arithmetic<2>("pow", [](Arg a, Arg b) { return pow(a, b); }, pow_derivative,
    Result::Floating, CastPolicy::Float32);
const Op& kMinimum = arithmetic<2>("minimum", [](Arg a, Arg b) { return minimum(a, b); }, to_smaller);
const Op& kMaximum = arithmetic<2>("maximum", [](Arg a, Arg b) { return maximum(a, b); },
    [](Arg a, Arg b, Arg g) { return to_smaller(b, a, g); });
const Op& kClamp = arithmetic<3>("clamp", [](Arg x, Arg low, Arg high) { return minimum(maximum(x, low), high); },
    clamp_derivative);
const Op& kLerp = arithmetic<3>("lerp", interpolate,
    [](Arg start, Arg end, Arg weight, Arg g) { return Exprs{g * (1 - weight), g * weight, g * (end - start)}; },
    Result::Floating);
const Op& kWhere = arithmetic<3>("where", [](Arg condition, Arg a, Arg b) { return where(condition, a, b); },
    [](Arg condition, Arg, Arg, Arg g) { return Exprs{0, where(condition, g, 0), where(condition, 0, g)}; });
// clang-format on

}  // namespace

Tensor add(const Operand& a, const Operand& b, const Tensor& out) { return kAdd({a, b}, {}, out); }
Tensor sub(const Operand& a, const Operand& b, const Tensor& out) { return kSub({a, b}, {}, out); }
Tensor mul(const Operand& a, const Operand& b, const Tensor& out) { return kMul({a, b}, {}, out); }
Tensor div(const Operand& a, const Operand& b, const Tensor& out) { return kDiv({a, b}, {}, out); }
Tensor pow(const Operand& base, const Operand& exponent, const Tensor& out) { return kPow({base, exponent}, {}, out); }
Tensor minimum(const Operand& a, const Operand& b, const Tensor& out) { return kMinimum({a, b}, {}, out); }
Tensor maximum(const Operand& a, const Operand& b, const Tensor& out) { return kMaximum({a, b}, {}, out); }

Tensor clamp(const Tensor& x, const Operand& low, const Operand& high, const Tensor& out) {
  return kClamp({x, low, high}, {}, out);
}

Tensor lerp(const Operand& start, const Operand& end, const Operand& weight, const Tensor& out) {
  return kLerp({start, end, weight}, {}, out);
}

Tensor where(const Tensor& condition, const Operand& if_true, const Operand& if_false, const Tensor& out) {
  return kWhere({condition.to(DType::Bool), if_true, if_false}, {}, out);
}

Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
Tensor operator-(const Operand& a, const Operand& b) { return sub(a, b); }
Tensor operator*(const Operand& a, const Operand& b) { return mul(a, b); }
Tensor operator/(const Operand& a, const Operand& b) { return div(a, b); }

}  // namespace tapeline
