"""x[index] and x[index] = value, by PyTorch's rules: numbers and slices give views, and arrays and masks copies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from . import _core, tensors
from . import functional as F
from .dtypes import Array

if TYPE_CHECKING:
    from .tensors import Tensor


def _entry(given: Any) -> Any:
    """None, the ellipsis, a slice, a whole number or an array. An index tensor is read, so that it can be checked."""
    if given is None or given is ... or type(given) in (int, slice):
        return given
    values = np.asarray(given, np.int64 if isinstance(given, list | tuple) and not given else None)
    if values.dtype.kind not in "biu" or (values.dtype == bool and values.ndim == 0):
        raise IndexError("an index is a whole number, a slice, None, ..., or an array of whole numbers or of bools")
    return int(values) if values.ndim == 0 else values


def _dims_taken(entry: Any) -> int:
    if isinstance(entry, np.ndarray) and entry.dtype == bool:
        return entry.ndim
    return 0 if entry is None or entry is ... else 1


def _view(x: Tensor, index: Any) -> tuple[Tensor, dict[int, Array]]:
    """The view that numbers and slices choose, and the positions that arrays choose along its dimensions."""
    entries = [_entry(each) for each in (index if isinstance(index, tuple) else (index,))]
    spare = x.ndim - sum(map(_dims_taken, entries))
    if spare < 0 or sum(entry is ... for entry in entries) > 1:
        raise IndexError(f"there are too many indices for a tensor of the shape {list(x.shape)}")
    chosen: dict[int, Array] = {}
    dim = 0
    for entry in entries:
        if entry is None:
            x, dim = x.unsqueeze(dim), dim + 1
        elif entry is ...:
            dim += spare
        elif isinstance(entry, int):
            x = x.select(dim, entry)
        elif isinstance(entry, slice):
            start, end, step = entry.indices(x.shape[dim])
            if step < 0:
                raise ValueError("a slice's step must be positive; `flip` mirrors")
            if (start, end, step) != (0, x.shape[dim], 1):
                x = _core.slice(x, dim, start, end, min(step, end + 1))
            dim += 1
        elif entry.dtype == bool:
            if entry.shape != x.shape[dim : dim + entry.ndim]:
                raise IndexError(f"a mask of the shape {list(entry.shape)} does not fit {list(x.shape[dim:])}")
            chosen.update(enumerate(entry.nonzero(), dim))
        else:
            size = x.shape[dim]
            if entry.size and not -size <= int(entry.min()) <= int(entry.max()) < size:
                raise IndexError(f"the indices from {entry.min()} to {entry.max()} do not fit a dimension of {size}")
            chosen[dim] = entry.astype(np.int64) % max(size, 1)
        dim += _dims_taken(entry) if isinstance(entry, np.ndarray) else 0
    return x, chosen


def _pick(x: Tensor, chosen: dict[int, Array]) -> Tensor:
    dims, rest = list(chosen), [dim for dim in range(x.ndim) if dim not in chosen]
    try:
        positions = np.broadcast_arrays(*chosen.values())
    except ValueError:
        raise IndexError(f"indices of the shapes {[each.shape for each in chosen.values()]} do not broadcast") from None
    flat = np.zeros(positions[0].shape, np.int64)
    for dim, along in zip(dims, positions, strict=True):
        flat = flat * x.shape[dim] + along
    # Arrays that stand side by side keep their place, and others come first.
    place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    joined = x.permute(rest[:place] + dims + rest[place:]).flatten(place, place + len(dims) - 1)
    picked = F.index_select(joined, place, tensors.tensor(flat.ravel(), device=x.device))
    return picked.reshape(joined.shape[:place] + flat.shape + joined.shape[place + 1 :])


def read(x: Tensor, index: Any) -> Tensor:
    """x[index]."""
    view, chosen = _view(x, index)
    return _pick(view, chosen) if chosen else view


def _fitted(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value.squeeze(0)
    return value.expand(shape)


def write(x: Tensor, index: Any, value: Tensor) -> None:
    """x[index] = value, which has the dtype and device of x."""
    if isinstance(index, tensors.Tensor) and index.dtype.name == "bool" and index.shape == x.shape and value.ndim == 0:
        x.copy_(F.where(index, value, x))
        return
    if not x._is_taped_with(value):
        view, chosen = _view(x, index)
        if not chosen:
            view.copy_(_fitted(value.clone() if value.shares_storage(x) else value, view.shape))
            return
    # For each element, which of the new values it gets, if any.
    targets = read(tensors.arange(x.numel()).reshape(x.shape), index).numpy()
    sources = np.full(x.numel(), -1)
    sources[targets.ravel()] = np.arange(targets.size)
    value = _fitted(value, targets.shape).flatten()
    if targets.size:
        source = tensors.tensor(sources, device=x.device)
        result = F.where((source >= 0).reshape(x.shape), F.index_select(value, 0, source.clamp(0)).reshape(x.shape), x)
        del value  # It may be a view of x.
        x.copy_(result)
