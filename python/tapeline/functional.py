"""The built-in ops as functions. Names are those of the C++ API, and arguments and values follow PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from . import _core, tensors
from .errors import Error
from .registry import Operand, call, call_all

if TYPE_CHECKING:
    from .tensors import Tensor

Sizes: TypeAlias = int | Sequence[int]

IGNORE_INDEX = -100


def as_list(sizes: Sizes | None) -> list[int]:
    """One whole number, several or none, as a list."""
    if sizes is None:
        return []
    if type(sizes) is list or type(sizes) is tuple:  # The general test below is slow.
        return list(map(operator.index, sizes))
    is_several = isinstance(sizes, Iterable) and getattr(sizes, "ndim", 1) > 0
    given: Any = sizes
    return [operator.index(size) for size in (given if is_several else [given])]


# Pointwise ops broadcast, and keep their inputs' memory format. An `out` of the result's shape keeps its storage.


def add(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """a + b."""
    return call("add", a, b, out=out)


def sub(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """a - b."""
    return call("sub", a, b, out=out)


def mul(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """a * b."""
    return call("mul", a, b, out=out)


def div(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """a / b, which is floating-point also for integers."""
    return call("div", a, b, out=out)


def minimum(a: Operand, b: Operand, out: Tensor | None = None) -> Tensor:
    """The smaller of each pair of elements, or NaN if either is."""
    return call("minimum", a, b, out=out)


def maximum(a: Operand, b: Operand, out: Tensor | None = None) -> Tensor:
    """The larger of each pair of elements, or NaN if either is."""
    return call("maximum", a, b, out=out)


def eq(a: Operand, b: Operand, out: Tensor | None = None) -> Tensor:
    """Where a == b."""
    return call("eq", a, b, out=out)


def ne(a: Operand, b: Operand, out: Tensor | None = None) -> Tensor:
    """Where a != b."""
    return call("ne", a, b, out=out)


def lt(a: Operand, b: Operand, out: Tensor | None = None) -> Tensor:
    """Where a < b."""
    return call("lt", a, b, out=out)


def le(a: Operand, b: Operand, out: Tensor | None = None) -> Tensor:
    """Where a <= b."""
    return call("le", a, b, out=out)


def gt(a: Operand, b: Operand, out: Tensor | None = None) -> Tensor:
    """Where a > b."""
    return call("gt", a, b, out=out)


def ge(a: Operand, b: Operand, out: Tensor | None = None) -> Tensor:
    """Where a >= b."""
    return call("ge", a, b, out=out)


def logical_and(a: Operand, b: Operand, out: Tensor | None = None) -> Tensor:
    """Where neither is 0."""
    return call("logical_and", a, b, out=out)


def logical_or(a: Operand, b: Operand, out: Tensor | None = None) -> Tensor:
    """Where either is not 0."""
    return call("logical_or", a, b, out=out)


def pow(base: Operand, exponent: Operand, out: Tensor | None = None) -> Tensor:
    """base to the power of exponent, which is floating-point also for integers."""
    return call("pow", base, exponent, out=out)


def lerp(start: Operand, end: Operand, weight: Operand, out: Tensor | None = None) -> Tensor:
    """start + weight * (end - start), exact at both ends."""
    return call("lerp", start, end, weight, out=out)


def neg(x: Tensor, out: Tensor | None = None) -> Tensor:
    """-x."""
    return call("neg", x, out=out)


def abs(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The absolute value."""
    return call("abs", x, out=out)


