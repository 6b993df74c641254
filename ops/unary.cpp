// Pointwise functions of one input, activations among them.

#include <numbers>

#include "ops/define.h"

namespace tapeline {
namespace {

using Result = OpDefinition::Result;

const Op& unary(const char* name, Expr (*value)(Arg x), Expr (*derivative)(Arg x, Arg gradient),
                CastPolicy policy = CastPolicy::Fallthrough, Result result = Result::Floating) {
  return define_op({
      .name = name,
      .cast_policy = policy,
      .expression = [value](const Exprs& x, const Options&) { return value(x[0]); },
      .derivative = [derivative](const Exprs& x, Arg g, const Options&) { return Exprs{derivative(x[0], g)}; },
      .result = result,
  });
}

/// For functions that map whole numbers to whole numbers.
const Op& exact(const char* name, Expr (*value)(Arg x), Expr (*derivative)(Arg x, Arg gradient)) {
  return unary(name, value, derivative, CastPolicy::Fallthrough, Result::Promoted);
}

Expr flat(Arg /*x*/, Arg /*gradient*/) { return 0; }
Expr sign_of(Arg x) { return (x > 0) - (x < 0); }

/// Halves go to the even neighbour.
Expr nearest_whole(Arg x) {
  const Expr below = floor(abs(x)), rest = abs(x) - below, is_odd = floor(below * 0.5) * 2 < below;
  const Expr nearest = below + where(eq(rest, 0.5), is_odd, rest > 0.5);
  return where(x < 0, -nearest, nearest);
}

Expr normal_cdf(Arg x) { return fma(erf(x * (1 / std::numbers::sqrt2)), 0.5, 0.5); }
Expr normal_density(Arg x) { return exp(x * x * -0.5) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2); }

const Op& kNeg = exact(
    "neg", [](Arg x) { return -x; }, [](Arg, Arg g) { return -g; });
const Op& kAbs = exact("abs", abs, [](Arg x, Arg g) { return g * sign_of(x); });
const Op& kFloor = exact("floor", floor, flat);
const Op& kCeil = exact(
    "ceil", [](Arg x) { return -floor(-x); }, flat);
const Op& kTrunc = exact(
    "trunc", [](Arg x) { return where(x < 0, -floor(-x), floor(x)); }, flat);
const Op& kRound = exact("round", nearest_whole, flat);
const Op& kSign = exact("sign", sign_of, flat);
const Op& kSquare = exact(
    "square", [](Arg x) { return x * x; }, [](Arg x, Arg g) { return 2 * x * g; });
const Op& kSqrt = unary("sqrt", sqrt, [](Arg x, Arg g) { return g / (2 * sqrt(x)); });
const Op& kRsqrt = unary(
    "rsqrt", [](Arg x) { return 1 / sqrt(x); }, [](Arg x, Arg g) { return g * -0.5 / x / sqrt(x); },
    CastPolicy::Float32);
const Op& kExp = unary(
    "exp", exp, [](Arg x, Arg g) { return g * exp(x); }, CastPolicy::Float32);
const Op& kLog = unary(
    "log", log, [](Arg x, Arg g) { return g / x; }, CastPolicy::Float32);
const Op& kErf = unary("erf", erf, [](Arg x, Arg g) { return g * exp(-x * x) * (2 * std::numbers::inv_sqrtpi); });
const Op& kSin = unary("sin", sin, [](Arg x, Arg g) { return g * cos(x); });
const Op& kCos = unary("cos", cos, [](Arg x, Arg g) { return -g * sin(x); });

const Op& kRelu = exact(
    "relu", [](Arg x) { return maximum(0, x); }, [](Arg x, Arg g) { return where(x <= 0, 0, g); });
const Op& kSigmoid = unary("sigmoid", logistic, [](Arg x, Arg g) { return g * logistic(x) * (1 - logistic(x)); });
const Op& kTanh = unary("tanh", tanh, [](Arg x, Arg g) { return g * fma(-tanh(x), tanh(x), 1); });
const Op& kSilu = unary(
    "silu", [](Arg x) { return x / (1 + exp(-x)); },
    [](Arg x, Arg g) { return g * logistic(x) * fma(x, 1 - logistic(x), 1); });

/// What gelu multiplies x by, and the slope of that.
std::pair<Expr, Expr> gelu_gate(Arg x, const Options& options) {
  constexpr std::array<std::string_view, 2> kForms{"none", "tanh"};
  if (choice(options, "approximate", kForms) == 0) return {normal_cdf(x), normal_density(x)};
  constexpr double kRate = std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kCubic = 0.044715;
  const Expr turn = tanh(x * fma(x * x, kCubic * kRate, kRate));
  return {fma(turn, 0.5, 0.5), fma(-turn, turn, 1) * fma(x * x, 1.5 * kCubic * kRate, 0.5 * kRate)};
}

const Op& kGelu = define_op({
    .name = "gelu",
    .options = {{"approximate", "none"}},
    .expression = [](const Exprs& x, const Options& options) { return x[0] * gelu_gate(x[0], options).first; },
    .derivative =
        [](const Exprs& x, Arg g, const Options& options) {
          const auto [gate, slope] = gelu_gate(x[0], options);
          return Exprs{g * fma(x[0], slope, gate)};
        },
});

Expr leak(Arg x, Arg value, const Options& options) {
  return where(x > 0, value, value * options.number("negative_slope"));
}

const Op& kLeakyRelu = define_op({
    .name = "leaky_relu",
    .options = {{"negative_slope", 0.01}},
    .expression = [](const Exprs& x, const Options& options) { return leak(x[0], x[0], options); },
    .derivative = [](const Exprs& x, Arg g, const Options& options) { return Exprs{leak(x[0], g, options)}; },
});

}  // namespace

