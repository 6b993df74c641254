"""The ops for which tapeline has a kernel or a cast policy: products, windows, norms, attention and losses."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import tapeline as tl
from tapeline import Tensor
from tapeline.registry import call, call_all

from ..crossing import UnsupportedError
from .indexing import scatter, scatter_add
from .pointwise import formula, with_values
from .table import rule

Sizes = Sequence[int]
Optional = Tensor | None

_MEAN = 1

# Products.


@rule("matmul mm bmm mv dot")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return tl.matmul(a, b) if a.is_floating_point() else tl.matmul(a.double(), b.double()).to(a.dtype)


@rule("linear")
def linear(x: Tensor, weight: Tensor, bias: Optional = None) -> Any:
    return tl.linear(x, weight, bias) if weight.ndim == 2 and x.is_floating_point() else NotImplemented


@rule("convolution _convolution", layout="image")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Optional,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
    *_: bool,
) -> Tensor:
    if not transposed:
        return tl.conv(x, weight, bias, stride, padding, dilation, groups)
    steps, extras = (list(each) * ((x.ndim - 2) // len(each)) for each in (stride, extra))
    # Output padding of a whole stride or more is as if the input went on with zeros.
    longer = [amount for step, more in zip(steps[::-1], extras[::-1], strict=True) for amount in (0, more // step)]
    extras = [more % step for step, more in zip(steps, extras, strict=True)]
    return tl.conv_transpose(
        tl.pad(x, longer) if any(longer) else x, weight, bias, stride, padding, extras, groups, dilation
    )


def _batched(function: Callable[..., Tensor], x: Tensor, weight: Tensor, *more: Any) -> Tensor:
    return function(x, weight, *more) if x.ndim == weight.ndim else function(x.unsqueeze(0), weight, *more).squeeze(0)


@rule("conv{n}d conv{n}d.padding", layout="image")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Optional = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Tensor:
    if padding == "same":
        spans = [(size - 1) * step for size, step in zip(weight.shape[2:], cycle(dilation))]
        if any(span % 2 for span in spans):
            x = tl.pad(x, [amount for span in spans[::-1] for amount in (0, span % 2)])
        padding = [span // 2 for span in spans]
    return _batched(tl.conv, x, weight, bias, stride, 0 if padding == "valid" else padding, dilation, groups)


@rule("conv_transpose1d conv_transpose2d.input conv_transpose3d.input", layout="image")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Optional = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    extra: Sizes = (0,),
    groups: int = 1,
    dilation: Sizes = (1,),
) -> Tensor:
    return _batched(convolution, x, weight, bias, stride, padding, dilation, True, extra, groups)


@rule("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Optional = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    def for_each_head(x: Tensor) -> Tensor:
        shape = (*x.shape[:-2], query.shape[-3] // x.shape[-3], *x.shape[-2:])
        return x.unsqueeze(-3).expand(shape).flatten(-4, -3)

    if enable_gqa:
        key, value = for_each_head(key), for_each_head(value)
    return tl.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale)


# Pooling and resizing.


def _pooled(name: str, dims: int, x: Tensor, **options: Any) -> list[Tensor]:
    """PyTorch also pools one image that has no batch."""
    plain = {key: list(value) if isinstance(value, list | tuple) else float(value) for key, value in options.items()}
    if x.ndim == dims + 2:
        return call_all(name, [x], plain)
    return [each.squeeze(0) for each in call_all(name, [x.unsqueeze(0)], plain)]


def _max_pool(
    name: str,
    dims: int,
    x: Tensor,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    values = x if x.is_floating_point() else x.double()
    results = _pooled(
        name, dims, values, window=window, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
    )
    maxima = results[0].to(x.dtype)
    return maxima if name == "max_pool" else [maxima, results[1]]


def _avg_pool(
    dims: int,
    x: Tensor,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    options = {"ceil_mode": ceil_mode, "count_include_pad": counts_padding, "divisor_override": divisor or 0}
    return _pooled("avg_pool", dims, x, window=window, stride=stride, padding=padding, **options)[0]


for _dims in (1, 2, 3):
    _image = partial(rule, layout="image")
    _image(f"max_pool{_dims}d")(partial(_max_pool, "max_pool", _dims))
    _image(f"max_pool{_dims}d_with_indices")(partial(_max_pool, "max_pool_with_indices", _dims))
    _image(f"avg_pool{_dims}d")(partial(_avg_pool, _dims))
    _image(f"adaptive_max_pool{_dims}d")(lambda x, size: _pooled("adaptive_max_pool", len(size), x, size=size))
    _image(f"adaptive_avg_pool{_dims}d _adaptive_avg_pool{_dims}d")(
        lambda x, size: _pooled("adaptive_avg_pool", len(size), x, size=size)[0]
    )


@rule("max_unpool2d max_unpool3d", layout="image")
def max_unpool(x: Tensor, indices: Tensor, size: Sizes, *_window: Sizes) -> Tensor:
    outer = x.shape[: -len(size)]
    zeros = tl.zeros(*outer, math.prod(size), dtype=x.dtype, device=x.device)
    places = zeros, -1, indices.flatten(len(outer)), x.flatten(len(outer))
    # Where windows overlap, each of them gets the gradient of the maximum that they share.
    return with_values(scatter_add(*places), scatter(*places)).reshape(*outer, *size)


def _upsample(mode: str, antialias: bool, x: Tensor, size: Sizes | None, *more: Any) -> Tensor:
    align_corners, factors = more if len(more) == 2 else (False, *more)
    if x.is_floating_point():
        return tl.upsample(x, size, factors, mode, align_corners, antialias=antialias)
    if not mode.startswith("nearest"):
        raise UnsupportedError(f"tapeline has no {mode} upsampling of {x.dtype.name}; convert to float32 first")
    return tl.upsample(x.float(), size, factors, mode).to(x.dtype)


for _names, _mode, _antialias in [
    ("upsample_nearest{n}d.vec", "nearest", False),
    ("_upsample_nearest_exact{n}d.vec", "nearest-exact", False),
    ("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec", "linear", False),
    ("upsample_bicubic2d.vec", "cubic", False),
    ("_upsample_bilinear2d_aa.vec", "linear", True),
    ("_upsample_bicubic2d_aa.vec", "cubic", True),
]:
    rule(_names, layout="image", float32=True)(partial(_upsample, _mode, _antialias))


@rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return call(
        "grid_sample", x, grid, mode=modes[mode], padding_mode=paddings[padding], align_corners=float(align_corners)
    )


rule("affine_grid_generator")(
    lambda theta, size, align: call("affine_grid", theta, size=size, align_corners=float(align))
)

# Norms and dropout.


def _running_statistics(
    _x: Any, _weight: Any, _bias: Any, mean: Any, variance: Any, training: bool, *_: Any
) -> list[Any]:
    return [each for each in (mean, variance) if training and each is not None]


@rule("batch_norm", layout="image", updates=_running_statistics)
def batch_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Tensor:
    return tl.batch_norm(x, mean, variance, weight, bias, training, momentum, eps) if x.numel() else x.clone()


@rule("instance_norm", updates=_running_statistics)
def instance_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Tensor:
    if not training:
        return tl.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    for running, measure in ((mean, tl.mean), (variance, tl.var)):
        if running is not None and not tl.is_recomputing():
            measured = tl.mean(measure(x.detach().to(running.dtype), range(2, x.ndim)), 0)
            tl.lerp(running, measured, momentum, out=running)
    return tl.instance_norm(x, weight, bias, eps)


@rule("group_norm", layout="image")
def group_norm(
    x: Tensor, groups: int, weight: Optional = None, bias: Optional = None, eps: float = 1e-5, _cudnn: bool = True
) -> Tensor:
    return tl.group_norm(x, groups, weight, bias, eps)


@rule("layer_norm")
def layer_norm(
    x: Tensor, shape: Sizes, weight: Optional = None, bias: Optional = None, eps: float = 1e-5, _cudnn: bool = True
) -> Tensor:
    return tl.layer_norm(x, shape, weight, bias, eps)


def _with_statistics(result: Tensor, x: Tensor, dims: Sequence[int], eps: float, shape: Sizes) -> list[Tensor]:
    """The norms of core ATen also give the mean and the inverse spread. Only group norm's have a gradient."""
    spread = tl.sqrt(tl.var(x, dims, correction=0) + eps)
    return [result, tl.mean(x, dims).reshape(shape), (1 / spread).reshape(shape)]


