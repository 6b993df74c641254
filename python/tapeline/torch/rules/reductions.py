"""Sums, extremes, statistics and norms along dimensions."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import tapeline as tl
from tapeline import DType, Tensor, _core
from tapeline.registry import call

from .indexing import along, gather, ranked, sort
from .pointwise import formula, power
from .table import rule

Dims = Sequence[int] | None


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (tl.float16, tl.bfloat16) else x


@rule("sum sum.dim_IntList")
def total(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return tl.sum(x.to(dtype=dtype), dims, keepdim).to(dtype=dtype)


rule("mean mean.dim")(lambda x, dims=None, keepdim=False, dtype=None: tl.mean(x.to(dtype=dtype), dims, keepdim))
rule("amax max")(lambda x, dims=None, keepdim=False: tl.amax(x, dims, keepdim))
rule("amin min")(lambda x, dims=None, keepdim=False: tl.amin(x, dims, keepdim))
rule("argmax")(lambda x, dim=None, keepdim=False: tl.argmax(x, dim, keepdim))
rule("argmin")(lambda x, dim=None, keepdim=False: tl.argmin(x, dim, keepdim))
rule("softmax.int")(lambda x, dim, dtype=None: tl.softmax(x.to(dtype=dtype), dim))
rule("log_softmax.int")(lambda x, dim, dtype=None: tl.log_softmax(x.to(dtype=dtype), dim))
rule("_softmax")(lambda x, dim, widens: tl.softmax(x.float() if widens else x, dim))
rule("_log_softmax")(lambda x, dim, widens: tl.log_softmax(x.float() if widens else x, dim))


def _truth(test: Callable[..., Tensor], x: Tensor, dims: int | Dims = None, keepdim: bool = False) -> Tensor:
    result = x != 0 if dims == [] else test(x, dims, keepdim)
    return result.to(tl.uint8) if x.dtype is tl.uint8 else result


rule("any any.dim any.dims")(partial(_truth, tl.any))
rule("all all.dim all.dims")(partial(_truth, tl.all))


def _chosen(x: Tensor, dim: int, keepdim: bool, indices: Tensor) -> list[Tensor]:
    return [each if keepdim else each.squeeze(dim) for each in (gather(x, dim, indices), indices)]


rule("max.dim")(lambda x, dim, keepdim=False: _chosen(x, dim, keepdim, tl.argmax(x, dim, True)))
rule("min.dim")(lambda x, dim, keepdim=False: _chosen(x, dim, keepdim, tl.argmin(x, dim, True)))


@rule("kthvalue")
def kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    order = sort(x.detach(), dim)[1]
    return _chosen(x, dim, keepdim, order.narrow(dim, k - 1, 1) if x.ndim else order)


@rule("median.dim")
def median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    middle = kth_value(x, (ranked(x).shape[dim] + 1) // 2, dim, True)[1]
    return _chosen(x, dim, keepdim, tl.where(tl.any(tl.isnan(x), dim, True), tl.argmax(x, dim, True), middle))


@rule("median")
def median_of_all(x: Tensor) -> Tensor:
    middle = median(x.detach().flatten(), 0)[0]
    # Equal values share the gradient.
    return tl.amax(tl.where((x == middle) | tl.isnan(x), x, -math.inf)) if x.is_floating_point() else middle


# Running results.


@rule("cumsum")
def cumsum(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return tl.cumsum(ranked(x).to(dtype=dtype), dim).reshape(x.shape).to(dtype=dtype)


def _scan(combine: Callable[..., Sequence[Tensor]], parts: Sequence[Tensor], dim: int) -> Sequence[Tensor]:
    """Hillis and Steele's: each round combines an entry with the one that is twice as far back as in the last."""
    length, distance = parts[0].shape[dim], 1
    while distance < length:
        earlier, later = ([x.narrow(dim, start, length - distance) for x in parts] for start in (0, distance))
        combined = combine(*earlier, *later)
        parts = [tl.cat([x.narrow(dim, 0, distance), rest], dim) for x, rest in zip(parts, combined, strict=True)]
        distance *= 2
    return parts


