"""Ops that choose, sort, join and pad elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import tapeline as tl
from tapeline import DType, Tensor, _core
from tapeline.registry import call, call_all

from ..crossing import UnsupportedError
from .pointwise import with_values
from .table import rule, values_of

Indices = Sequence[Tensor | None]
Shape = Sequence[int]


def ranked(x: Tensor) -> Tensor:
    """PyTorch lets a tensor without dimensions pass for one with one."""
    return x if x.ndim else x.unsqueeze(0)


def along(values: Tensor, dim: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one of so many dimensions."""
    return values.reshape([values.numel() if each == dim % rank else 1 for each in range(rank)])


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (DType.bool, tl.uint8)


def _checked(indices: Indices) -> list[Tensor | None]:
    return [values_of(each).bool().to(each.device) if each is not None and _is_mask(each) else each for each in indices]


@rule("index.Tensor _unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    return call("index", x, *_checked(indices))


@rule("index_put _unsafe_index_put", layout="like")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    mask, values = indices[-1], values.to(x.dtype)
    # `x[mask] = 0` need not read the mask.
    if mask is not None and _is_mask(mask) and values.ndim == 0 and all(each is None for each in indices[:-1]):
        first = len(indices) - 1
        if mask.shape == x.shape[first : first + mask.ndim]:
            mask = mask.reshape([*mask.shape, *[1] * (x.ndim - first - mask.ndim)])
            return tl.where(mask, x + values if accumulate else values, x)
    return call("index_put", x, values, *_checked(indices), accumulate=float(accumulate))


@rule("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return tl.index_select(x, dim, index) if x.ndim else tl.index_select(ranked(x), 0, index).reshape([])


@rule("gather")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    if sparse_grad:
        raise UnsupportedError("tapeline has no sparse gradients, which aten::gather was asked for")
    if index.numel() == 0:
        return tl.zeros(index.shape, dtype=x.dtype, device=x.device)
    return tl.gather(ranked(x), dim, ranked(index)).reshape(index.shape)


def _scattered(name: str, x: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Tensor:
    if index.numel() == 0:
        return x.clone()
    if not isinstance(source, Tensor):
        source = tl.full(index.shape, source, x.dtype, x.device)
    return call(name, ranked(x), ranked(index), ranked(source), dim=dim).reshape(x.shape)


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce", layout="like")
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, reduce: str | None = None) -> Tensor:
    if reduce == "multiply":
        raise UnsupportedError("tapeline has no aten::scatter that multiplies")
    return _scattered("scatter_add" if reduce else "scatter", x, dim, index, source)


@rule("scatter_add", layout="like")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Tensor:
    return _scattered("scatter_add", x, dim, index, source)


@rule("scatter_reduce.two", layout="like")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if reduce == "prod":
        raise UnsupportedError("tapeline has no aten::scatter_reduce that multiplies")
    if index.numel() == 0:
        return x.clone()
    index = ranked(index)
    source = ranked(source)[tuple(slice(size) for size in index.shape)]
    counts = scatter_add(tl.zeros_like(x, tl.int64), dim, index, 1)
    own = tl.logical_or(counts == 0, include_self)
    if reduce in ("sum", "mean"):
        total = scatter_add(tl.where(own, x, tl.zeros_like(x)), dim, index, source)
        if reduce == "sum":
            return total
        return total / (counts + own) if x.is_floating_point() else (total // (counts + own)).to(x.dtype)
    # The last write wins, so the extreme is written last. Those that equal it share its gradient.
    ordered, order = sort(source.detach(), dim, reduce == "amin")
    best = scatter(x.detach(), dim, gather(index, dim, order), ordered)
    best = tl.where(own, (tl.maximum if reduce == "amax" else tl.minimum)(best, x.detach()), best)
    if not (x.requires_grad or source.requires_grad):
        return best
    own, tied = own & (x == best), source == gather(best, dim, index)
    shares = scatter_add(tl.where(own, x, 0), dim, index, tl.where(tied, source, 0))
    return with_values(shares / scatter_add(own.to(x.dtype), dim, index, tied.to(x.dtype)), best)


@rule("index_reduce", layout="like")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    spread = along(index, dim, ranked(source).ndim).expand(ranked(source).shape)
    return scatter_reduce(x, dim, spread, source, reduce, include_self)


@rule("embedding")
def embedding(
    weight: Tensor, indices: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor:
    if sparse or by_frequency:
        raise UnsupportedError("tapeline's aten::embedding has neither sparse gradients nor scale_grad_by_freq")
    return call("embedding", indices, weight, padding_idx=[] if padding < 0 else [padding])


@rule("one_hot")
def one_hot(labels: Tensor, classes: int = -1) -> Tensor:
    if classes < 0:
        classes = int(values_of(tl.amax(labels))) + 1
    # Looking the labels up makes one that is no class an error.
    known = _core.arange(classes, tl.float32, labels.device)
    return (tl.index_select(known, 0, labels.flatten()).reshape([*labels.shape, 1]) == known).long()


# The shapes of these results depend on values.


@rule("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return tl.tensor(np.argwhere(values_of(x).numpy()), tl.int64, x.device)


@rule("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    return index(x.expand(shape).flatten(), [mask.expand(shape).flatten()])


@rule("repeat_interleave.Tensor")
def repeated_positions(counts: Tensor, output_size: int | None = None) -> Tensor:
    return tl.tensor(np.arange(counts.numel()).repeat(values_of(counts).numpy()), counts.dtype, counts.device)


@rule("_unique2")
def unique(x: Tensor, *_: bool) -> list[Tensor]:
    found = np.unique(values_of(x).numpy(), return_inverse=True, return_counts=True, equal_nan=False)
    parts = zip((found[0], found[1].reshape(x.shape), found[2]), (x.dtype, tl.int64, tl.int64), strict=True)
    return [tl.tensor(values, dtype, x.device) for values, dtype in parts]


@rule("bincount")
def bincount(x: Tensor, weights: Tensor | None = None, least: int = 0) -> Tensor:
    length = max(int(values_of(tl.amax(x))) + 1 if x.numel() else 0, least)
    dtype = tl.int64 if weights is None else tl.float32 if weights.dtype is tl.float32 else tl.float64
    return scatter_add(
        tl.zeros(length, dtype=dtype, device=x.device), 0, x, 1 if weights is None else weights.to(dtype)
    )


@rule("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    if source.numel() == 0:
        return x.expand(shape).clone()
    positions = tl.clamp(tl.cumsum(mask.expand(shape).flatten(), 0) - 1, 0)
    return tl.where(mask, tl.index_select(source.flatten(), 0, positions).reshape(shape), x)


# Sorting.


@rule("sort sort.stable")
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Tensor]:
    return [
        each.reshape(x.shape) for each in call_all("sort", [ranked(x)], {"dim": dim, "descending": float(descending)})
    ]


@rule("topk")
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True) -> list[Tensor]:
    found = call_all("topk", [ranked(x)], {"k": k, "dim": dim, "largest": float(largest)})
    return found if x.ndim else [each.reshape([]) for each in found]


@rule("searchsorted.Tensor")
def searchsorted(
    edges: Tensor,
    x: Tensor,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    edges = edges if sorter is None else gather(edges, -1, sorter)
    edges, x = edges.unsqueeze(-2) if edges.ndim > 1 else edges, x.unsqueeze(-1)
    before = ~(edges > x) if right or side == "right" else ~(edges >= x)
    return tl.sum(before, -1).to(tl.int32 if out_int32 else tl.int64)


rule("bucketize.Tensor")(lambda x, edges, **options: searchsorted(edges, x, **options))

# Joining and padding.


@rule("cat", layout="image")
def cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tl.cat(
        [part for part in parts if part.shape != (0,)] or parts, dim if any(p.shape != (0,) for p in parts) else 0
    )


rule("stack")(lambda parts, dim=0: tl.stack(parts, dim))
rule("repeat")(lambda x, counts: x.repeat(counts))
rule("flip", layout="like")(lambda x, dims: tl.flip(x, dims) if x.ndim else x.clone())
rule("roll")(lambda x, shifts, dims=(): call("roll", x, shifts=list(shifts), dims=list(dims)))
rule("pixel_shuffle", layout="image")(lambda x, factor: tl.pixel_shuffle(x, factor))
rule("constant_pad_nd", layout="image")(lambda x, amounts, value=0: tl.pad(x, amounts, value=value))
rule("reflection_pad{n}d", layout="image")(lambda x, amounts: tl.pad(x, amounts, "reflect"))
rule("replication_pad{n}d", layout="image")(lambda x, amounts: tl.pad(x, amounts, "replicate"))
