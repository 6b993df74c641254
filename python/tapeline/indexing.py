"""x[index] and x[index] = value, by PyTorch's rules: numbers and slices give views, and arrays and masks copies."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _core, tensors
from . import functional as F
from ._core import DType
from .registry import call

if TYPE_CHECKING:
    from .tensors import Tensor

_FAR = 2**63 - 1


def _is_mask(entry: Any) -> bool:
    return entry.dtype is DType.bool if isinstance(entry, tensors.Tensor) else bool(entry.dtype == bool)


def _entry(given: Any) -> Any:
    """None, the ellipsis, a slice, a whole number, or an array or a tensor that has dimensions."""
    if given is None or given is ... or type(given) in (int, slice):
        return given
    if isinstance(given, tensors.Tensor) and given.ndim > 0 and not given.is_floating_point():
        return given
    values = np.asarray(given, np.int64 if isinstance(given, list | tuple) and not given else None)
    if values.dtype.kind not in "biu" or (values.dtype == bool and values.ndim == 0):
        raise IndexError("an index is a whole number, a slice, None, ..., or an array of whole numbers or of bools")
    return int(values) if values.ndim == 0 else values


def _dims_taken(entry: Any) -> int:
    if entry is None or entry is ...:
        return 0
    return entry.ndim if hasattr(entry, "ndim") and _is_mask(entry) else 1


def _check(entry: Any, sizes: tuple[int, ...]) -> None:
    """A tensor's values are not read for this: the op checks them when it runs."""
    if _is_mask(entry):
        if entry.shape != sizes[: entry.ndim]:
            raise IndexError(f"a mask of the shape {list(entry.shape)} does not fit {list(sizes)}")
    elif (
        isinstance(entry, np.ndarray)
        and entry.size
        and not -sizes[0] <= int(entry.min()) <= int(entry.max()) < sizes[0]
    ):
        raise IndexError(f"the indices from {entry.min()} to {entry.max()} do not fit a dimension of {sizes[0]}")


def _sliced(x: Tensor, dim: int, part: slice) -> Tensor:
    """The ends go to the engine as they were written, so that an export follows them for any size."""
    given = zip((part.start, part.stop, part.step), (0, _FAR, 1), strict=True)
    start, end, step = (
        default if each is None else max(-_FAR, min(operator.index(each), _FAR)) for each, default in given
    )
    if step < 1:
        raise ValueError("a slice's step must be positive; `flip` mirrors")
    return x if (start, end, step) == (0, _FAR, 1) else x._viewed(_core.slice(x, dim, start, end, step))


def _view(x: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    """The view that numbers and slices choose, and the indices of the op `index` on it, if there are any arrays."""
    entries = [_entry(each) for each in (index if isinstance(index, tuple) else (index,))]
    spare = x.ndim - sum(map(_dims_taken, entries))
    if spare < 0 or sum(entry is ... for entry in entries) > 1:
        raise IndexError(f"there are too many indices for a tensor of the shape {list(x.shape)}")
    indices: list[Tensor | None] = []
    dim = indexed = 0
    for entry in entries:
        if entry is None:
            x, dim = x.unsqueeze(dim), dim + 1
        elif entry is ...:
            dim += spare
        elif isinstance(entry, int):
            x = x.select(dim, entry)
        elif isinstance(entry, slice):
            x, dim = _sliced(x, dim, entry), dim + 1
        else:
            _check(entry, x.shape[dim:])
            indices += [None] * (dim - indexed)
            indices.append(
                entry.to(x.device) if isinstance(entry, tensors.Tensor) else tensors.tensor(entry, device=x.device)
            )
            dim = indexed = dim + _dims_taken(entry)
    return x, indices


def read(x: Tensor, index: Any) -> Tensor:
    """x[index]."""
    view, indices = _view(x, index)
    return call("index", view, *indices) if indices else view


def _fitted(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value.squeeze(0)
    return value.expand(shape)


def write(x: Tensor, index: Any, value: Tensor) -> None:
    """x[index] = value, which has the dtype and device of x."""
    if isinstance(index, tensors.Tensor) and _is_mask(index) and index.shape == x.shape and value.ndim == 0:
        x.copy_(F.where(index, value, x))
    elif x._is_taped_with(value):
        places = read(tensors.arange(x.numel(), device=x.device).reshape(x.shape), index)
        x.copy_(F.index_put(x.flatten(), [places.flatten()], _fitted(value, places.shape).flatten()).reshape(x.shape))
    else:
        view, indices = _view(x, index)
        if indices:
            value = F.index_put(view, indices, value)
        view.copy_(_fitted(value.clone() if value.shares_storage(x) else value, view.shape))
