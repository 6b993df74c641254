"""Arithmetic, comparisons, elementary functions and activations."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import tapeline as tl
from tapeline import Tensor, arithmetic
from tapeline.arithmetic import with_sign_of
from tapeline.registry import call

from .table import rule

Operand = Tensor | float


def formula(name: str, value: Callable[..., Any], derivative: Callable[..., Any]) -> Callable[..., Tensor]:
    """A new pointwise op, which rounds only its result. `derivative` takes the result's gradient after the inputs."""
    tl.register_op(f"aten::{name}", expression=value, derivative=derivative)
    return lambda *inputs: call(f"aten::{name}", *inputs)


def _named(name: str, *options: str) -> Callable[..., Tensor]:
    """The registered op of one input, with its options by position too."""
    return lambda x, *values, **named: call(name, x, out=None, **dict(zip(options, values, strict=False)), **named)


def _with_bools(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """To tapeline True is a whole number, which would make a bool tensor an integer one."""

    @wraps(function)
    def call(a: Operand, b: Operand, **options: Any) -> Tensor:
        if isinstance(a, Tensor) and isinstance(b, bool):
            b = tl.full([], b, device=a.device)
        return function(a, b, **options)

    return call


def narrowed(x: Tensor, dtype: tl.DType) -> Tensor:
    """Converts as PyTorch does, whose small integers wrap around where tapeline's saturate."""
    if dtype in _RANGES and x.dtype is not tl.DType.bool:
        values = _RANGES[dtype]
        x = arithmetic.remainder(x.long() - values.start, len(values)) + values.start
    return x.to(dtype)


def _whole_for_integers(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return partial(arithmetic.whole_for_integers(function), narrow=narrowed)


def _arithmetic(function: Callable[..., Tensor], a: Any, b: Any, alpha: float = 1) -> Tensor:
    result = (_with_bools(function) if isinstance(b, bool) else function)(a, b)
    if result.dtype not in _RANGES:
        return (
            result
            if alpha == 1
            else function(a, (b.to(result.dtype) if isinstance(b, Tensor) else b) * alpha).to(result.dtype)
        )
    a, b = (each.long() if isinstance(each, Tensor) else each for each in (a, b))
    return narrowed(function(a, b * alpha), result.dtype)


_RANGES = {tl.uint8: range(2**8), tl.int16: range(-(2**15), 2**15)}
_round = _named("round")
_with_values = formula("with_values", lambda _, new: new, lambda _old, _new, g: (g, 0))


def with_values(old: Tensor, new: Tensor) -> Tensor:
    """The values of `new`, whose gradient goes to `old`."""
    return _with_values(old, new.detach())


# Arithmetic.

for _name, _function in {"add": tl.add, "sub": tl.sub, "mul": tl.mul}.items():
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(_arithmetic, _function))
rule("rsub.Tensor rsub.Scalar", layout="like")(lambda a, b, alpha=1: _arithmetic(tl.sub, b, a, alpha))
rule("neg")(lambda x: _arithmetic(tl.sub, 0, x) if x.dtype in _RANGES else -x)
rule("div.Tensor div.Scalar")(lambda a, b: tl.div(a, b))
rule("reciprocal")(lambda x: 1 / x)
rule("lerp.Tensor lerp.Scalar")(lambda start, end, weight: tl.lerp(start, end, weight))
rule("where.self")(lambda condition, a, b: tl.where(condition, a, b))
rule("masked_fill.Scalar masked_fill.Tensor")(tl.masked_fill)


@rule("clamp clamp.Tensor clamp_min clamp_min.Tensor")
def clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    if isinstance(low, Tensor) or isinstance(high, Tensor) or not x.is_floating_point():
        x = x if low is None else _with_bools(tl.maximum)(x, low)
        return x if high is None else _with_bools(tl.minimum)(x, high)
    return _clamp(x, -math.inf if low is None else low, math.inf if high is None else high)


# At a bound that is a number, PyTorch's gradient is 0, and that of tapeline's own op 1.
_clamp = formula(
    "clamp",
    lambda x, low, high: tl.minimum(tl.maximum(x, low), high),
    lambda x, low, high, g: (tl.where((x > low) * (x < high), g, 0), 0, 0),
)
rule("clamp_max clamp_max.Tensor")(lambda x, high: clamp(x, None, high))


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or not base.is_floating_point():
        return arithmetic.power(base, exponent, narrowed)
    result: Tensor = tl.sqrt(base) if exponent == 0.5 else base**exponent
    return result


floor_divide = partial(arithmetic.floor_divide, narrow=narrowed)
rule("fmod.Tensor fmod.Scalar")(partial(arithmetic.fmod, narrow=narrowed))
rule("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(partial(arithmetic.remainder, narrow=narrowed))
rule("floor_divide floor_divide.Scalar", layout="like")(floor_divide)
rule("signbit")(lambda x: tl.logical_or(x < 0, 1 / x < 0))
rule("copysign.Tensor copysign.Scalar")(
    formula("copysign", with_sign_of, lambda a, b, g: (g * call("sign", a) * with_sign_of(1, b), 0))
)


@rule("div.Tensor_mode div.Scalar_mode")
def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        return _whole_for_integers(lambda a, b: call("trunc", a / b))(a, b)
    return floor_divide(a, b) if rounding_mode == "floor" else tl.div(a, b)


@rule("round.decimals")
def round_to(x: Tensor, decimals: int) -> Tensor:
    scale = float(10 ** abs(decimals))
    return _round(x * scale) / scale if decimals >= 0 else _round(x / scale) * scale


# Comparisons and bits.

for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(lambda name, a, b: call(name, a, b), _name))
for _name in ["minimum", "maximum", "logical_and", "logical_or"]:
    rule(_name)(partial(lambda name, a, b: call(name, a, b), _name))
rule("logical_xor")(lambda a, b: tl.ne(a.bool(), b.bool()))
rule("fmax")(lambda a, b: tl.where((a >= b) | tl.isnan(b), a, b))
rule("fmin")(lambda a, b: tl.where((a <= b) | tl.isnan(b), a, b))
rule("isnan")(tl.isnan)
rule("isinf")(lambda x: tl.eq(abs(x), math.inf))
rule("bitwise_not")(lambda x: ~x if x.dtype is tl.DType.bool else (255 if x.dtype is tl.uint8 else -1) - x)


def _bitwise(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def of_integers(a: Operand, b: Operand) -> Tensor:
        device = next(each.device for each in (a, b) if isinstance(each, Tensor))
        places = tl.tensor([2.0**bit for bit in range(53)] + [2.0**53], tl.float64, device)
        shifted = (tl.floor((each.unsqueeze(-1) if isinstance(each, Tensor) else each) / places) for each in (a, b))
        bits = combine(*(tl.ne(tl.floor(each / 2) * 2, each) for each in shifted))
        # In two's complement, the highest bit counts negatively.
        return tl.sum(bits * tl.where(places < 2.0**53, places, -places), -1)

    @_with_bools
    def call(a: Any, b: Any) -> Tensor:
        are_bools = all(isinstance(each, Tensor) and each.dtype is tl.DType.bool for each in (a, b))
        return combine(a, b) if are_bools else _whole_for_integers(of_integers)(a, b)

    return call


for _name, _combine in {"and": tl.logical_and, "or": tl.logical_or, "xor": tl.ne}.items():
    rule(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor")(_bitwise(_combine))


def _power_of_two(exponent: Operand) -> Operand:
    return arithmetic.power(2, exponent.long()).double() if isinstance(exponent, Tensor) else 2.0**exponent


for _side, _shift in {
    "left": lambda a, b: a * _power_of_two(b),
    "right": lambda a, b: tl.floor(a / _power_of_two(b)),
}.items():
    _names = [f"bitwise_{_side}_shift.{overload}" for overload in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")]
    _names += [f"__{_side[0]}shift__.{overload}" for overload in ("Tensor", "Scalar")]
    rule(" ".join(_names))(_whole_for_integers(_shift))

# Elementary functions.

_OF_ONE_INPUT = (
    "abs floor ceil trunc round sign sqrt rsqrt exp expm1 log log1p erf sin cos tanh isfinite logical_not "
    "relu sigmoid silu mish selu hardsigmoid hardswish gelu"
)
for _name in _OF_ONE_INPUT.split():
    rule(_name, layout="like")(_named(_name))
rule("sgn")(_named("sign"))


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    small, large = tl.minimum(abs(x), abs(y)), tl.maximum(abs(x), abs(y))
    slope = tl.where(tl.eq(small, large), large > 0, small / large)
    # The guess is off by 0.005 at most, and each of Newton's steps cubes that.
    angle = slope / (1 + 0.28 * slope * slope)
    for _ in range(2):
        sine, cosine = tl.sin(angle), tl.cos(angle)
        angle = angle - tl.fma(-slope, cosine, sine) / tl.fma(slope, sine, cosine)
    angle = tl.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return with_sign_of(tl.where(with_sign_of(1, x) < 0, math.pi - angle, angle), y)


def _atan2_derivative(y: Tensor, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    share = tl.where(tl.eq(x * x + y * y, 0), 0, g / (x * x + y * y))
    return share * x, -share * y


def _other_leg(x: Tensor) -> Tensor:
    return tl.sqrt((1 - x) * (1 + x))


def _cosh(x: Tensor) -> Tensor:
    half = tl.exp(abs(x) / 2)
    return half / 2 * half + tl.exp(-abs(x)) / 2


def _log_of_sum(x: Tensor, excess: Tensor) -> Tensor:
    """log(1 + excess), which for a large x is log(2 x)."""
    return tl.where(x > 1e9, tl.log(x) + _LOG_2, call("log1p", excess))


def _asinh(x: Tensor) -> Tensor:
    return with_sign_of(_log_of_sum(abs(x), abs(x) + x * x / (1 + tl.sqrt(1 + x * x))), x)


_LOG_2, _LOG_10 = 0.6931471805599453, 2.302585092994046


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    small, large = tl.minimum(abs(a), abs(b)), tl.maximum(abs(a), abs(b))
    return large * tl.sqrt(1 + tl.square(tl.where(tl.eq(small, large), 1, small / large)))


rule("hypot")(formula("hypot", _hypot, lambda a, b, g: (g * a / _hypot(a, b), g * b / _hypot(a, b))))
rule("atan2")(formula("atan2", _atan2, _atan2_derivative))
for _name, (_value, _derivative) in {
    "tan": (lambda x: tl.sin(x) / tl.cos(x), lambda x, g: g / tl.square(tl.cos(x))),
    "asin": (lambda x: _atan2(x, _other_leg(x)), lambda x, g: g / _other_leg(x)),
    "acos": (lambda x: _atan2(_other_leg(x), x), lambda x, g: -g / _other_leg(x)),
    "atan": (lambda x: _atan2(x, tl.ge(abs(x), 0)), lambda x, g: g / (1 + x * x)),
    "sinh": (lambda x: tl.tanh(x) * _cosh(x), lambda x, g: g * _cosh(x)),
    "cosh": (_cosh, lambda x, g: g * tl.tanh(x) * _cosh(x)),
    "asinh": (_asinh, lambda x, g: g / tl.sqrt(1 + x * x)),
    "acosh": (lambda x: _log_of_sum(x, x - 1 + tl.sqrt(x - 1) * tl.sqrt(x + 1)), lambda x, g: g / tl.sqrt(x * x - 1)),
    "atanh": (lambda x: (call("log1p", x) - call("log1p", -x)) / 2, lambda x, g: g / (1 - x * x)),
    "exp2": (lambda x: 2**x, lambda x, g: g * 2**x * _LOG_2),
}.items():
    rule(_name)(formula(_name, _value, _derivative))


def _logarithm(log_of_base: float, x: Tensor) -> Tensor:
    """In float64, so that a power of the base gives a whole number."""
    return (tl.log(x.double()) / log_of_base).to(x.dtype if x.is_floating_point() else tl.float32)


rule("log2")(partial(_logarithm, _LOG_2))
rule("log10")(partial(_logarithm, _LOG_10))
rule("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other")(
    formula(
        "xlogy",
        lambda x, y: tl.where(tl.logical_and(tl.eq(x, 0), tl.eq(y, y)), 0, x * tl.log(y)),
        lambda x, y, g: (tl.where(tl.logical_and(tl.eq(x, 0), y <= 0), 0, g * tl.log(y)), g * x / y),
    )
)

# Activations with options.


@rule("hardtanh", layout="like")
def hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return call("hardtanh", x, min_val=low, max_val=high) if x.is_floating_point() else tl.clamp(x, int(low), int(high))


rule("leaky_relu", layout="like")(_named("leaky_relu", "negative_slope"))
rule("elu", layout="like")(_named("elu", "alpha", "scale", "input_scale"))
rule("celu", layout="like")(_named("celu", "alpha"))
rule("softplus", layout="like")(_named("softplus", "beta", "threshold"))
rule("relu6", layout="like")(lambda x: hardtanh(x, 0, 6))
rule("log_sigmoid", layout="like")(_named("logsigmoid"))
rule("prelu", layout="like")(lambda x, weight: call("prelu", x, weight.flatten()))
