"""Exact remainders, floor division and powers of integers, for a tensor's operators and for PyTorch's.

Importing it registers their formulas, so that is left until one is used.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import functional as F
from ._core import DType
from .custom_ops import fma, register_op
from .tensors import Tensor

Narrow = Callable[[Tensor, DType], Tensor]

# Any base but 0 and ±1 overflows from the 64th power on.
_EXPONENT_BITS = 6


def _are_whole(*operands: Any) -> bool:
    return all(
        not each.is_floating_point() if isinstance(each, Tensor) else np.asarray(each).dtype.kind in "biu"
        for each in operands
    )


def whole_for_integers(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Integers are computed in float64, which holds them up to 2^53, and `narrow` gives them the dtype of `a + b`."""

    def call(a: Any, b: Any, narrow: Narrow = Tensor.to) -> Tensor:
        if not _are_whole(a, b):
            return function(a, b)
        result = function(*(each.double() if isinstance(each, Tensor) else each for each in (a, b)))
        return narrow(F.round(result), F.add(a, b).dtype)

    return call


def with_sign_of(size: Any, sign: Any) -> Tensor:
    """As C's `copysign`, which tells -0 from 0."""
    return F.where(F.logical_or(sign < 0, 1 / sign < 0), -abs(size), abs(size))


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    # Each round takes off a multiple of b exactly, and the second serves quotients too large for the dtype.
    rest = a
    for _ in range(2):
        times = F.trunc(rest / b)
        rest = F.where(F.eq(times, 0), rest, fma(-times, b, rest))
    return F.where(F.sign(rest) * a < 0, rest + with_sign_of(b, a), rest)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = _fmod(a, b)
    return F.where(F.sign(rest) * b < 0, rest + b, rest)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    rest = _fmod(a, b)
    return F.where(F.eq(b, 0), a / b, F.round((a - rest) / b) - (F.sign(rest) * b < 0))


def _power_by_squaring(base: Tensor, exponent: Tensor) -> Tensor:
    # Repeated squaring is exact, where `pow` in float64 gives 15.999... for 2^4.
    result: Any = 1
    square, rest = base, exponent
    for _ in range(_EXPONENT_BITS):
        half = F.floor(rest / 2)
        result = F.where(rest > 2 * half, result * square, result)
        square, rest = square * square, half
    is_done = F.logical_and(F.eq(rest, 0), F.eq(exponent, F.floor(exponent)))
    # As for PyTorch's integers, a negative power of 0 is 0.
    return F.where(is_done, result, F.where(F.eq(base, 0), 0, F.pow(base, exponent)))


def _op(name: str, value: Callable[..., Tensor], derivative: Callable[..., Any] | None = None) -> Callable[..., Tensor]:
    return whole_for_integers(register_op(f"python::{name}", expression=value, derivative=derivative))


fmod = _op("fmod", _fmod, lambda a, b, g: (g, -g * F.trunc(a / b)))
remainder = _op("remainder", _remainder, lambda a, b, g: (g, -g * _floor_divide(a, b)))
floor_divide = _op("floor_divide", _floor_divide, lambda _a, _b, _g: (0, 0))
power_by_squaring = _op("power_by_squaring", _power_by_squaring)


def power(base: Any, exponent: Any, narrow: Narrow = Tensor.to) -> Tensor:
    """`pow`, which for two integers gives an integer."""
    return power_by_squaring(base, exponent, narrow) if _are_whole(base, exponent) else F.pow(base, exponent)