def floor(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The largest whole number that is not above x."""
    return call("floor", x, out=out)


def square(x: Tensor, out: Tensor | None = None) -> Tensor:
    """x * x."""
    return call("square", x, out=out)


def sqrt(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The square root."""
    return call("sqrt", x, out=out)


def exp(x: Tensor, out: Tensor | None = None) -> Tensor:
    """e to the power of x."""
    return call("exp", x, out=out)


def log(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The natural logarithm."""
    return call("log", x, out=out)


def erf(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The error function."""
    return call("erf", x, out=out)


def sin(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The sine of x, in radians."""
    return call("sin", x, out=out)


def cos(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The cosine of x, in radians."""
    return call("cos", x, out=out)


def isfinite(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Where x is neither infinite nor NaN."""
    return call("isfinite", x, out=out)


def logical_not(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Where x is 0."""
    return call("logical_not", x, out=out)


def relu(x: Tensor, out: Tensor | None = None) -> Tensor:
    """max(x, 0)."""
    return call("relu", x, out=out)


def sigmoid(x: Tensor, out: Tensor | None = None) -> Tensor:
    """1 / (1 + exp(-x))."""
    return call("sigmoid", x, out=out)


def tanh(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent."""
    return call("tanh", x, out=out)


def silu(x: Tensor, out: Tensor | None = None) -> Tensor:
    """x * sigmoid(x)."""
    return call("silu", x, out=out)


def gelu(x: Tensor, out: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """x times the normal distribution's cumulative probability at x. `approximate` may be "tanh"."""
    return call("gelu", x, out=out, approximate=approximate)


def elu(x: Tensor, alpha: float = 1) -> Tensor:
    """x where it is positive, and else alpha * (exp(x) - 1)."""
    return call("elu", x, alpha=alpha, scale=1, input_scale=1)


def celu(x: Tensor, alpha: float = 1) -> Tensor:
    """x where it is positive, and else alpha * (exp(x / alpha) - 1)."""
    return call("celu", x, alpha=alpha)


def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """log(1 + exp(beta * x)) / beta, or x where beta * x is above the threshold."""
    return call("softplus", x, beta=beta, threshold=threshold)


def hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    """As `clamp`, with no gradient at the bounds."""
    return call("hardtanh", x, min_val=min_val, max_val=max_val)


def leaky_relu(x: Tensor, negative_slope: float = 0.01, out: Tensor | None = None) -> Tensor:
    """x where it is positive, and else x * negative_slope."""
    return call("leaky_relu", x, out=out, negative_slope=negative_slope)


def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None, out: Tensor | None = None) -> Tensor:
    """x, held between two bounds, of which one may be left out."""
    if min is None and max is None:
        raise TypeError("clamp: it needs `min` or `max`")
    end = float("inf") if x.is_floating_point() else 2**63 - 1
    return call("clamp", x, -end if min is None else min, end if max is None else max, out=out)


def where(condition: Tensor, if_true: Operand, if_false: Operand, out: Tensor | None = None) -> Tensor:
    """Chooses each element by whether the condition's is not 0."""
    return call("where", condition._as_condition(), if_true, if_false, out=out)


def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """x, with `value` where the mask is true."""
    return where(mask, value, x).to(x.dtype)


def isnan(x: Tensor) -> Tensor:
    """Where x is NaN."""
    return ne(x, x)


def ceil(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The smallest whole number that is not below x."""
    return call("ceil", x, out=out)


def trunc(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The whole number towards 0."""
    return call("trunc", x, out=out)


def round(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The nearest whole number, which for a half is the even one."""
    return call("round", x, out=out)


def sign(x: Tensor, out: Tensor | None = None) -> Tensor:
    """1 where x is positive, -1 where it is negative, and else 0."""
    return call("sign", x, out=out)


def rsqrt(x: Tensor, out: Tensor | None = None) -> Tensor:
    """1 / sqrt(x)."""
    return call("rsqrt", x, out=out)


def expm1(x: Tensor, out: Tensor | None = None) -> Tensor:
    """exp(x) - 1, accurate also near 0."""
    return call("expm1", x, out=out)


def log1p(x: Tensor, out: Tensor | None = None) -> Tensor:
    """log(1 + x), accurate also near 0."""
    return call("log1p", x, out=out)


# Reductions. Without `dim`, which the C++ API calls `dims`, they take all dimensions.


def _reduce(name: str, x: Tensor, dim: Sizes | None, dims: Sizes | None, keepdim: bool, **options: float) -> Tensor:
    return call(name, x, dims=as_list(dims if dim is None else dim), keepdim=float(keepdim), out=None, **options)


def sum(x: Tensor, dim: Sizes | None = None, keepdim: bool = False, *, dims: Sizes | None = None) -> Tensor:
    """Adds elements up, in an order that no machine or thread count changes. Integers give int64."""
    return _reduce("sum", x, dim, dims, keepdim)


def mean(x: Tensor, dim: Sizes | None = None, keepdim: bool = False, *, dims: Sizes | None = None) -> Tensor:
    """The mean of floating-point elements."""
    return _reduce("mean", x, dim, dims, keepdim)


def amax(x: Tensor, dim: Sizes | None = None, keepdim: bool = False, *, dims: Sizes | None = None) -> Tensor:
    """The largest elements. Equal ones share the gradient."""
    return _reduce("amax", x, dim, dims, keepdim)


def amin(x: Tensor, dim: Sizes | None = None, keepdim: bool = False, *, dims: Sizes | None = None) -> Tensor:
    """The smallest elements. Equal ones share the gradient."""
    return _reduce("amin", x, dim, dims, keepdim)


def var(
    x: Tensor, dim: Sizes | None = None, *, correction: int = 1, keepdim: bool = False, dims: Sizes | None = None
) -> Tensor:
    """The variance, whose divisor is the number of elements less `correction`."""
    if isinstance(dim, bool):
        raise TypeError("var and std take `correction=0` or `correction=1` in place of PyTorch's `unbiased`")
    return _reduce("var", x, dim, dims, keepdim, correction=correction)


def std(x: Tensor, dim: Sizes | None = None, *, correction: int = 1, keepdim: bool = False) -> Tensor:
    """The root of `var`. Where it is 0, so is its gradient."""
    variance = var(x, dim, correction=correction, keepdim=keepdim)
    is_flat = eq(variance, 0)
    return where(is_flat, 0, sqrt(where(is_flat, 1, variance)))


def any(x: Tensor, dim: Sizes | None = None, keepdim: bool = False) -> Tensor:
    """Whether any element is not 0."""
    return gt(sum(ne(x, 0), dim, keepdim), 0)


def all(x: Tensor, dim: Sizes | None = None, keepdim: bool = False) -> Tensor:
    """Whether no element is 0."""
    return eq(sum(eq(x, 0), dim, keepdim), 0)


def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first of equal maxima, as int64. Without `dim`, it counts in the flattened tensor."""
    if dim is None:
        return call("argmax", x.flatten(), dim=0).reshape([1] * x.ndim if keepdim else [])
    return call("argmax", x, dim=dim, keepdim=float(keepdim))


def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """As `argmax`, of the minima."""
    return argmax(neg(x.detach() if x.is_floating_point() else x.double()), dim, keepdim)


class Extremes(NamedTuple):
    """What `max` and `min` give along a dimension, and `sort`, `topk` and the max pools."""

    values: Tensor
    indices: Tensor


def _extremes(x: Tensor, indices: Tensor, dim: int, keepdim: bool) -> Extremes:
    values = gather(x, dim, indices)
    return Extremes(values, indices) if keepdim else Extremes(values.squeeze(dim), indices.squeeze(dim))


def max(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest element; along a dimension, the `values` and their `indices`; or with a tensor, `maximum`."""
    if dim is not None and not isinstance(dim, tensors.Tensor):
        return _extremes(x, argmax(x, dim, True), dim, keepdim)
    return amax(x) if dim is None else maximum(x, dim)


def min(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The smallest element; along a dimension, the `values` and their `indices`; or with a tensor, `minimum`."""
    if dim is not None and not isinstance(dim, tensors.Tensor):
        return _extremes(x, argmin(x, dim, True), dim, keepdim)
    return amin(x) if dim is None else minimum(x, dim)


def softmax(x: Tensor, dim: int) -> Tensor:
    """exp(x), divided by its sum along a dimension."""
    return call("softmax", x, dim=dim)


def log_softmax(x: Tensor, dim: int) -> Tensor:
    """The logarithm of `softmax`, without its overflow."""
    return call("log_softmax", x, dim=dim)


def cumsum(x: Tensor, dim: int) -> Tensor:
    """The running sum along a dimension, added in order and in float64. Integers give int64."""
    return call("cumsum", x, dim=dim)


def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Extremes:
    """The values in order along a dimension. It is always stable, and takes NaN for the largest."""
    return Extremes(*call_all("sort", [x], {"dim": dim, "descending": float(descending)}))


def argsort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices of `sort`."""
    return call("argsort", x, dim=dim, descending=float(descending))


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
    """The k largest or smallest values along a dimension, always in order."""
    return Extremes(*call_all("topk", [x], {"k": k, "dim": dim, "largest": float(largest)}))


# Indexing, joining and padding.


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """For dim 1: result[i][j] = x[i][index[i][j]]."""
    return call("gather", x, index, dim=dim)


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The entries of one dimension that a vector of indices names."""
    return call("index_select", x, index, dim=dim)


def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy of x, where for dim 1: result[i][index[i][j]] += source[i][j]."""
    return call("scatter_add", x, index, source, dim=dim)


def scatter(x: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    """As `scatter_add`, with = for +=. Where places repeat, the last wins."""
    return call(
        "scatter", x, index, x._like(source).expand(index.shape) if isinstance(source, int | float) else source, dim=dim
    )


def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of x, with the values put in or added at x[indices]. None stands for `:`."""
    return call("index_put", x, values, *indices, accumulate=float(accumulate))


def nonzero(x: Tensor) -> Tensor:
    """The indices of the elements that are not 0, as int64 [count, x.ndim]. It reads the values."""
    return call("nonzero", x)


def embedding(indices: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The weight's rows, as [..., features]. The row `padding_idx` gets no gradient."""
    return call("embedding", indices, weight, padding_idx=as_list(padding_idx))


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """Float32 [..., classes]. The ignored label, -100, gives zeros, and any other that is no class gives NaN."""
    return call("one_hot", labels, classes=classes)


def cat(parts: Iterable[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along one of their dimensions."""
    return call("cat", *parts, dim=dim)


def stack(parts: Iterable[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along a new dimension."""
    return cat([each.unsqueeze(dim) for each in parts], dim)


def split(x: Tensor, sizes: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    """Cuts a dimension into views of these sizes, or of one size with a shorter last part."""
    # A last 0 tells a list of one size from a size for all parts.
    is_list = isinstance(sizes, Sequence)
    parts = call_all("split", [x], {"sizes": as_list(sizes) + [0] * is_list, "dim": dim})
    return tuple(map(x._viewed, parts[:-1] if is_list else parts))


def chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cuts a dimension into at most so many views of one size."""
    return tuple(map(x._viewed, call_all("chunk", [x], {"chunks": chunks, "dim": dim})))


def roll(x: Tensor, shifts: Sizes, dims: Sizes | None = None) -> Tensor:
    """Shifts elements round along these dimensions, or else in row-major order."""
    return call("roll", x, shifts=as_list(shifts), dims=as_list(dims))


def pad(x: Tensor, amounts: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    """Pads by (before, after) pairs from the last dimension backwards. `mode` is constant, reflect or replicate."""
    return call("pad", x, amounts=as_list(amounts), mode=mode, value=value)


def flip(x: Tensor, dims: Sizes, *more: int) -> Tensor:
    """A copy that is mirrored along these dimensions."""
    return call("flip", x, dims=[*as_list(dims), *more])


def pixel_shuffle(x: Tensor, factor: int, spatial_dims: int = 2) -> Tensor:
    """From [..., C * factor^2, H, W] to [..., C, H * factor, W * factor], and likewise in 1 or 3 dimensions."""
    return call("pixel_shuffle", x, factor=factor, spatial_dims=spatial_dims)


# Products. Convolutions, pooling and resizing take [N, C, ...] with 1 to 3 spatial dimensions, and for each setting one
# value for all of these or one for each.


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product, whose leading dimensions broadcast."""
    return call("matmul", a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    return call("linear", x, weight, bias)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Sums of products in Einstein's notation, as "bij,bjk->bik". It multiplies from left to right."""
    return call("einsum", *operands, equation=equation)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(query @ key.T * scale) @ value. A bool `mask` says which pairs count, and another adds to scores."""
    options: dict[str, Any] = {
        "dropout": dropout,
        "is_causal": float(is_causal),
        "scale": [] if scale is None else [scale],
    }
    return call("scaled_dot_product_attention", query, key, value, mask, **options)


def _lists(**options: Sizes | None) -> dict[str, Any]:
    return {name: as_list(sizes) for name, sizes in options.items()}


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves with a weight of [out, in / groups, ...]. The result is channels-last."""
    return call("conv", x, weight, bias, groups=groups, **_lists(stride=stride, padding=padding, dilation=dilation))


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transposed convolution, with a weight of [in, out / groups, ...]."""
    lists = _lists(stride=stride, padding=padding, dilation=dilation, output_padding=output_padding)
    return call("conv_transpose", x, weight, bias, groups=groups, **lists)


def max_pool(
    x: Tensor,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window, and on request its pixel's index. The stride is by default the window's size."""
    options = _lists(window=window, stride=stride, padding=padding, dilation=dilation) | {"ceil_mode": float(ceil_mode)}
    results = call_all("max_pool_with_indices" if return_indices else "max_pool", [x], options)
    return Extremes(*results) if return_indices else results[0]


def max_pool_with_indices(x: Tensor, *args: Any, **options: Any) -> Any:
    """`max_pool` with `return_indices`."""
    return max_pool(x, *args, **options, return_indices=True)  # type: ignore[misc]


def adaptive_max_pool(x: Tensor, size: Sizes, return_indices: bool = False) -> Any:
    """The maxima of the windows of `adaptive_avg_pool`, and on request their pixels' indices."""
    results = call_all("adaptive_max_pool", [x], _lists(size=size))
    return Extremes(*results) if return_indices else results[0]


def max_unpool(
    x: Tensor,
    indices: Tensor,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sizes | None = None,
) -> Tensor:
    """Puts each value of a max pool back at its index, among zeros."""
    spatial = as_list(output_size)[2 - x.ndim :]
    return call("max_unpool", x, indices, **_lists(window=window, stride=stride, padding=padding, output_size=spatial))


def avg_pool(
    x: Tensor,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window, in which padding by default counts as zeros."""
    options = _lists(window=window, stride=stride, padding=padding)
    options |= {"ceil_mode": float(ceil_mode), "count_include_pad": float(count_include_pad)}
    return call("avg_pool", x, divisor_override=divisor_override or 0, **options)


def adaptive_avg_pool(x: Tensor, size: Sizes) -> Tensor:
    """Averages down, or repeats up, to `size`."""
    return call("adaptive_avg_pool", x, size=as_list(size))


def require_dims(name: str, x: Tensor, dims: int) -> None:
    """For a name that says its spatial dimensions. The ops would take an image without a batch for a batch of rows."""
    if x.ndim != dims + 2:
        advice = "; `unsqueeze(0)` makes a batch of one" if x.ndim == dims + 1 else ""
        raise Error(f"{name} takes [N, C, {', '.join('DHW'[-dims:])}], not the shape {list(x.shape)}{advice}")


_NUMBERED_MODES = {"bilinear": ("linear", 2), "trilinear": ("linear", 3), "bicubic": ("cubic", 2)}


def upsample(
    x: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = False,
    *,
    antialias: bool = False,
) -> Tensor:
    """Resizes to a `size` or by a `scale_factor`. `mode` is nearest, nearest-exact, linear or cubic."""
    if mode in _NUMBERED_MODES:
        require_dims(f"the mode '{mode}'", x, _NUMBERED_MODES[mode][1])
        mode = _NUMBERED_MODES[mode][0]
    factors = [] if scale_factor is None else scale_factor if isinstance(scale_factor, Iterable) else [scale_factor]
    flags: dict[str, Any] = {"align_corners": float(bool(align_corners)), "antialias": float(antialias)}
    return call("upsample", x, size=as_list(size), scale_factor=list(factors), mode=mode, **flags)


interpolate = upsample


def grid_sample(
    x: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = False
) -> Tensor:
    """The values of x at a grid's points, each (x, y, z) from -1 to 1. Its gradient is deterministic."""
    return call("grid_sample", x, grid, mode=mode, padding_mode=padding_mode, align_corners=float(bool(align_corners)))


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = False) -> Tensor:
    """The grid for a result of `size` [N, C, ...], from matrices [N, 2, 3] or [N, 3, 4]."""
    return call("affine_grid", theta, size=as_list(size), align_corners=float(bool(align_corners)))


# Norms keep their input's dtype, with float32 statistics.


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel: in training by the batch's statistics, which the running ones then move towards."""
    inputs: list[Any] = [x, running_mean, running_var, weight, bias]
    return _core.batch_norm(inputs, bool(training), momentum, eps)


def instance_norm(
    x: Tensor, *in_order: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalises each channel of each sample. Give `weight`, `bias` and `eps` by name, or all three in order."""
    if in_order:
        if len(in_order) != 3 or not isinstance(in_order[2], int | float):
            raise TypeError("instance_norm: it has no running statistics, so give `weight=` and `bias=` by name")
        weight, bias, eps = in_order
    return call("instance_norm", x, weight, bias, eps=eps)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalises each group of channels of each sample."""
    return call("group_norm", x, weight, bias, groups=groups, eps=eps)


def layer_norm(
    x: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalises over the last dimensions, which have that shape."""
    return call("layer_norm", x, weight, bias, normalized_shape=as_list(normalized_shape), eps=eps)


def dropout(x: Tensor, probability: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes elements at random, and scales the others so that the mean stays."""
    return _core.dropout(x, probability, True) if training and probability != 0 else x


def feature_dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """As `dropout`, of whole channels of [N, C, ...]."""
    return call("feature_dropout", x, p=p, training=float(training))


# Each loss is the mean over what is scored, and 0 where nothing is. Logits are [N, C, ...] and labels [N, ...].
# `scored` broadcasts to the prediction, and is 0 where nothing counts.


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    class_weights: Tensor | None = None,
    ignore_index: int = IGNORE_INDEX,
    *,
    label_smoothing: float = 0,
) -> Tensor:
    """The mean of -log of the right class's probability. The labels may be probabilities in the logits' shape."""
    if ignore_index is None or isinstance(ignore_index, bool):
        raise TypeError("cross_entropy: its fourth argument is `ignore_index`, not PyTorch's `size_average`")
    return call(
        "cross_entropy", logits, labels, class_weights, ignore_index=ignore_index, label_smoothing=label_smoothing
    )


def focal_loss(logits: Tensor, labels: Tensor, gamma: float = 2, ignore_index: int = IGNORE_INDEX) -> Tensor:
    """Cross-entropy with each term times (1 - p)^gamma, where p is the right class's probability."""
    return call("focal", logits, labels, gamma=gamma, ignore_index=ignore_index)


def dice_loss(logits: Tensor, labels: Tensor, ignore_index: int = IGNORE_INDEX) -> Tensor:
    """One minus the mean soft Dice score of the classes but 0, each over the whole batch."""
    return call("dice", logits, labels, ignore_index=ignore_index)


def binary_cross_entropy_with_logits(logits: Tensor, target: Tensor, *, scored: Tensor | None = None) -> Tensor:
    """The mean cross-entropy of sigmoid(logits) against targets from 0 to 1."""
    inputs: list[Any] = [logits, target, scored]
    return _core.bce(inputs)


def mse_loss(prediction: Tensor, target: Tensor, *, scored: Tensor | None = None) -> Tensor:
    """The mean squared difference."""
    return call("mse", prediction, target, scored)


def l1_loss(prediction: Tensor, target: Tensor, *, scored: Tensor | None = None) -> Tensor:
    """The mean absolute difference."""
    return call("l1", prediction, target, scored)