@rule("native_layer_norm")
def native_layer_norm(x: Tensor, shape: Sizes, weight: Optional, bias: Optional, eps: float) -> list[Tensor]:
    kept = [*x.shape[: -len(shape)], *[1] * len(shape)]
    return _with_statistics(layer_norm(x, shape, weight, bias, eps), x.detach(), range(-len(shape), 0), eps, kept)


@rule("native_group_norm", layout="image")
def native_group_norm(
    x: Tensor, weight: Optional, bias: Optional, samples: int, channels: int, pixels: int, groups: int, eps: float
) -> list[Tensor]:
    grouped = x.reshape(samples, groups, channels // groups * pixels)
    return _with_statistics(group_norm(x, groups, weight, bias, eps), grouped, [2], eps, [samples, groups])


@rule("native_batch_norm _native_batch_norm_legit", layout="image", updates=_running_statistics)
def native_batch_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    result = tl.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
    if training:
        return _with_statistics(result, x.detach(), [0, *range(2, x.ndim)], eps, [x.shape[1]])
    return [result, *(tl.zeros(0, dtype=x.dtype, device=x.device) for _ in range(2))]


rule("_native_batch_norm_legit.no_stats")(
    lambda x, weight, bias, *more: native_batch_norm(x, weight, bias, None, None, *more)
)
rule("_native_batch_norm_legit_no_training")(
    lambda x, weight, bias, mean, variance, *more: native_batch_norm(x, weight, bias, mean, variance, False, *more)
)


@rule("dropout", layout="like", is_identity=lambda _, probability, training: probability == 0 or not training)
def dropout(x: Tensor, probability: float, _training: bool) -> Tensor:
    return tl.dropout(x, probability)


# Losses.


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    reductions: list[Callable[[Tensor], Tensor]] = [lambda x: x, tl.mean, tl.sum]
    return reductions[reduction](losses)


@rule("cross_entropy_loss")
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weights: Optional = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    smoothing: float = 0,
) -> Any:
    if reduction != _MEAN or smoothing or weights is not None or logits.ndim < 2 or target.is_floating_point():
        return NotImplemented
    # Where nothing is scored, PyTorch gives NaN and tapeline 0.
    return tl.where(tl.any(target != ignore_index), tl.cross_entropy(logits, target, None, ignore_index), math.nan)