def _product_dtype(x: Tensor, dtype: DType | None) -> DType:
    return dtype or (x.dtype if x.is_floating_point() else tl.int64)


@rule("cumprod")
def cumprod(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    dtype = _product_dtype(x, dtype)
    return _scan(lambda a, b: [a * b], [_widened(ranked(x).to(dtype))], dim)[0].reshape(x.shape).to(dtype).clone()


@rule("prod prod.dim_int")
def product(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    dtype = _product_dtype(x, dtype)
    axis = dim or 0
    rest = _widened((x.flatten() if dim is None else ranked(x)).to(dtype)).movedim(axis, -1)
    while rest.shape[-1] != 1:
        half = max((rest.shape[-1] + 1) // 2, 1)
        rest = tl.pad(rest, [0, 2 * half - rest.shape[-1]], value=1)
        rest = rest.narrow(-1, 0, half) * rest.narrow(-1, half, half)
    return (rest.movedim(-1, axis) if keepdim and x.ndim else rest.squeeze(-1)).to(dtype).clone()


def _running_extreme(is_ahead: Callable[..., Tensor], x: Tensor, dim: int) -> list[Tensor]:
    def combine(a: Tensor, at: Tensor, b: Tensor, bt: Tensor) -> list[Tensor]:
        later = is_ahead(b, a) | tl.isnan(b)
        return [tl.where(later, b, a), tl.where(later, bt, at)]

    values = ranked(x).detach()
    positions = along(_core.arange(values.shape[dim], tl.int64, x.device), dim, values.ndim).expand(values.shape)
    return _chosen(x, dim, True, _scan(combine, [values, positions], dim)[1].reshape(x.shape))


rule("cummax")(partial(_running_extreme, tl.ge))
rule("cummin")(partial(_running_extreme, tl.le))

# Spreads and norms. At zero, their gradients are zero.

_root = formula("root", lambda x: tl.sqrt(x), lambda x, g: tl.where(tl.eq(x, 0), 0, g / (2 * tl.sqrt(x))))


def _power_of_size(size: Tensor, exponent: float) -> Tensor:
    return tl.where(size == 0, power(size.detach(), exponent), power(tl.where(size == 0, 1, size), exponent))


@rule("var.correction")
def variance(x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return call(
        "var", x, dims=list(dims or ()), correction=1 if correction is None else correction, keepdim=float(keepdim)
    )


@rule("std.correction")
def spread(x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return _root(variance(_widened(x), dims, correction, keepdim)).to(x.dtype)


def _with_mean(
    first: Callable[..., Tensor], x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> list[Tensor]:
    return [first(x, dims, correction, keepdim), tl.mean(x, dims, keepdim)]


rule("var_mean.correction")(partial(_with_mean, variance))
rule("std_mean.correction")(partial(_with_mean, spread))


@rule("linalg_vector_norm")
def norm(x: Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    size = abs(_widened(x.to(dtype=dtype)))
    if order in (math.inf, -math.inf):
        result = (tl.amax if order > 0 else tl.amin)(size, dims, keepdim)
    elif order in (0, 1):
        result = tl.sum(size if order else call("sign", size), dims, keepdim)
    elif order == 2:
        result = _root(tl.sum(tl.square(size), dims, keepdim))
    else:
        result = _power_of_size(tl.sum(_power_of_size(size, order), dims, keepdim), 1 / order)
    return result.to(dtype or x.dtype)


@rule("_cdist_forward")
def distances(a: Tensor, b: Tensor, order: float, _mode: int | None = None) -> Tensor:
    return norm(a.unsqueeze(-2) - b.unsqueeze(-3), order if a.shape[-1] else 1, [-1])


@rule("_pdist_forward")
def distances_within(x: Tensor, order: float = 2) -> Tensor:
    rows, columns = (tl.tensor(each, device=x.device) for each in np.triu_indices(x.shape[0], 1))
    return norm(tl.index_select(x, 0, rows) - tl.index_select(x, 0, columns), order if x.shape[1] else 1, [1])