Tensor neg(const Tensor& x, const Tensor& out) { return kNeg({x}, {}, out); }
Tensor abs(const Tensor& x, const Tensor& out) { return kAbs({x}, {}, out); }
Tensor floor(const Tensor& x, const Tensor& out) { return kFloor({x}, {}, out); }
Tensor ceil(const Tensor& x, const Tensor& out) { return kCeil({x}, {}, out); }
Tensor trunc(const Tensor& x, const Tensor& out) { return kTrunc({x}, {}, out); }
Tensor round(const Tensor& x, const Tensor& out) { return kRound({x}, {}, out); }
Tensor sign(const Tensor& x, const Tensor& out) { return kSign({x}, {}, out); }
Tensor rsqrt(const Tensor& x, const Tensor& out) { return kRsqrt({x}, {}, out); }
Tensor square(const Tensor& x, const Tensor& out) { return kSquare({x}, {}, out); }
Tensor sqrt(const Tensor& x, const Tensor& out) { return kSqrt({x}, {}, out); }
Tensor exp(const Tensor& x, const Tensor& out) { return kExp({x}, {}, out); }
Tensor log(const Tensor& x, const Tensor& out) { return kLog({x}, {}, out); }
Tensor erf(const Tensor& x, const Tensor& out) { return kErf({x}, {}, out); }
Tensor sin(const Tensor& x, const Tensor& out) { return kSin({x}, {}, out); }
Tensor cos(const Tensor& x, const Tensor& out) { return kCos({x}, {}, out); }
Tensor relu(const Tensor& x, const Tensor& out) { return kRelu({x}, {}, out); }
Tensor sigmoid(const Tensor& x, const Tensor& out) { return kSigmoid({x}, {}, out); }
Tensor tanh(const Tensor& x, const Tensor& out) { return kTanh({x}, {}, out); }
Tensor silu(const Tensor& x, const Tensor& out) { return kSilu({x}, {}, out); }
Tensor gelu(const Tensor& x, const Tensor& out) { return kGelu({x}, {}, out); }
Tensor gelu_tanh(const Tensor& x, const Tensor& out) { return kGelu({x}, {{"approximate", "tanh"}}, out); }
Tensor operator-(const Tensor& x) { return neg(x); }

Tensor leaky_relu(const Tensor& x, double negative_slope, const Tensor& out) {
  return kLeakyRelu({x}, {{"negative_slope", negative_slope}}, out);
}

}  // namespace tapeline