@rule("binary_cross_entropy_with_logits")
def bce_with_logits(
    logits: Tensor, target: Tensor, weights: Optional = None, positive: Optional = None, reduction: int = _MEAN
) -> Tensor:
    losses = call("bce", logits, target)
    if positive is not None:
        losses = losses - (positive - 1) * target * call("logsigmoid", logits)
    return _reduced(losses if weights is None else losses * weights, reduction)


def _floored_logs(p: Tensor) -> tuple[Tensor, Tensor]:
    return tl.maximum(tl.log(p), -100), tl.maximum(call("log1p", -p), -100)


_bce = formula(
    "binary_cross_entropy",
    lambda p, target: (target - 1) * _floored_logs(p)[1] - target * _floored_logs(p)[0],
    lambda p, target, g: (g * (p - target) / tl.maximum(p * (1 - p), 1e-12), g * (call("log1p", -p) - tl.log(p))),
)


@rule("binary_cross_entropy")
def bce(probabilities: Tensor, target: Tensor, weights: Optional = None, reduction: int = _MEAN) -> Tensor:
    losses = _bce(probabilities, target)
    return _reduced(losses if weights is None else losses * weights, reduction)


rule("mse_loss")(lambda x, target, reduction=_MEAN: _reduced(tl.square(x - target), reduction))
