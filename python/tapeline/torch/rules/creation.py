"""New tensors, copies, random numbers, and reads of values."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import tapeline as tl
from tapeline import DType, Tensor, _core
from tapeline.arithmetic import power_by_squaring

from ..crossing import dtype_of
from .indexing import sort
from .pointwise import Operand, formula, narrowed
from .table import rule, values_of

Shape = Sequence[int]


def _floating(dtype: DType | None) -> DType:
    return dtype or dtype_of(torch.get_default_dtype())


def _dtype_for(*numbers: float) -> DType:
    if all(isinstance(each, int) for each in numbers):
        return DType.bool if isinstance(numbers[0], bool) else tl.int64
    return _floating(None)


@rule("full")
def full(shape: Shape, value: float, dtype: DType | None = None, device: str = "cpu") -> Tensor:
    return tl.full(shape, value, dtype or _dtype_for(value), device)


@rule("full_like fill.Scalar", layout="like")
def full_like(x: Tensor, value: float, dtype: DType | None = None) -> Tensor:
    return tl.full(x.shape, value, dtype or x.dtype, x.device)


@rule("new_full")
def new_full(x: Tensor, shape: Shape, value: float, dtype: DType | None = None) -> Tensor:
    return tl.full(shape, value, dtype or x.dtype, x.device)


def _register_filled(name: str, value: float) -> None:
    plain = "empty.memory_format" if name == "empty" else name
    rule(plain)(lambda shape, dtype=None, device="cpu": full(shape, value, _floating(dtype), device))
    rule(f"{name}_like", layout="like")(lambda x, dtype=None: full_like(x, value, dtype))
    rule(f"new_{name}")(lambda x, shape, dtype=None: new_full(x, shape, value, dtype))


for _name, _value in {"zeros": 0, "empty": 0, "ones": 1}.items():
    _register_filled(_name, _value)
rule("scalar_tensor")(lambda value, dtype=None, device="cpu": full([], value, _floating(dtype), device))
rule("empty_strided empty_permuted")(
    lambda shape, _, dtype=None, device="cpu": full(shape, 0, _floating(dtype), device)
)
rule("zero", layout="like")(lambda x: full_like(x, 0))


def counting(count: int, device: str, dtype: DType = tl.int64) -> Tensor:
    """0, 1, ..., count - 1, in the form that an export can follow."""
    return _core.arange(count, dtype, device)


@rule("arange.start arange.start_step")
def arange(start: float, end: float, step: float = 1, dtype: DType | None = None, device: str = "cpu") -> Tensor:
    count, dtype = math.ceil((end - start) / step), dtype or _dtype_for(start, end, step)
    # For an integer result, PyTorch drops the arguments' fractions first.
    if dtype not in tl.dtypes.FLOATING or all(float(each).is_integer() for each in (start, step)):
        return (counting(count, device) * int(step) + int(start)).to(dtype)
    return (counting(count, device, tl.float64) * step + start).to(dtype)


rule("arange")(lambda end, dtype=None, device="cpu": arange(0, end, 1, dtype, device))


def _number(value: Operand) -> float:
    return values_of(value).item() if isinstance(value, Tensor) else value


_steps_from = formula("steps_from", lambda start, count, step: tl.fma(count, step, start), lambda *_: (0, 0, 0))


def _between_whole_ends(start: Operand, end: Operand, steps: int, device: str) -> Tensor:
    """In float64, with PyTorch's roundings, which decide where the fractions are cut: each half counts from its end."""
    first, last, index = int(_number(start)), int(_number(end)), counting(steps, device, tl.float64)
    step = (last - first) / max(steps - 1, 1)
    halves = _steps_from(first, index, step), _steps_from(last, index - (steps - 1), step)
    return tl.where(index < max(steps // 2, 1), *halves)


@rule("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor")
def logspace(
    start: Operand, end: Operand, steps: int, base: float = 10, dtype: DType | None = None, device: str = "cpu"
) -> Any:
    if _floating(dtype) in tl.dtypes.FLOATING:
        return NotImplemented
    return power_by_squaring(base, _between_whole_ends(start, end, steps, device)).to(dtype=dtype)


@rule("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def linspace(start: Operand, end: Operand, steps: int, dtype: DType | None = None, device: str = "cpu") -> Any:
    if _floating(dtype) not in tl.dtypes.FLOATING:
        return _between_whole_ends(start, end, steps, device).to(dtype=dtype)
    if isinstance(start, Tensor) or isinstance(end, Tensor):
        return NotImplemented
    wide = tl.float64 if _floating(dtype) is tl.float64 else tl.float32
    return tl.lerp(start, end, counting(steps, device, wide) / max(steps - 1, 1)).to(_floating(dtype))


# Copies. How they lie in tapeline's memory is its own choice.

rule("clone lift_fresh_copy", layout="like")(lambda x: x.clone())


@rule("_to_copy prims::convert_element_type", layout="like")
def converted(x: Tensor, dtype: DType | None = None) -> Tensor:
    return x.clone() if dtype is None or dtype is x.dtype else narrowed(x, dtype)


@rule("copy fill.Tensor", layout="like")
def copy(x: Tensor, source: Tensor | float, _non_blocking: bool = False) -> Tensor:
    return converted(source.expand(x.shape), x.dtype) if isinstance(source, Tensor) else full_like(x, source)


# Random numbers come from tapeline's stream.

for _name, _draw in {"rand": tl.rand, "randn": tl.randn}.items():
    rule(_name)(lambda shape, dtype=None, device="cpu", draw=_draw: draw(shape, dtype=_floating(dtype), device=device))
    rule(f"{_name}_like", layout="like")(
        lambda x, dtype=None, draw=_draw: draw(x.shape, dtype=dtype or x.dtype, device=x.device)
    )


@rule("uniform", layout="like")
def uniform(x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    return tl.rand_like(x) * (high - low) + low


@rule("normal_ normal_functional", layout="like")
def normal_like(x: Tensor, mean: Any = 0, std: Any = 1) -> Tensor:
    result: Tensor = tl.randn_like(x) * std + mean
    return result


@rule("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def normal(mean: Any, std: Any = 1) -> Tensor:
    return normal_like(mean + std, mean, std).detach()


@rule("normal.float_float")
def normal_of_shape(mean: float, std: float, shape: Shape, dtype: DType | None = None, device: str = "cpu") -> Tensor:
    return tl.randn(shape, dtype=_floating(dtype), device=device) * std + mean


@rule("bernoulli.p bernoulli.Tensor bernoulli_.float bernoulli_.Tensor", layout="like")
def bernoulli(x: Tensor, probability: Tensor | float = 0.5) -> Tensor:
    return (tl.rand(x.shape, device=x.device) < probability).to(x.dtype)


@rule("randint.low")
def randint(low: int, high: int, shape: Shape, dtype: DType | None = None, device: str = "cpu") -> Tensor:
    return tl.randint(low, high, shape, dtype or tl.int64, device)


@rule("randint_like.low_dtype")
def randint_like(x: Tensor, low: int, high: int, dtype: DType | None = None) -> Tensor:
    return randint(low, high, x.shape, dtype or x.dtype, x.device)


rule("bernoulli", layout="like")(lambda x: bernoulli(x, x))
rule("randint")(lambda high, shape, dtype=None, device="cpu": randint(0, high, shape, dtype, device))
rule("randint_like")(lambda x, high, dtype=None: randint_like(x, 0, high, dtype))
rule("randperm")(lambda n, dtype=None, device="cpu": sort(randint(0, 2**32, [n], None, device))[1].to(dtype=dtype))

# Reads.

rule("item _local_scalar_dense")(lambda x: values_of(x).item())
rule("equal")(lambda a, b: a.shape == b.shape and bool(values_of(tl.all(a == b))))
rule("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")(lambda *_, **__: None)


@rule("_assert_async _assert_async.msg _assert_scalar")
def require(condition: Tensor | bool, message: str = "an assertion failed") -> None:
    if not condition:
        raise RuntimeError(message)
